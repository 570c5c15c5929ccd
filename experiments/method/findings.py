"""What an analysis returns: tables for the run folder, and evidence for the verdicts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from experiments.method.checks import Evidence, evidence_table
from experiments.pages.console import note
from experiments.run_folder.folder import RunFolder
from stats.errors import InputError


@dataclass
class Findings:
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=dict)

    def add(self, other: "Findings") -> None:
        """Take in more findings. Tables of one name are stacked."""
        for name, table in other.tables.items():
            earlier = [self.tables[name]] if name in self.tables else []
            self.tables[name] = pd.concat([*earlier, table], ignore_index=True)
        self.evidence |= other.evidence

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
        self, run: RunFolder, model: str, evidence_name: str, *, derived: bool = False
    ) -> None:
        evidence = {evidence_name: evidence_table(self.evidence)} if self.evidence else {}
        for name, table in (self.tables | evidence).items():
            labelled = table if "model" in table else table.assign(model=model)
            run.write_table(name, labelled, derived=derived)
