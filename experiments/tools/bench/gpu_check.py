"""`gpu-check`: the GPU tests, the benchmark and the `paper` presets, in turns of a few minutes.

Each piece is a stage of one run folder, so a turn carries on where the last one stopped.
"""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from experiments.console import Outcome, note
from experiments.fars import commands as fars
from experiments.fars.options import Options
from experiments.rasp.commands import study as rasp
from experiments.rasp.commands.options import Options as RaspOptions
from experiments.report.presentation import draw_report
from experiments.report.timings import PRESENTATION
from experiments.run_folder.folder import RUNS, Stage, open_run
from experiments.tools.bench.catalogue import GPU_CONTESTS, describe_hardware, time_contest
from experiments.tools.bench.command import outcome_of
from experiments.tools.bench.contest import Setup
from experiments.tools.bench.processes import ROOT
from experiments.tools.bench.subjects import random_model, saved
from experiments.tools.bench.turns import Piece, take_turn
from jax_rasp.tasks import TASKS
from llm_bridge.loading import models

UNFINISHED = 3  # the exit status that asks for another turn

_SMOKE_DECODER = {"depth": "1", "vocab_size": "24", "train_length": "12", "test_length": "16"}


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


def _contest(name: str, setup: Setup, folder: Path) -> pd.DataFrame:
    """Its files are no progress, so they stay out of the piece's folder."""
    with TemporaryDirectory() as scratch:
        return time_contest(name, replace(setup, scratch=Path(scratch)), 1 if setup.small else None)


def _rasp_study(task: str, setup: Setup, folder: Path) -> str:
    preset, overrides = ("smoke", _SMOKE_DECODER) if setup.small else ("paper", {})
    options = RaspOptions(preset=preset, overrides=overrides, device=setup.device, out=folder)
    rasp.study_command([task], options)
    return "ran"


def _llm_study(setup: Setup, folder: Path) -> str:
    """The preset's own models would have to be downloaded."""
    model = folder / "random-gpt2"
    if not (model / "tokenizer.json").exists():  # saved again, it would count as another model
        saved(random_model("gpt2", setup), model)
    options = Options(models=[str(model)], preset="paper", device=setup.device)
    if setup.small:
        options = Options(
            models=[str(model)],
            preset="smoke",
            device=setup.device,
            pairs="en-math",
            layers=1,
            protocol="paper",
        )
    fars.study_command(options, folder / "run")
    return "ran"


def _pieces(setup: Setup) -> dict[str, Piece]:
    pieces: dict[str, Piece] = {"tests": _gpu_tests}
    pieces |= {name: partial(_contest, name, setup) for name in GPU_CONTESTS}
    pieces["paper_llm_study"] = partial(_llm_study, setup)
    for task in ["count"] if setup.small else TASKS:
        pieces[f"paper_{task}"] = partial(_rasp_study, task, setup)
    return pieces


def gpu_check_command(*, preset: str, device: str, minutes: float, out: Path | None) -> Outcome:
    device, small = str(models.choose_device(device)), preset == "smoke"
    folder, hardware = out or RUNS / "gpu-check", describe_hardware(device)
    setup = Setup(small=small, device=device, seed=0, model=None, scratch=folder)
    settings = {"preset": preset, "hardware": hardware}
    stage = Stage(name="", settings=settings, seed=0, outputs=[], device=device)
    pieces = _pieces(setup)
    with open_run(folder, "gpu check") as run:
        finished = take_turn(run, pieces, stage, 60 * minutes)
        if finished < len(pieces):
            note(f"{finished} of {len(pieces)} pieces are done. Run this again to carry on.")
            return Outcome({}, status=UNFINISHED)
        table = pd.concat([run.table(f"parts/{name}") for name in pieces], ignore_index=True)

        def gather() -> None:
            run.write_table("bench", table.assign(hardware=hardware), derived=True)
            draw_report(run, PRESENTATION)

        run.describe({"preset": preset})
        # A piece that is tried again keeps its key, and gives other rows.
        report = run.ensure_derived(gather, also=table.to_csv())
        return outcome_of(
            run.table("bench"), {"table": folder / "tables/bench.csv", "report": report}
        )
