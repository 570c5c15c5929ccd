"""Keep a sweep's jobs running until all have ended."""

import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from experiments.console import note
from experiments.tools.sweep.job import Launch
from stats.errors import InputError

_PATIENCE = 120  # seconds for which a job that has ended may still count toward a limit


class RefusedError(Exception):
    """The launcher does not take a job, at least for the moment."""


class Launcher(Protocol):
    """Runs jobs, which it knows by name."""

    @property
    def running(self) -> Collection[str]:
        """The jobs that were started, perhaps by an earlier command, and have not ended."""

    def start(self, name: str) -> None: ...

    def wait(self) -> dict[str, str | None]:
        """Pause, and give the jobs that have ended, each with its last state if that is known."""

    def cancel(self) -> None: ...


class LocalLauncher:
    def __init__(self, launches: Mapping[str, Launch]) -> None:
        self._launches = launches
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str) -> None:
        self._launches[name].record.unlink(missing_ok=True)
        self.running[name] = subprocess.Popen(self._launches[name].command_line)

    def wait(self) -> dict[str, str | None]:
        time.sleep(0.1)
        ended = [name for name, process in self.running.items() if process.poll() is not None]
        for name in ended:
            del self.running[name]
        return dict.fromkeys(ended)

    def cancel(self) -> None:
        for process in self.running.values():
            process.send_signal(signal.SIGINT)
        for process in self.running.values():
            process.wait()


def run_all(
    launcher: Launcher,
    names: Sequence[str],
    parallel: int,
    on_end: Callable[[str, str | None], None],
) -> None:
    """A job that is refused is offered again as others end. Only Ctrl-C cancels a job."""
    waiting = [name for name in names if name not in launcher.running]
    refusal: RefusedError | None = None
    retry_until = 0.0
    try:
        while waiting or launcher.running:
            if refusal is None or time.monotonic() < retry_until or not launcher.running:
                try:
                    while waiting and len(launcher.running) < parallel:
                        launcher.start(waiting[0])
                        del waiting[0]
                except RefusedError as error:
                    if not launcher.running and time.monotonic() >= retry_until:
                        raise InputError(
                            f"Slurm refused a job: {error}. Check [slurm], or wait for your other "
                            "jobs, and run the same command again."
                        ) from error
                    if refusal is None:
                        note(
                            f"  Slurm takes no more for now: {error}. The rest follow as jobs end."
                        )
                    refusal = error
            for name, state in launcher.wait().items():
                retry_until = time.monotonic() + _PATIENCE
                on_end(name, state)
    except KeyboardInterrupt:
        launcher.cancel()
        raise
