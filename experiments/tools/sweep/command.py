"""`sweep`: run the jobs that are not finished, then gather all that are."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.console import Outcome, note
from experiments.method.findings import Findings
from experiments.report.presentation import opening_of
from experiments.report.wording import listed
from experiments.run_folder.files import file_hash
from experiments.run_folder.folder import RUNS, RunFolder, open_run, read_run, slug
from experiments.run_folder.revisions import REVISIONS
from experiments.study import Study, gather
from experiments.tools.redraw import ANY_STUDY
from experiments.tools.sweep.grid import Job, Sweep, read_sweep
from experiments.tools.sweep.job import Launch, run_here
from experiments.tools.sweep.slurm import SlurmQueue
from stats.errors import InputError

_PROGRAM = Path(__file__).parents[3] / "cli.py"
_FOLDER_OPTIONS = ("--model", "--direction")
_FILE_OPTIONS = (*_FOLDER_OPTIONS, "--stimuli", "--activations", "--untrained", "--program")


def _key(job: Job, folder: Path) -> str:
    """Changes with the methods, the job's arguments, and any file or model that they name."""
    found: list[object] = [job.arguments, REVISIONS]
    for word in job.arguments[1:]:
        option, _, value = word.partition("=")
        path = folder / (value if option in _FILE_OPTIONS else word)
        with suppress(OSError, ValueError):
            if path.is_file():
                found.append(file_hash(path))
            elif option in _FOLDER_OPTIONS:
                found += sorted((file.name, file.stat().st_mtime_ns) for file in path.iterdir())
    return hashlib.sha256(repr(found).encode()).hexdigest()


def _launch(job: Job, sweep: Sweep, out: Path) -> Launch:
    name, *rest = job.arguments
    command = [sys.executable, str(_PROGRAM), name, f"--out={out / 'runs' / job.name}", *rest]
    return Launch(command, sweep.folder, out / "jobs" / f"{job.name}.json", _key(job, sweep.folder))


def _is_finished(launch: Launch, folder: Path) -> bool:
    if launch.ending().get("status") != 0:
        return False
    try:
        return read_run(folder).is_whole()
    except InputError:
        return False


def _why_failed(launch: Launch, state: str | None) -> str:
    ending = launch.ending()
    if not ending or ending["status"] < 0:
        if state not in (None, "COMPLETED"):
            return f"Slurm ended it as {state}, and its own logs are in jobs/submitit"
        return "it was killed, perhaps at a limit on time or memory"
    lines = launch.log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    cause = next((line for line in lines if line.startswith("Error: ")), lines[-1])
    return cause.removeprefix("Error: ")[:200]


def _labels(job: Job, run: RunFolder) -> dict[str, Any]:
    """The report tells runs apart by task and seed, or by model. Other axes join those names."""
    stage = next(iter(run.finished.values()))
    subject = "task" if job.arguments[0].startswith("rasp") else "model"
    apart = {subject, "seed"} if subject == "task" else {subject}
    others = [f"{k.removeprefix('set.')}={v}" for k, v in job.point.items() if k not in apart]
    name = job.point.get(subject) or stage["settings"].get(subject, job.name)
    labels = {k: v for k, v in job.point.items() if k not in ("task", "model")}
    return labels | {
        "run": job.name,
        "seed": stage["seed"],
        subject: " ".join([str(name), *others]),
    }


def sweep_command(file: Path, out: Path | None, check: Callable[[Sequence[str]], None]) -> Outcome:
    """`check` raises an error if the command line would refuse some arguments."""
    sweep = read_sweep(file)
    out = out or RUNS / slug(file.stem)
    for job in sweep.jobs:
        check(job.arguments)
    launches = {job.name: _launch(job, sweep, out.resolve()) for job in sweep.jobs}
    folders = {name: out / "runs" / name for name in launches}
    with open_run(out, "sweep") as combined:
        (out / "jobs").mkdir(exist_ok=True)
        queue = SlurmQueue(launches, out / "jobs/submitit", sweep.slurm) if sweep.on_slurm else None
        pending = [name for name in launches if not _is_finished(launches[name], folders[name])]
        note(f"Running {len(pending)} of {len(launches)} jobs. Their logs are in {out / 'jobs'}")
        reasons: dict[str, str] = {}

        def on_end(name: str, state: str | None) -> None:
            if not _is_finished(launches[name], folders[name]):
                reasons[name] = _why_failed(launches[name], state)
            note(f"  {name}: " + (f"failed: {reasons[name]}" if name in reasons else "done"))

        if queue:
            queue.run(pending, sweep.parallel, on_end)
        else:
            run_here({name: launches[name] for name in pending}, sweep.parallel, on_end)
        table = pd.DataFrame(
            {
                "run": job.name,
                **job.point,
                "state": "failed" if job.name in reasons else "done",
                "seconds": launches[job.name].ending().get("seconds"),
                "reason": reasons.get(job.name),
            }
            for job in sweep.jobs
        )
        done = [job for job in sweep.jobs if job.name not in reasons]
        runs = [read_run(folders[job.name]) for job in done]

        def derive() -> Findings:
            gathered = gather(zip(runs, map(_labels, done, runs), strict=True))
            return Findings({"runs": table} | gathered.tables)

        presets = {run.about["preset"] for run in runs if "preset" in run.about}
        combined.describe({"input": file.name, "preset": listed(sorted(presets)) or "not recorded"})
        report = Study(combined).ensure_report(ANY_STUDY, derive, runs, also=table.to_csv())
    shown = table.assign(ran=["now" if name in pending else "earlier" for name in launches])
    paths = {"table": out / "tables" / "runs.csv", "report": report}
    status = 1 if reasons else 0
    shown = shown[["run", "state", "ran", "seconds", "reason"]]
    return Outcome({"Runs": shown}, paths, status, opening_of(combined, ANY_STUDY).answer)
