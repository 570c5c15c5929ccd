"""The tables that follow from the finished stages of a program: whole tables, and the verdicts."""

from functools import partial
from pathlib import Path

from experiments.ask.program.report.sections import PRESENTATION
from experiments.ask.program.verdicts import judge_steps
from experiments.method.findings import Findings
from experiments.run_folder.folder import RunFolder
from experiments.study import Study

JOINED = ("sites", "site_checks", "interchange", "interchange_checks", "rivals")


def _derive(run: RunFolder) -> Findings:
    stages = run.finished
    names = [name for name in stages if name.startswith("steps-")]
    names.sort(key=lambda name: stages[name]["details"]["mean_index"])
    tables = {table: run.joined([*names, "behaviour"], f"-{table}") for table in JOINED}
    known = {table: run.table(table) for table in ("behaviour", "interchange_pairs")}
    verdicts = judge_steps(tables | known, stages["examples"]["settings"]["variables"])
    return Findings(tables | {"verdicts": verdicts})


def ensure_report(run: RunFolder) -> Path:
    study = Study(run, {"model": run.finished["examples"]["settings"]["model"]})
    return study.ensure_report(PRESENTATION, partial(_derive, run))
