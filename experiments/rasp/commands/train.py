"""`rasp-train` and `rasp-compile`: make a decoder for a task, and score it by length."""

from collections.abc import Mapping
from pathlib import Path

from experiments.console import Outcome
from experiments.rasp.plans.compiled import compiled_plan
from experiments.rasp.plans.plan import make_plan
from experiments.rasp.report import views
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.stages import run_stages
from experiments.report.presentation import outcome_of
from experiments.run_folder.folder import RUNS, slug


def train_task(
    task_name: str, *, preset: str, overrides: Mapping[str, str], device: str, out: Path | None
) -> Outcome:
    plan = make_plan(task_name, preset, overrides)
    folder = out or RUNS / slug(plan.task.name)
    run = run_stages(plan, folder, device, steps=(), preset=preset)
    summary = views.exact_match_summary(run.table("exact_match"))
    shown = {"Exact match on unseen sequences": summary}
    return outcome_of(run, PRESENTATION, shown)


def compile_task(
    task_name: str,
    *,
    program: str | None,
    overrides: Mapping[str, str],
    device: str,
    out: Path | None,
) -> Outcome:
    plan = compiled_plan(task_name, "quick", overrides, program)
    folder = out or RUNS / slug("-".join(filter(None, [plan.task.name, program, "compiled"])))
    run = run_stages(plan, folder, device, steps=(), preset="compiled")
    tables = run.tables()
    shown = {"Exact match on unseen sequences": views.exact_match_summary(tables["exact_match"])}
    if "compiled" in tables:
        shown["Where each variable is"] = views.compiled(tables)
    return outcome_of(run, PRESENTATION, shown)
