"""Stop a call of the user's code that does not return, in whichever thread it runs.

A timer signal would reach only the main thread, and training samples in another.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_TICK_SECONDS = 0.25


class Overdue(BaseException):
    """Raised inside the call. Like KeyboardInterrupt, it passes through `except Exception`."""


_lock = threading.Lock()
_seconds_left: dict[int, float] = {}  # by thread
_watchers: list[threading.Thread] = []


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))
    if thread == threading.main_thread().ident and hasattr(signal, "SIGURG"):
        signal.pthread_kill(thread, signal.SIGURG)  # ends a wait in `sleep` or `input`


def _watch() -> None:
    """Counts ticks and reads no clock, so that time in a suspended job is not counted."""
    while True:
        time.sleep(_TICK_SECONDS)
        with _lock:
            for thread in _seconds_left:
                _seconds_left[thread] -= _TICK_SECONDS
                if _seconds_left[thread] < 0:
                    _seconds_left[thread] = 4 * _TICK_SECONDS  # again, if the call ignores it
                    _interrupt(thread)


def _start_watching() -> None:
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG"):
        signal.signal(signal.SIGURG, lambda number, frame: None)
    _watchers.append(threading.Thread(target=_watch, name="time limit", daemon=True))
    _watchers[-1].start()


def call_within(seconds: float, function: Callable[[], Result]) -> Result:
    """`function()`, or `Overdue` once it has run for `seconds`."""
    thread = threading.get_ident()
    try:
        with _lock:
            if not _watchers:
                _start_watching()
            _seconds_left[thread] = seconds
        result = function()
        with _lock:  # `Overdue` may arrive up to here, and so must not skip the step below
            del _seconds_left[thread]
        return result
    finally:
        with _lock:
            _seconds_left.pop(thread, None)
