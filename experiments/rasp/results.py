"""The files that the study's stages write, for a decoder of ours or for a pretrained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from experiments.console import note
from experiments.method.findings import Findings
from experiments.method.swap_verdicts import interchange_verdicts
from experiments.method.verdicts import COMPETENT, UNABLE, judge_variables
from experiments.method.vocabulary import NOT_TESTED
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import REVISIONS, Plan
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.show_program import program_tables
from experiments.report.presentation import draw_report
from experiments.run_folder.folder import RunFolder
from jax_rasp.tasks import TASKS

PROBE_ARRAYS = "arrays/probes.safetensors"
_ARRAYS = {"probe": PROBE_ARRAYS, "interchange": "arrays/interchange.safetensors"}
_INTERVENTIONS = {"erase", "interchange"}


def _tables(*names: str) -> list[str]:
    return [f"tables/{name}.csv" for name in names]


OUTPUTS = {
    "train": ["checkpoints", *_tables("loss")],
    "prompt": _tables("prompt"),
    "evaluate": _tables("exact_match"),
    "probe": [_ARRAYS["probe"], *_tables("probes", "probes_by_position", "probe_checks")],
    "recovery": _tables("recovery"),
    "rivals": _tables("rivals", "rival_programs"),
    "history": _tables("probes_by_step", "exact_match_by_step"),
    "erase": _tables("erasure", "refit", "erasure_checks"),
    "interchange": [
        _ARRAYS["interchange"],
        *_tables("interchange", "interchange_pairs", "interchange_checks", "corruptions"),
    ],
}


def task_source(plan: Plan) -> str:
    """Where a task came from, as its report says."""
    return "built-in task" if plan.argument in TASKS else Path(plan.argument).name


@dataclass(frozen=True)
class Results:
    run: RunFolder
    labels: dict[str, str]
    """The columns that every table gets: its `task`, and a pretrained `model`."""

    def measure(self, stage: str, subject: Subject) -> None:
        """Run one step of the method, and write what it finds."""
        steps = {
            "evaluate": subject.evaluate,
            "probe": subject.probe,
            "erase": lambda: subject.erase(self.run.arrays(_ARRAYS["probe"])),
            "interchange": lambda: subject.interchange(self.run.arrays(_ARRAYS["probe"])),
        }
        steps[stage]().write(self.run, self.labels, arrays=_ARRAYS.get(stage))

    def exact_match(self) -> float:
        """At the training lengths."""
        return self.run.table("exact_match").query("length <= train_length")["exact_match"].mean()

    def possible(self, steps: Sequence[str]) -> list[str]:
        """Erasures and swaps show nothing in a model that cannot do its task."""
        if self.exact_match() >= COMPETENT or _INTERVENTIONS.isdisjoint(steps):
            return list(steps)
        note(f"  {self.inability()}, so nothing is erased or swapped.")
        return [name for name in steps if name not in _INTERVENTIONS]

    def inability(self) -> str:
        model, task = self.labels.get("model", "The model"), self.labels["task"]
        return f"{model} cannot do {task} (exact match {self.exact_match():.2f})"

    def _describe_program(self, plan: Plan) -> None:
        tables = {"tokens": plan.names.table()}
        # The probes may be of an earlier program, whose source is gone.
        probe = self.run.finished.get("probe")
        if probe is None or probe["inputs"] == plan.hashes.get("probe", {}):
            tables |= program_tables(plan)
        Findings(tables).write(self.run, self.labels, derived=True)

    def _verdicts(self) -> pd.DataFrame:
        tables, exact_match = self.run.tables(), self.exact_match()
        verdicts = judge_variables(tables, exact_match)
        if "interchange_pairs" in tables:
            return verdicts.merge(interchange_verdicts(tables, exact_match))
        if exact_match < COMPETENT:
            return verdicts.assign(interchange=NOT_TESTED, interchange_reason=UNABLE)
        return verdicts

    def report(self, plan: Plan) -> None:
        # The later stages hang on the probes. What earlier rules made cannot be judged again.
        probe = self.run.finished.get("probe")
        is_outdated = probe is not None and probe.get("revision") != REVISIONS["probe"]
        kept = self.run.derived_tables().get("verdicts") if is_outdated else None

        def judge_and_draw() -> None:
            self._describe_program(plan)
            verdicts = self._verdicts() if probe and not is_outdated else kept
            if verdicts is not None:
                Findings({"verdicts": verdicts}).write(self.run, self.labels, derived=True)
            draw_report(self.run, PRESENTATION)

        self.run.ensure_derived(judge_and_draw, also=repr((plan.source, plan.names, plan.hashes)))
