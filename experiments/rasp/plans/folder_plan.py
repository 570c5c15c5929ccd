"""The plan for a command on a run folder that may already hold a model."""

from collections.abc import Mapping
from pathlib import Path

from experiments.console import note
from experiments.rasp.plans import compiled
from experiments.rasp.plans.plan import (
    Plan,
    make_plan,
    recorded_settings,
    task_name,
    was_trained_on,
)
from experiments.run_folder.folder import MANIFEST, read_run


def plan_if_compiled(
    folder: Path, task: str, preset: str, overrides: Mapping[str, str]
) -> Plan | None:
    """A compiled model stays compiled under every command but `rasp-train`."""
    stages = read_run(folder).finished if (folder / MANIFEST).exists() else {}
    made = stages.get("train", {}).get("settings", {})
    if "compiled" not in made or made["task"] != task_name(task):
        return None
    note(f"Using the compiled model in {folder}")
    recorded = recorded_settings(stages)
    kept = {name: recorded[name] for name in compiled.SETTINGS if name in recorded}
    return compiled.compiled_plan(task, preset, kept | dict(overrides), made["compiled"])


def plan_for_folder(
    folder: Path, task: str, preset: str, overrides: Mapping[str, str], *, model_given: bool
) -> tuple[Plan, str | None]:
    """Unless a preset or seed was given, the plan has the settings of the folder's model. It comes
    with its preset, or with None where the folder's still holds."""
    if plan := plan_if_compiled(folder, task, preset, overrides):
        return plan, preset if preset == "smoke" else None
    run = read_run(folder, "task") if (folder / MANIFEST).exists() else None
    if model_given or run is None or not was_trained_on(task, run.finished):
        return make_plan(task, preset, overrides), preset
    note(f"Using the settings of the model in {folder}")
    recorded = recorded_settings(run.finished)
    if "steps" in overrides:
        recorded.pop("dataset_size", None)
    return make_plan(task, run.about.get("preset") or preset, {**recorded, **overrides}), None
