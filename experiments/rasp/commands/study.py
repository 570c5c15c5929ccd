"""The commands that make or analyse a decoder: which folders they fill, and what they print."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from experiments.console import Outcome, note
from experiments.rasp.commands.check import check_plan
from experiments.rasp.commands.options import Options
from experiments.rasp.plans.compiled import compiled_plan
from experiments.rasp.plans.folder_plan import plan_if_compiled
from experiments.rasp.plans.plan import make_plan, task_name
from experiments.rasp.report import views
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.report.terminal import headlines
from experiments.rasp.stages import run_stages
from experiments.report.presentation import outcome_of
from experiments.run_folder.folder import RUNS, RunFolder, open_run, slug
from experiments.study import Study, gather
from jax_rasp.runtime.devices import choose_device
from jax_rasp.tasks import TASKS
from stats.errors import InputError


def _scores(run: RunFolder) -> Outcome:
    tables = run.tables()
    shown = {"Exact match on unseen sequences": views.exact_match_summary(tables["exact_match"])}
    if "compiled" in tables:
        shown["Where each variable is"] = views.compiled(tables["compiled"], tables.get("recovery"))
    return outcome_of(run, PRESENTATION, shown)


def train_command(task: str, options: Options) -> Outcome:
    plan, folder = make_plan(task, options.preset, options.overrides), options.folder(task)
    return _scores(run_stages(plan, folder, options.device, steps=(), preset=options.preset))


def compile_command(task: str, program: str | None, options: Options) -> Outcome:
    plan = compiled_plan(task, "quick", options.overrides, program)
    folder = options.folder(task, program, "compiled")
    return _scores(run_stages(plan, folder, options.device, steps=(), preset="compiled"))


def analyse_command(task: str, steps: Sequence[str], options: Options) -> Outcome:
    plan, preset = options.plan_for_folder(task)
    check_plan(plan, for_probing=True)
    run = run_stages(plan, options.folder(task), options.device, steps, preset=preset)
    return outcome_of(run, PRESENTATION, *headlines(run.tables(), steps))


def study_command(
    tasks: Sequence[str], options: Options, seeds: int = 1, positive_control: bool = False
) -> Outcome:
    preset, overrides, device, out = options.preset, options.overrides, options.device, options.out
    tasks = tasks or list(TASKS)
    names = [slug(task_name(task)) for task in tasks]
    if len(set(names)) < len(names):
        raise InputError("Two of the tasks have one name. Give each once, and rename a task file.")
    several, plans, controls = len(tasks) * seeds > 1, {}, {}
    # All are checked first: a wrong fourth program should not surface after three studies.
    for task, name in zip(tasks, names, strict=True):
        compiled = plan_if_compiled(out, task, preset, overrides) if out and not several else None
        first = compiled or make_plan(task, preset, overrides)
        if positive_control and compiled:
            raise InputError(f"{out} holds a compiled model, which is its own positive control.")
        if positive_control:
            controls[first.task.name] = compiled_plan(task, preset, {})
        note(f"Checking {first.task.name}")
        check_plan(first, for_probing=True)
        for seed in range(first.settings.seed, first.settings.seed + seeds):
            nested = (out or RUNS) / (f"{name}-seed-{seed}" if seed and several else name)
            plans[out if out and not several else nested] = first.with_seed(seed)
    choose_device(device)
    gathered = out or RUNS / ("+".join(names) + (f"-{seeds}-seeds" if seeds > 1 else ""))
    if several:
        with open_run(gathered, "tasks"):
            pass
    steps = ("probe", "erase", "interchange")
    for folder, plan in plans.items():
        control = folder / "positive-control" if positive_control else None
        if control:
            note(f"Studying the compiled program of {plan.task.name} in {control}")
            compiled = controls[plan.task.name].with_seed(plan.settings.seed)
            run_stages(compiled, control, device, steps, preset=preset)
        note(f"Studying {plan.task.name} in {folder}")
        run = run_stages(plan, folder, device, steps, preset=preset, control=control)
    if several:
        with ExitStack() as stack:
            runs = [stack.enter_context(open_run(folder, "task")) for folder in plans]
            run = stack.enter_context(open_run(gathered, "tasks"))
            sources = dict.fromkeys(each.about["input"] for each in runs)
            run.describe({"input": ", ".join(sources), "preset": preset})
            seeded = [(each, {"seed": each.finished["train"]["seed"]}) for each in runs]
            Study(run).ensure_report(PRESENTATION, partial(gather, seeded), runs)
    return outcome_of(run, PRESENTATION, *headlines(run.tables(), steps))
