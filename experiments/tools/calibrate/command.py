"""Run each study's cases under each seed, as a stage apiece."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

import pandas as pd

from experiments.console import Outcome, quietly
from experiments.method.findings import Findings
from experiments.report.presentation import outcome_of
from experiments.run_folder.folder import RUNS, RunFolder, Stage, open_run
from experiments.study import Study
from experiments.tools.calibrate import report
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import choose_devices, using
from stats.errors import require_choice

_MODULES = {
    "rasp": "programs",
    "ask": "tables",
    "shapes": "shapes",
    "directions": "directions",
    "program": "hypotheses",
    "fars": "concepts",
}
_TRUTH = {True: "yes", False: "no", None: "open"}


def _run_cases(study: str, seed: int) -> Findings:
    cases = import_module(f"{__package__}.{_MODULES[study]}")
    with quietly():
        trials = [trial._replace(truth=_TRUTH[trial.truth]) for trial in cases.trials(seed)]
    return Findings({f"parts/{study}-{seed}": pd.DataFrame(trials).assign(study=study, seed=seed)})


def _summarise(run: RunFolder) -> Findings:
    trials = run.joined(list(run.finished))
    return Findings({"trials": trials, "calibration": report.rates(trials)})


def calibrate_command(only: Sequence[str], *, seed: int, seeds: int, out: Path | None) -> Outcome:
    """The result covers every seed that the folder holds under these rules, so a later call can
    add to it."""
    for study in only:
        require_choice("study", study, _MODULES)
    keep_compiled()
    with open_run(out or RUNS / "calibration", "calibration") as run, using(choose_devices("cpu")):
        for name in sorted(run.outdated):
            run.set_aside(Stage(name=name), "it had an earlier revision of the method")
        for study in only or _MODULES:
            for each in range(seed, seed + seeds):
                name, title = f"{study}-{each}", f"cases of {study} with seed {each}"
                stage = Stage(name=name, title=title, seed=each, tables=[f"parts/{name}"])
                Study(run).ensure(stage, partial(_run_cases, study, each))
        Study(run).ensure_report(report.PRESENTATION, partial(_summarise, run))
        tables = run.tables()
    parts = list(report.sections(tables))
    every = {part.title: part.table for part in parts if part.table is not None}
    printed = {part.title: every[part.title] for part in parts if not part.folded}
    return outcome_of(run, report.PRESENTATION, every, printed)
