"""How a study fills its folder: stages that write findings, then derived tables and a report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from experiments.console import note
from experiments.method.findings import Findings
from experiments.report.presentation import Presentation, draw_report
from experiments.run_folder.folder import RunFolder
from experiments.run_folder.manifest import Record
from experiments.run_folder.stage import Stage


@dataclass(frozen=True)
class Study:
    run: RunFolder
    labels: Mapping[str, str] = field(default_factory=dict)
    """The columns that every table gets, such as its `task` or `model`."""

    def ensure(
        self, stage: Stage, measure: Callable[[], Findings] = Findings, **labels: str
    ) -> Record:
        """Write what `measure` finds, with more `labels`, unless this very stage is finished."""

        def compute() -> Mapping[str, Any]:
            findings = measure()
            findings.write(self.run, {**labels, **self.labels}, arrays=stage.arrays)
            return findings.details

        return self.run.ensure(stage, compute)

    def ensure_report(
        self,
        presentation: Presentation,
        derive: Callable[[], Findings],
        others: Sequence[RunFolder] = (),
        also: str = "",
    ) -> Path:
        """Write the tables that `derive` makes from the stages here or in `others`, and draw the
        report, unless neither those stages nor `also` have changed.

        Today's rules cannot judge what an earlier method measured. So an outdated folder keeps the
        tables that it has, and only a new result can replace any.
        """
        run = self.run
        stored = run.derived_tables() if run.outdated else {}

        def make() -> None:
            findings = derive() if run.has_new_results or not stored else Findings()
            findings.tables = stored | findings.tables
            findings.write(run, self.labels, derived=True)
            draw_report(run, presentation)

        return run.ensure_derived(make, others, also)


def gather(runs: Iterable[tuple[RunFolder, Mapping[str, Any]]]) -> Findings:
    """The tables of several runs, stacked. Each run comes with the columns that mark its rows."""
    findings = Findings()
    for run, marks in runs:
        findings.add(
            Findings({name: table.assign(**marks) for name, table in run.tables().items()})
        )
        for name in run.edited_tables():
            note(f"{run.path / name} has been edited, and is gathered as it stands.")
    return findings
