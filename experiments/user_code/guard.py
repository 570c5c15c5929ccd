"""Run a user's code, and end in one line that says where if it fails or never returns.

Python cannot stop a thread, and training samples in one that no signal reaches. So a call past its
limit ends the process. A run folder survives that, as it does any kill.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rich.console import Console

from stats.errors import InputError

_TICK_SECONDS = 0.25


@dataclass
class _Call:
    path: Path
    doing: str
    limit: float
    seconds: float = 0

    def place(self, frames: traceback.StackSummary) -> str:
        """The file, the last of its lines that was running, and what it was doing."""
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(self.path)]
        return f"{self.path}{lines[-1] if lines else ''}, {self.doing}"


_calls: dict[int, _Call] = {}  # by thread


def _end_process(message: str) -> None:
    Console(stderr=True).show_cursor()  # a progress bar hides it
    print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(2)


def _watch() -> None:
    """Counts ticks and reads no clock, so that time in a suspended job is not counted."""
    while True:
        time.sleep(_TICK_SECONDS)
        for thread, call in _calls.copy().items():
            if call.seconds >= call.limit:
                place = call.place(traceback.extract_stack(sys._current_frames().get(thread)))
                _end_process(
                    f"{place}: it did not finish within the limit of {call.limit} seconds. Look "
                    "for a loop that cannot end."
                )
            call.seconds += _TICK_SECONDS


@cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="time limit", daemon=True).start()


@contextmanager
def guarding(path: Path, doing: str, seconds: float) -> Iterator[None]:
    """The code of the file at `path` runs inside, for at most `seconds`."""
    _start_watching()
    call = _calls[threading.get_ident()] = _Call(path, doing, seconds)
    try:
        yield
    except SyntaxError as error:  # it may be a helper's
        raise InputError(
            f"{error.filename or path}, line {error.lineno or 1}: {error.msg}."
        ) from error
    except (Exception, SystemExit) as error:
        place = call.place(traceback.extract_tb(error.__traceback__))
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{place}: {kind}{' '.join(str(error).split())[:300]}") from error
    finally:
        _calls.pop(threading.get_ident(), None)
