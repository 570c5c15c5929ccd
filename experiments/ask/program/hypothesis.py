"""From a table and some programs to each variable's splits and pairs. No model is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from experiments.ask.program.graph import columns_behind, direct_edges, downstream
from experiments.ask.program.pairs import Pairing, RowPairs
from experiments.ask.program.running import Program, Traced, shown
from experiments.ask.question import StudyTable, study_table
from experiments.method.correlates import Rival, decorrelated
from experiments.method.examples import FIT, VALIDATION, Codes
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.run_folder.files import USER_COLUMN
from experiments.tables.columns import Columns
from experiments.tables.kinds import Kind
from experiments.tables.positions import quoted_ends
from experiments.tables.rivals import fixes
from experiments.tables.rows import LabelledTexts
from stats.checks import Matrix
from stats.errors import InputError

_OF_PROGRAM = "{} in {}"  # another variable, among the columns


@dataclass(frozen=True)
class Step:
    """A variable of one program."""

    traced: Traced
    name: str
    table: StudyTable
    """With its values as the labels."""
    rivals: Sequence[Rival]
    """Its subspace is fitted apart from them."""
    obstacle: str
    sets: Mapping[str, RowPairs]
    """It has none if it cannot be swapped."""
    competitors: Sequence[str]
    disputed: Mapping[str, RowPairs]
    """By competitor, where there are enough."""

    @property
    def labels(self) -> dict[str, str]:
        """The columns that name it in a table."""
        return {"program": self.traced.program.name, "variable": self.name}

    def fit(self, x: Matrix, *, is_final: bool = True) -> LabelSubspace:
        """Once the validation rows have made their choice, they join the fit."""
        design = self.table.design
        x = decorrelated(x, design, (at.values for at in self.rivals))
        if is_final:
            splits = np.where(design.splits == VALIDATION, FIT, design.splits)
            design = replace(design, splits=splits)
        return fit_subspace(x, design)


def _kind(traced: Traced, name: str) -> Kind:
    named = traced.runs[0].named
    kind, period, order = named.kinds[name]
    try:
        return Kind.of_options(kind or None, period, order)
    except InputError as error:  # the options have the same names here
        raise InputError(f"{named.places[name]}: {str(error).replace('--', '')}") from error


def _is_rival(rival: Rival, labels: Codes, answers: Codes) -> bool:
    """One that is finer or coarser than the variable cannot be held still while that varies. To
    hold still what the answer fixes would mix the variable with the answer's other causes."""
    is_nested = fixes([rival.values], labels) or fixes([labels], rival.values)
    return not (is_nested or fixes([answers], rival.values))


class Hypothesis:
    def __init__(
        self, columns: Columns, programs: Sequence[Program], positions: Sequence[str], seed: int
    ) -> None:
        self.texts = columns.texts
        quoted_ends(self.texts, positions)  # a mistake in them is no variable's
        self.programs = {at.name: Traced(at, columns.rows) for at in programs}
        self.edges = {name: direct_edges(traced) for name, traced in self.programs.items()}
        self.steps: list[Step] = []
        self.unstudied: dict[tuple[str, str], str] = {}
        """Why the table cannot be split by a program's variable."""
        for program, traced in self.programs.items():
            for name in traced.labels:
                later, kind = downstream(self.edges[program], name), _kind(traced, name)
                try:
                    texts = self._labelled(traced, name, kind, later)
                    table = study_table(texts, positions, None, seed)
                except InputError as error:
                    self.unstudied[program, name] = str(error).replace("--", "").rstrip(".")
                else:
                    self.steps.append(self._step(traced, name, table, later))
        if not self.steps:
            (program, name), why = next(iter(self.unstudied.items()))
            place = self.programs[program].runs[0].named.places[name]
            raise InputError(
                f"{place}: no variable can be studied. With {name!r} as the label: {why}."
            )

    def _labelled(self, traced: Traced, name: str, kind: Kind, later: set[str]) -> LabelledTexts:
        """The other variables join the columns, but for those that are computed from this one."""
        others = {
            USER_COLUMN + _OF_PROGRAM.format(other, program): values
            for program, each in self.programs.items()
            for other, values in each.labels.items()
            if each is not traced or other not in later
        }
        table = self.texts.table.assign(label=traced.labels[name], **others)
        if table["label"].nunique() == 1:
            raise InputError(f"it is {table['label'].iloc[0]!r:.60} in every row")
        headers = {"label": name, **self.texts.headers}
        return LabelledTexts(table, headers, kind=kind.decided_by(table["label"]))

    def _competitors(self, traced: Traced, name: str, table: StudyTable) -> dict[str, Traced]:
        """The other programs with a variable that has a column in common with this one, or predicts
        it. A program that only leaves a variable out does not deny it."""
        columns = columns_behind(self.edges[traced.program.name], name)
        predictors = {rival.name for rival in table.rivals}
        return {
            program: each
            for program, each in self.programs.items()
            for other in each.labels
            if each is not traced
            if columns & columns_behind(self.edges[program], other)
            or _OF_PROGRAM.format(other, program) in predictors
        }

    def _step(self, traced: Traced, name: str, table: StudyTable, later: set[str]) -> Step:
        answers, design = traced.answer_codes, table.design
        rivals = [at for at in table.rivals if _is_rival(at, design.labels, answers)]
        pairing = Pairing(traced, name, design, [at for at in traced.labels if at not in later])
        sets, competitors = pairing.sets(), self._competitors(traced, name, table)
        disputed = {} if pairing.obstacle else pairing.disputed(competitors)
        return Step(traced, name, table, rivals, pairing.obstacle, sets, [*competitors], disputed)

    @property
    def answered(self) -> StudyTable:
        """For tokenising the texts, each of which an answer follows."""
        answers = list(map(shown, self.steps[0].traced.answers))
        texts = replace(self.texts, table=self.texts.table.assign(answer=answers))
        return replace(self.steps[0].table, texts=texts)
