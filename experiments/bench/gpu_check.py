"""`gpu-check`: the GPU tests, the benchmark and the `paper` presets, in turns of a few minutes.

Each piece is a stage of one run folder, so a turn carries on where the last one stopped.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.bench.catalogue import GPU_CONTESTS, describe_hardware, time_contest
from experiments.bench.command import outcome_of
from experiments.bench.contest import Setup
from experiments.bench.processes import ROOT
from experiments.bench.subjects import random_model, saved
from experiments.console import Outcome, note
from experiments.fars import commands as fars
from experiments.fars.options import make_options
from experiments.pages.report import draw_report
from experiments.pages.timings import PRESENTATION
from experiments.rasp import study as rasp
from experiments.rasp.time_limit import Overdue, call_within
from experiments.run_folder.files import write_text
from experiments.run_folder.folder import RUNS, RunFolder, Stage, open_run
from experiments.run_folder.manifest import MANIFEST
from jax_rasp.tasks import TASKS
from llm_bridge.loading import models

UNFINISHED = 3  # the exit status that asks for another turn

Piece = Callable[[Path], pd.DataFrame | str]
"""Takes a folder of its own. Gives a contest's rows, or the result of work that is only run."""


class _TurnIsOverError(Exception):
    pass


def _gpu_tests(folder: Path) -> str:
    files = [
        str(path)
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if "pytest.mark.gpu" in path.read_text(encoding="utf-8")
    ]
    if not files:
        return "needs a clone, which has the tests"
    with (folder / "pytest.log").open("w") as log:
        pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files]
        status = subprocess.run(pytest, cwd=ROOT, stdout=log, stderr=log).returncode
    ending = (folder / "pytest.log").read_text(errors="replace").strip().rpartition("\n")[2]
    return f"failed: {ending}" if status else ending.partition(" in ")[0]


def _rasp_study(task: str, setup: Setup, folder: Path) -> str:
    preset, overrides = ("smoke", {"depth": "1"}) if setup.small else ("paper", {})
    rasp.study_command(
        [task], preset=preset, overrides=overrides, seeds=1, device=setup.device, out=folder
    )
    return "ran"


def _llm_study(setup: Setup, folder: Path) -> str:
    """The preset's own models would have to be downloaded."""
    model = folder / "random-gpt2"
    if not (model / "tokenizer.json").exists():  # saved again, it would count as another model
        saved(random_model("gpt2", setup), model)
    options = make_options(models=[str(model)], preset="paper", device=setup.device)
    if setup.small:
        options = make_options(
            models=[str(model)], preset="smoke", device=setup.device, pairs="en-math", layers=1
        )
    fars.study_command(options, folder / "run")
    return "ran"


def _pieces(setup: Setup) -> dict[str, Piece]:
    def contest(name: str, folder: Path) -> pd.DataFrame:
        return time_contest(name, replace(setup, scratch=folder), 1 if setup.small else None)

    pieces: dict[str, Piece] = {"tests": _gpu_tests}
    pieces |= {name: partial(contest, name) for name in GPU_CONTESTS}
    pieces["paper_llm_study"] = partial(_llm_study, setup)
    for task in ["count"] if setup.small else TASKS:
        pieces[f"paper_{task}"] = partial(_rasp_study, task, setup)
    return pieces


def _saved_files(folder: Path) -> set[Path]:
    """A manifest is rewritten whenever a stage starts, which is no progress."""
    return {path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST}


def _attempt(piece: Piece, folder: Path, seconds: float, *, is_first: bool) -> pd.DataFrame:
    """A piece's rows. One that cannot end, or save anything, in a whole turn has failed."""
    folder.mkdir(parents=True, exist_ok=True)
    clock = folder.with_suffix(".seconds")
    spent = float(clock.read_text()) if clock.exists() else 0.0
    before, start = _saved_files(folder), time.monotonic()
    try:
        found = call_within(seconds, partial(piece, folder))
    except Overdue:
        if not is_first or _saved_files(folder) - before:
            raise _TurnIsOverError from None
        found = "failed: it saved nothing in a whole turn. Raise --minutes."
    except Exception as error:  # whatever a new machine raises, the other pieces still count
        found = f"failed: {error!r:.200}"
    finally:
        spent += time.monotonic() - start
        write_text(clock, str(spent))
    if isinstance(found, pd.DataFrame):
        return found
    times = dict.fromkeys(("our_seconds", "our_low", "our_high"), spent)
    return pd.DataFrame([{"work": folder.name, **times, "repeats": 1, "result": found}])


def take_turn(run: RunFolder, pieces: dict[str, Piece], stage: Stage, seconds: float) -> list[str]:
    """Runs pieces until the time is up or one fails, since a GPU's error may spoil the process.
    Returns the names of those that are finished."""
    deadline, finished = time.monotonic() + seconds, []
    attempts: list[pd.DataFrame] = []

    def compute(name: str) -> None:
        if any(rows["result"].str.startswith("failed").any() for rows in attempts):
            raise _TurnIsOverError
        left, folder = deadline - time.monotonic(), run.path / "work" / name
        attempts.append(_attempt(pieces[name], folder, left, is_first=not attempts))
        run.write_table(f"parts/{name}", attempts[-1])

    for name in pieces:
        try:
            outputs = [f"tables/parts/{name}.csv"]
            run.ensure(replace(stage, name=name, outputs=outputs), partial(compute, name))
        except _TurnIsOverError:
            break
        finished.append(name)
    return finished


def gpu_check_command(*, preset: str, device: str, minutes: float, out: Path | None) -> Outcome:
    device, small = str(models.choose_device(device)), preset == "smoke"
    folder, hardware = out or RUNS / "gpu-check", describe_hardware(device)
    setup = Setup(small=small, device=device, seed=0, model=None, scratch=folder)
    settings = {"preset": preset, "hardware": hardware}
    stage = Stage(name="", settings=settings, seed=0, outputs=[], device=device)
    pieces = _pieces(setup)
    with open_run(folder, "gpu check") as run:
        finished = take_turn(run, pieces, stage, 60 * minutes)
        if len(finished) < len(pieces):
            note(f"{len(finished)} of {len(pieces)} pieces are done. Run this again to carry on.")
            return Outcome({}, status=UNFINISHED)

        def gather() -> None:
            table = pd.concat([run.table(f"parts/{name}") for name in pieces], ignore_index=True)
            run.write_table("bench", table.assign(hardware=hardware), derived=True)
            draw_report(run, PRESENTATION)

        run.describe({"preset": preset})
        report = run.ensure_derived(gather)
        return outcome_of(
            run.table("bench"), {"table": folder / "tables/bench.csv", "report": report}
        )
