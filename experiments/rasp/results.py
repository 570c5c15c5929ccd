"""The steps and verdicts in a run folder, for a decoder of ours or for a pretrained model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from experiments.console import note
from experiments.method.findings import Findings
from experiments.method.interchange.verdicts import COMPETENT
from experiments.rasp.method.subject import Subject
from experiments.rasp.method.swap_verdicts import judge_study
from experiments.rasp.plans.plan import Plan
from experiments.rasp.plans.steps import PROBE_ARRAYS
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.show_program import program_tables
from experiments.study import Study
from jax_rasp.tasks import TASKS

_INTERVENTIONS = ("erase", "interchange")


def task_source(plan: Plan) -> str:
    """Where a task came from, as its report says."""
    return "built-in task" if plan.argument in TASKS else Path(plan.argument).name


class Results(Study):
    """Its labels are the `task`, and a pretrained `model`."""

    def measure(self, step: str, subject: Subject) -> Findings:
        steps = {
            "evaluate": subject.evaluate,
            "probe": subject.probe,
            "erase": lambda: subject.erase(self.run.arrays(PROBE_ARRAYS)),
            "interchange": lambda: subject.interchange(self.run.arrays(PROBE_ARRAYS)),
        }
        return steps[step]()

    def exact_match(self) -> float:
        """At the training lengths."""
        return self.run.table("exact_match").query("length <= train_length")["exact_match"].mean()

    def possible(self, steps: Sequence[str]) -> list[str]:
        """Erasures and swaps show nothing in a model that cannot do its task."""
        if self.exact_match() >= COMPETENT or set(steps).isdisjoint(_INTERVENTIONS):
            return list(steps)
        note(f"  {self.inability()}, so nothing is erased or swapped.")
        return [name for name in steps if name not in _INTERVENTIONS]

    def inability(self) -> str:
        model, task = self.labels.get("model", "The model"), self.labels["task"]
        return f"{model} cannot do {task} (exact match {self.exact_match():.2f})"

    def _derive(self, plan: Plan) -> Findings:
        derived, probe = {"tokens": plan.names.table()}, self.run.finished.get("probe")
        # The probes may be of another version of the program, whose source is gone.
        if probe is None or probe["inputs"] == plan.hashes.get("probe", {}):
            derived |= program_tables(plan)
        if "probes" in (tables := self.run.tables(leaving_out=self.run.outdated)):
            derived["verdicts"] = judge_study(tables, self.exact_match())
        current = [name for name in _INTERVENTIONS if name not in self.run.outdated]
        return Findings(derived | {"together": self.run.joined(current, "-together")})

    def report(self, plan: Plan) -> None:
        also = repr((plan.source, plan.names, plan.hashes))
        self.ensure_report(PRESENTATION, partial(self._derive, plan), also=also)
