"""Stack the tables of several runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from experiments.console import note
from experiments.method.findings import Findings
from experiments.run_folder.folder import RunFolder


def gather(runs: Iterable[tuple[RunFolder, Mapping[str, Any]]]) -> Findings:
    """Each run comes with the columns that mark its rows."""
    findings = Findings()
    for run, marks in runs:
        findings.add(
            Findings({name: table.assign(**marks) for name, table in run.tables().items()})
        )
        for name in run.edited_tables():
            note(f"{run.path / name} has been edited, and is gathered as it stands.")
    return findings
