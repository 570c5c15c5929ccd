"""The files that the study's stages write, for a decoder of ours or for a pretrained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from experiments.console import note
from experiments.method.findings import Findings
from experiments.method.swap_verdicts import interchange_verdicts
from experiments.method.verdicts import COMPETENT, UNABLE, judge_variables
from experiments.method.vocabulary import NOT_TESTED
from experiments.pages.page import Tables
from experiments.pages.report import draw_report
from experiments.rasp.plan import REVISIONS, Plan
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.show_program import program_tables
from experiments.rasp.subject import Subject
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

    def _judge_and_draw(self, plan: Plan) -> None:
        self._describe_program(plan)
        tables = self.run.tables()
        # The later stages hang on the probes, so theirs is the revision of them all.
        if "probes" in tables and self.run.finished["probe"].get("revision") == REVISIONS["probe"]:
            verdicts = judge_variables(tables, self.exact_match())
            if "interchange_pairs" in tables:
                verdicts = verdicts.merge(interchange_verdicts(tables, self.exact_match()))
            elif self.exact_match() < COMPETENT:
                verdicts = verdicts.assign(interchange=NOT_TESTED, interchange_reason=UNABLE)
            Findings({"verdicts": verdicts}).write(self.run, self.labels, derived=True)
        draw_report(self.run, PRESENTATION)

    def report(self, plan: Plan) -> tuple[Tables, Path]:
        shown = repr((plan.source, plan.names, plan.hashes))
        path = self.run.ensure_derived(partial(self._judge_and_draw, plan), also=shown)
        return self.run.tables(), path
