"""One job of a sweep: run its command, and record how it ended.

Each job runs this file by its path. It imports only the standard library, so that no file in a
user's working folder can stand in for a module that it needs.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

OnEnd = Callable[[str, str | None], None]
"""Takes the name of a job that has ended, and its last state in Slurm if that is known."""


@dataclass(frozen=True)
class Launch:
    """A job records its own end, so that it counts even if the sweep's process is gone by then."""

    command: Sequence[str]
    folder: Path
    record: Path
    key: str

    @property
    def log(self) -> Path:
        return self.record.with_suffix(".log")

    @property
    def command_line(self) -> list[str]:
        """Calls `run` in a process of its own."""
        fields = [str(self.folder), str(self.record), self.key, *self.command]
        return [sys.executable, "-P", __file__, *fields]

    def run(self) -> None:
        start = time.monotonic()
        is_first = os.environ.get("SLURM_PROCID", "0") == "0" or "--distributed" not in self.command
        with (self.log if is_first else Path(os.devnull)).open("wb") as log:
            ended = subprocess.run(self.command, cwd=self.folder, stdout=log, stderr=log)
        if is_first:
            seconds = round(time.monotonic() - start, 1)
            found = {"key": self.key, "status": ended.returncode, "seconds": seconds}
            self.record.write_text(json.dumps(found), encoding="utf-8")

    def ending(self) -> dict[str, Any]:
        """What this very job last recorded, if anything."""
        try:
            found = json.loads(self.record.read_text(encoding="utf-8"))
            return found if found["key"] == self.key else {}
        except (OSError, ValueError, LookupError, TypeError):
            return {}


def run_here(launches: Mapping[str, Launch], parallel: int, on_end: OnEnd) -> None:
    waiting = list(launches)
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < parallel:
                name = waiting.pop(0)
                launches[name].record.unlink(missing_ok=True)
                running[name] = subprocess.Popen(launches[name].command_line)
            time.sleep(0.1)
            for name in [name for name in running if running[name].poll() is not None]:
                del running[name]
                on_end(name, None)
    finally:
        for process in running.values():
            process.send_signal(signal.SIGINT)
            process.wait()


if __name__ == "__main__":
    folder, record, key, *command = sys.argv[1:]
    with suppress(KeyboardInterrupt):
        Launch(command, Path(folder), Path(record), key).run()
