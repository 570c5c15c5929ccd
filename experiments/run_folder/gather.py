"""Stack the tables of several runs in one folder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from experiments.console import note
from experiments.run_folder.folder import RunFolder


def gather(
    combined: RunFolder,
    runs: Iterable[tuple[RunFolder, Mapping[str, Any]]],
    more: Sequence[Mapping[str, pd.DataFrame]] = (),
) -> None:
    """Each run comes with the columns that mark its rows. `more` holds tables of no one run."""
    parts: dict[str, list[pd.DataFrame]] = {}
    marked = []
    for run, marks in runs:
        marked.append({name: table.assign(**marks) for name, table in run.tables().items()})
        for name in run.edited_tables():
            note(f"{run.path / name} has been edited, and is gathered as it stands.")
    for tables in (*marked, *more):
        for name, table in tables.items():
            parts.setdefault(name, []).append(table)
    for name, stack in parts.items():
        combined.write_table(name, pd.concat(stack, ignore_index=True), derived=True)
