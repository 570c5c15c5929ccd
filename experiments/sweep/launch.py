"""Start jobs through submitit. Each is one `subspan` command in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stats.errors import InputError

_PROGRAM = Path(__file__).parents[2] / "cli.py"
_DAY = 24 * 60  # in minutes. submitit's own limit would be a few.


@dataclass(frozen=True)
class Launch:
    """A job records its own end, so that it counts even if the sweep's process is gone by then."""

    arguments: Sequence[str]
    folder: Path
    record: Path
    key: str
    gpus: str | None = None

    @property
    def log(self) -> Path:
        return self.record.with_name(f"{self.record.stem}.log")

    def __call__(self) -> None:
        environment = dict(os.environ)
        start = time.monotonic()
        if environment.get("SUBMITIT_EXECUTOR") == "local":  # which hides every GPU
            environment.pop("CUDA_VISIBLE_DEVICES", None)
            if self.gpus is not None:
                environment["CUDA_VISIBLE_DEVICES"] = self.gpus
        is_first = (
            environment.get("SLURM_PROCID", "0") == "0" or "--distributed" not in self.arguments
        )
        log_path = self.log if is_first else Path(os.devnull)
        with log_path.open("wb") as log:
            command = [sys.executable, str(_PROGRAM), *self.arguments]
            ended = subprocess.run(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )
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


def make_executor(folder: Path, slurm: Mapping[str, Any] | None) -> Any:
    """A submitit executor: for Slurm with these parameters, or local if `slurm` is None."""
    try:
        import submitit
    except ImportError as error:
        raise InputError(
            'A sweep needs submitit. Install it with pip install ".[cluster]".'
        ) from error
    if slurm is None:
        executor: Any = submitit.LocalExecutor(folder)
        executor.update_parameters(timeout_min=365 * _DAY)
        return executor
    try:
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(**{"job_name": "subspan", "time": _DAY, **slurm})
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use Slurm: {' '.join(str(error).split())[:300]}") from error
    return executor


def run_all(executor: Any, launches: Mapping[str, Launch], parallel: int) -> Iterator[str]:
    """Yields each job's name as it ends, whether it succeeded or not."""
    from submitit.core.utils import FailedJobError

    waiting = list(launches)
    running: dict[str, Any] = {}
    try:
        while waiting or running:
            while waiting and len(running) < parallel:
                name = waiting.pop(0)
                launches[name].record.unlink(missing_ok=True)
                running[name] = executor.submit(launches[name])
            time.sleep(0.2)
            for name in [name for name, job in running.items() if job.done()]:
                del running[name]
                yield name
    except FailedJobError as error:
        raise InputError(f"Slurm refused a job: {' '.join(str(error).split())[:300]}") from error
    finally:
        for job in running.values():
            job.cancel(check=False)
