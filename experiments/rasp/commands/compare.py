"""`rasp-compare`: which of a task's programs a model follows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.console import Outcome
from experiments.rasp.commands.check import check_plan
from experiments.rasp.commands.options import Options
from experiments.rasp.plans.plan import Plan
from experiments.rasp.report import views
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.stages import run_stages
from experiments.rasp.tasks.task_file import read_task_file
from experiments.report.presentation import outcome_of
from stats.errors import InputError

MAX_PROGRAMS = 12


def _with_rivals(plan: Plan, files: Sequence[Path]) -> Plan:
    programs = dict(plan.file.programs) if plan.file else {plan.task.name: plan.task.program}
    hashes = {"task_file": plan.file.source_hash} if plan.file else {}
    for path in files:
        file = read_task_file(path)
        if twice := sorted(programs.keys() & file.programs.keys()):
            raise InputError(f"Two programs are named {twice[0]!r}. Rename one, or its file.")
        programs |= file.programs
        hashes[path.name] = file.source_hash
    if not 2 <= len(programs) <= MAX_PROGRAMS:
        raise InputError(
            f"A comparison takes 2 to {MAX_PROGRAMS} programs, and there are {len(programs)}. List "
            "them in the task file's PROGRAMS, or add a file with --rival."
        )
    for name, program in programs.items():
        try:
            check_plan(replace(plan, task=replace(plan.task, program=program)))
        except InputError as error:
            raise InputError(f"In the program {name!r}: {error}") from error
    return replace(plan, rivals=programs, hashes={**plan.hashes, "rivals": hashes})


def compare_command(task: str, rivals: Sequence[Path], options: Options) -> Outcome:
    plan, preset = options.plan_for_folder(task)
    run = run_stages(
        _with_rivals(plan, rivals), options.folder(task), options.device, ["rivals"], preset=preset
    )
    tables = run.tables()
    shown = (
        {"Agreement where the programs disagree": views.rivals(tables["rivals"])}
        if "rivals" in tables
        else {}
    )
    return outcome_of(run, PRESENTATION, shown)
