"""The files that the study's stages write, for a decoder of ours or for a pretrained model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from experiments.pages.console import progress
from experiments.pages.page import Tables
from experiments.pages.report import draw_report
from experiments.rasp.erase import Erased
from experiments.rasp.interchange import Interchanged
from experiments.rasp.plan import Plan
from experiments.rasp.probe import Probed
from experiments.rasp.report.sections import sections
from experiments.rasp.verdicts import interchange_verdicts, verdict_table
from experiments.run_folder.files import write_arrays
from experiments.run_folder.folder import RunFolder
from jax_rasp.decoder.evaluate import LengthScore
from jax_rasp.tasks.data import lengths_up_to

BASES = "arrays/probes.safetensors"
_LEARNED = "arrays/interchange.safetensors"


def _tables(*names: str) -> list[str]:
    return [f"tables/{name}.csv" for name in names]


OUTPUTS = {
    "train": ["checkpoints", *_tables("loss")],
    "prompt": _tables("prompt"),
    "evaluate": _tables("exact_match"),
    "probe": [BASES, *_tables("probes", "probe_checks")],
    "erase": _tables("erasure", "refit", "erasure_checks"),
    "interchange": [_LEARNED, *_tables("interchange", "interchange_pairs", "interchange_checks")],
}


@dataclass(frozen=True)
class Results:
    run: RunFolder
    plan: Plan
    model: str | None = None
    """The name of a pretrained one."""

    def write(self, *, derived: bool = False, **tables: pd.DataFrame) -> None:
        labels = {"task": self.plan.task.name} | ({"model": self.model} if self.model else {})
        for name, table in tables.items():
            if len(table):
                self.run.write_table(name, table.assign(**labels), derived=derived)

    def write_exact_match(self, scores: Iterable[LengthScore]) -> None:
        settings, rows = self.plan.settings, []
        lengths = lengths_up_to(self.plan.task, settings, settings.test_length)
        with progress("Scoring lengths", len(lengths)) as advance:
            for score in scores:
                advance()
                if score.n:
                    rows.append((score.length, score.exact_match, score.n, score.standard_error))
        table = pd.DataFrame(sorted(rows), columns=["length", "exact_match", "n", "standard_error"])
        table = table.assign(task=self.plan.task.name, train_length=settings.train_length)
        self.run.write_table("exact_match", table.assign(model=self.model) if self.model else table)

    def write_probes(self, found: Probed) -> None:
        write_arrays(self.run.path / BASES, found.bases)
        self.write(probes=found.probes, probe_checks=found.checks)

    def write_erasure(self, found: Erased) -> None:
        self.write(erasure=found.erasure, refit=found.refit, erasure_checks=found.checks)

    def write_interchange(self, found: Interchanged) -> None:
        write_arrays(self.run.path / _LEARNED, found.bases)
        self.write(
            interchange=found.scores, interchange_pairs=found.pairs, interchange_checks=found.checks
        )

    def _judge_and_draw(self) -> None:
        tables = self.run.tables()
        if "probes" in tables:
            ability = tables["exact_match"].query("length <= train_length")["exact_match"].mean()
            none = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
            checks = tables["probe_checks"], tables.get("erasure_checks", none)
            verdicts = verdict_table(tables["probes"], *checks, ability)
            if "interchange_pairs" in tables:
                swaps = tables["interchange_pairs"], tables.get("interchange_checks")
                verdicts = verdicts.merge(interchange_verdicts(*swaps, ability))
            self.write(verdicts=verdicts, derived=True)
        draw_report(self.run, sections)

    def report(self) -> tuple[Tables, Path]:
        path = self.run.ensure_derived(self._judge_and_draw)
        return self.run.tables(), path
