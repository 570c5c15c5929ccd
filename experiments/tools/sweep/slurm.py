"""Submit jobs to Slurm through submitit, and follow them by their ids from command to command."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from experiments.console import note
from experiments.run_folder.files import write_text
from experiments.tools.sweep.job import Launch, OnEnd
from experiments.tools.sweep.resources import described, further_options, slurm_parameters
from stats.errors import InputError

# In any other state, such as SUSPENDED, a job may still run.
_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_LONGEST_PAUSE = 30  # seconds between two questions to Slurm
_PATIENCE = 120  # seconds for which a job that has ended may still count toward a limit


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def _make_executor(folder: Path, table: Mapping[str, Any]) -> Any:
    try:
        import submitit
    except ImportError as error:
        raise InputError(
            'A sweep on Slurm needs submitit. Install it with pip install ".[cluster]".'
        ) from error
    try:
        parameters = slurm_parameters(table)
        # -P keeps the working folder, and any file of the user's in it, off the import path.
        executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
        executor.update_parameters(**parameters)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"Cannot use Slurm: {_one_line(error)}.") from error
    note(f"Each job asks Slurm for {described(parameters) or 'its defaults'}.")
    return executor


@contextmanager
def _unbroken() -> Iterator[None]:
    """Put off a hang-up, a kill or Ctrl-C until the end of the block."""
    signals = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
    received: list[int] = []
    # The mask shields sbatch, which inherits it. The handlers serve for our other threads.
    handlers = [signal.signal(one, lambda number, _: received.append(number)) for one in signals]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for one, handler in zip(signals, handlers, strict=True):
            signal.signal(one, handler)
        for number in received:
            signal.raise_signal(number)


class SlurmQueue:
    """Each job's id is kept in `jobs/NAME.slurm` for as long as the job may be in the queue."""

    def __init__(
        self, launches: Mapping[str, Launch], folder: Path, table: Mapping[str, Any]
    ) -> None:
        self._launches = launches
        self._executor = _make_executor(folder, table)
        cluster = further_options(table).get("clusters")
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        self._said_silent = False
        self._running: dict[str, str] = {}
        """Each job's id, by its name."""
        self._take_over()

    def _id_file(self, name: str) -> Path:
        return self._launches[name].record.with_suffix(".slurm")

    def _take_over(self) -> None:
        """Follow the jobs that an earlier command left in the queue."""
        outdated = []
        for name, launch in self._launches.items():
            if not self._id_file(name).exists():
                continue
            try:
                saved = json.loads(self._id_file(name).read_text(encoding="utf-8"))
                self._running[name] = str(int(saved["id"]))
                if saved["key"] != launch.key:
                    outdated.append(name)
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(
                    f"{self._id_file(name)} is damaged. Cancel its job if squeue lists it, and "
                    "delete the file."
                ) from error
        self._forget(self._over())
        outdated = [name for name in outdated if name in self._running]
        if outdated:
            note(f"Cancelling jobs whose options or files have changed: {', '.join(outdated)}")
            if not self._cancel(outdated):
                raise InputError("scancel failed. Run the same command when Slurm answers.")
        if self._running:
            note(f"Slurm still has {len(self._running)} of the jobs, from an earlier command.")

    def _forget(self, names: Collection[str]) -> None:
        for name in names:
            self._id_file(name).unlink(missing_ok=True)
            del self._running[name]

    def _submit(self, name: str) -> str | None:
        """Returns Slurm's message if it refuses the job."""
        from submitit.core.utils import FailedJobError, FailedSubmissionError
        from submitit.helpers import CommandFunction

        launch = self._launches[name]
        launch.record.unlink(missing_ok=True)
        # A job that Slurm has accepted must not go unrecorded. submitit prints each refusal.
        with _unbroken(), redirect_stderr(io.StringIO()):
            try:
                job = self._executor.submit(CommandFunction(launch.command_line))
            except FailedJobError as error:
                return _one_line(error)
            except FailedSubmissionError as error:
                raise InputError(f"sbatch gave no job id: {_one_line(error)}.") from error
            self._running[name] = job.job_id
            write_text(self._id_file(name), json.dumps({"id": job.job_id, "key": launch.key}))
        return None

    def _ask(self, program: str, *arguments: str) -> dict[str, str] | None:
        """The states that one of Slurm's programs prints, by job id, or None if it fails."""
        command = [program, *self._cluster, *arguments]
        try:
            ended = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        except (OSError, subprocess.SubprocessError):
            return None
        rows = [line.split("|") for line in ended.stdout.splitlines() if "|" in line]
        # sacct says "CANCELLED by 1000".
        return {row[0].strip(): row[1].strip().partition(" ")[0] for row in rows}

    def _over(self) -> dict[str, str | None]:
        """The jobs that are over, each with its last state if that is known."""
        if not self._running:
            return {}
        mine = ["--all", "--states=all", f"--user={os.getuid()}"]
        queue = self._ask("squeue", "--noheader", *mine, "--format=%i|%T")
        states = dict(queue or {})
        # The queue forgets a job minutes after its end. Not every cluster keeps accounts.
        if absent := [number for number in self._running.values() if number not in states]:
            past = self._ask("sacct", "-o", "JobID,State", "--parsable2", "-j", ",".join(absent))
            states = (past or {}) | states
            if queue is None and past is None and not self._said_silent:
                note("  Neither squeue nor sacct answers, so a job that is killed goes unnoticed.")
                self._said_silent = True
        over: dict[str, str | None] = {}
        for name, number in self._running.items():
            has_left = queue is not None and number not in queue
            if states.get(number) in _FINAL_STATES:
                over[name] = states[number]
            elif has_left or (number not in states and self._launches[name].record.exists()):
                over[name] = None
        return over

    def _cancel(self, names: Collection[str]) -> bool:
        is_cancelled = self._ask("scancel", *(self._running[name] for name in names)) is not None
        if is_cancelled:
            self._forget(names)
        return is_cancelled

    def _follow(self, waiting: list[str], parallel: int, on_end: OnEnd) -> None:
        """A job that is refused is offered again as others end."""
        started, retry_until, was_refused = time.monotonic(), 0.0, False
        over: dict[str, str | None] = {}
        while waiting or self._running:
            may_have_room = time.monotonic() < retry_until
            may_submit = may_have_room or not was_refused or not self._running
            while may_submit and waiting and len(self._running) < parallel:
                refusal = self._submit(waiting[0])
                if refusal is None:
                    del waiting[0]
                    continue
                if not self._running and not may_have_room:
                    raise InputError(
                        f"Slurm refused a job: {refusal}. Check [slurm], or wait for your other "
                        "jobs, and run the same command again."
                    )
                if not was_refused:
                    note(f"  Slurm takes no more for now: {refusal}. The rest follow as jobs end.")
                was_refused, may_submit = True, False
            # Quick failures show at once, and a long sweep spares the scheduler.
            time.sleep(min(_LONGEST_PAUSE, 0.1 + (time.monotonic() - started) / 10))
            seen_before, over = over, self._over()
            for name, state in over.items():
                # Without a record, look twice: a shared disk lags, and Slurm may requeue the job.
                if name in seen_before or self._launches[name].ending().get("status", -1) >= 0:
                    self._forget([name])
                    retry_until = time.monotonic() + _PATIENCE
                    on_end(name, state)

    def run(self, names: Sequence[str], parallel: int, on_end: OnEnd) -> None:
        """Only Ctrl-C cancels the jobs. After any other end, the same command finds them again."""
        try:
            self._follow([name for name in names if name not in self._running], parallel, on_end)
        except KeyboardInterrupt:
            if self._running and not self._cancel(list(self._running)):
                note(f"scancel failed, so these jobs may go on: {' '.join(self._running.values())}")
            raise
