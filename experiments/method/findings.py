"""What every step returns: tables and arrays for the run folder, and evidence for verdicts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.checks import Evidence
from experiments.run_folder.files import write_arrays
from experiments.run_folder.folder import RunFolder
from stats.errors import InputError


@dataclass
class Findings:
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    """For the record of the stage in the manifest."""

    def add(self, other: "Findings", **columns: object) -> None:
        """Take in more findings, with these columns. Tables of one name are stacked."""
        for name, table in other.tables.items():
            earlier = [self.tables[name]] if name in self.tables else []
            self.tables[name] = pd.concat([*earlier, table.assign(**columns)], ignore_index=True)
        self.evidence |= other.evidence
        self.arrays |= other.arrays

    def skip(self, analysis: str, reason: str) -> None:
        row = {"analysis": analysis, "reason": reason.rstrip(".")}
        note(f"  Skipped {analysis}: {row['reason']}.")
        self.add(Findings({"skipped": pd.DataFrame([row])}))

    def attempt(self, analysis: str, run: Callable[..., "Findings"], *arguments: Any) -> bool:
        """Take in an analysis, or the reason why the design cannot support it."""
        try:
            self.add(run(*arguments))
        except InputError as error:
            self.skip(analysis, str(error))
            return False
        return True

    def write(
        self,
        run: RunFolder,
        labels: Mapping[str, str],
        *,
        arrays: str | None = None,
        derived: bool = False,
    ) -> None:
        """Each table gets those of the `labels` that it lacks as columns. `arrays` names the
        arrays' file."""
        if arrays:
            write_arrays(run.path / arrays, self.arrays)
        for name, table in self.tables.items():
            missing = {column: value for column, value in labels.items() if column not in table}
            if len(table):
                run.write_table(name, table.assign(**missing), derived=derived)
