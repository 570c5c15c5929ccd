"""The options that the `rasp-` commands share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from experiments.rasp.plans.folder_plan import plan_for_folder
from experiments.rasp.plans.plan import Plan, task_name
from experiments.run_folder.folder import RUNS, slug


@dataclass(frozen=True, kw_only=True)
class Options:
    preset: str = "quick"
    overrides: Mapping[str, str] = field(default_factory=dict)
    """From --set and --seed."""
    model_given: bool = False
    """Whether a preset or seed was given. If not, a model that the folder holds is used."""
    device: str = "auto"
    out: Path | None = None

    def folder(self, task: str, *qualifiers: str | None) -> Path:
        return self.out or RUNS / slug("-".join(filter(None, [task_name(task), *qualifiers])))

    def plan_for_folder(self, task: str) -> tuple[Plan, str | None]:
        return plan_for_folder(
            self.folder(task), task, self.preset, self.overrides, model_given=self.model_given
        )
