"""A run folder as a Python object, which shows itself in a notebook."""

import base64
import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from experiments.ask.saved import load_subspace
from experiments.fars.saved import concept_subspace
from experiments.language_models.steering import FoundSubspace
from experiments.report.presentation import opening_of, tables_to_show
from experiments.run_folder.folder import RunFolder, read_run, slug
from experiments.run_folder.manifest import REPORT
from experiments.tools.redraw import ANY_STUDY
from llm_bridge.stimuli.table import column_name
from stats.edits import Site

if TYPE_CHECKING:
    from experiments.rasp.trained import TrainedDecoder


@dataclass(frozen=True)
class Result:
    path: Path
    answer: Sequence[str]
    """The sentences that the report opens with."""
    tables: dict[str, pd.DataFrame] = field(repr=False)
    """Every table of the folder, by the name of its file."""
    figure: Path | None = field(repr=False)

    @property
    def report(self) -> Path:
        return self.path / REPORT

    def _table(self, name: str) -> pd.DataFrame:
        if name not in self.tables:
            raise AttributeError(
                f"This run has no {name}. Its tables are: {', '.join(self.tables)}."
            )
        return self.tables[name]

    @property
    def verdicts(self) -> pd.DataFrame:
        return self._table("verdicts")

    @property
    def sites(self) -> pd.DataFrame:
        """Of `ask`: each measure at each position, part, layer and head."""
        return self._table("sites")

    def subspace(
        self,
        *,
        at: str = "last",
        layer: int,
        part: str = "block",
        head: int | None = None,
        variable: str | None = None,
    ) -> FoundSubspace:
        """The label's subspace at one position and site, or of an `llm-` run, the concepts'.
        `variable` picks one of a program's."""
        run, site = read_run(self.path), Site(layer, part, head)
        with run.naming_edits():
            if run.kind == "model":
                return concept_subspace(run, column_name(at), site)
            run = run if run.kind == "program" else read_run(self.path, "ask")
            return load_subspace(run, column_name(at), site, variable)

    def decoder(self, step: int | None = None) -> "TrainedDecoder":
        """Of a RASP-L task: the trained model, or the one at a kept `step`. This imports JAX."""
        from experiments.rasp.trained import TrainedDecoder

        return TrainedDecoder(self.path, step)

    def __str__(self) -> str:
        return "\n".join([*self.answer, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(' '.join(self.answer))}</p>"]
        if self.figure and self.figure.is_file():
            picture = base64.b64encode(self.figure.read_bytes()).decode()
            parts.append(f'<img width="800" alt="" src="data:image/png;base64,{picture}">')
        parts.append(f"<p>Report: {html.escape(str(self.report))}</p>")
        # A notebook would take text between two dollar signs for maths.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def result_of(run: RunFolder) -> Result:
    tables = tables_to_show(run)
    opening = opening_of(run, ANY_STUDY, tables)
    figure = run.path / f"figures/{slug(opening.figure[0])}.png" if opening.figure else None
    return Result(run.path, opening.answer, tables, figure)


def load(path: str | PathLike[str]) -> Result:
    """Any run folder, even one that is read-only or in use. It needs neither PyTorch nor JAX."""
    return result_of(read_run(Path(path)))
