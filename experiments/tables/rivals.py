"""The columns of a table that the model might be using in the label's place."""

from collections.abc import Iterator, Sequence
from operator import contains

import numpy as np
import pandas as pd

from experiments.method.correlates import ANSWER, UNNAMED, WORDS, Rival
from experiments.method.examples import Codes, Rows
from experiments.method.pairs import NO_SOURCE, PairedExamples
from experiments.run_folder.files import USER_COLUMN
from experiments.tables.rows import LabelledTexts
from experiments.tables.splits.links import answer_codes, codes_of
from experiments.tables.splits.lookups import lookup_accuracy
from stats.variables import Ordered

_BINS = 10
_MOST_UNEVEN = 1.5


def _values(cells: pd.Series) -> Codes:
    """A column of many numbers, such as a length, counts by its deciles."""
    numbers = pd.to_numeric(cells, errors="coerce")
    if np.isfinite(numbers).all() and numbers.nunique() > 2 * _BINS:
        return codes_of(pd.qcut(numbers, _BINS, labels=False, duplicates="drop"))
    return codes_of(cells)


def _stretches(cells: pd.Series) -> Codes | None:
    """By the first number in each cell, if all have one. Beside an ordered label, numbers keep an
    order of their own, even if each goes with one value."""
    numbers = pd.to_numeric(cells.str.extract(r"(-?[0-9]+\.?[0-9]*)")[0])
    if numbers.isna().any():
        return None
    places = numbers.rank(method="dense").astype(int) - 1
    return codes_of(places * min(_BINS, max(2, places.nunique() // 3)) // places.nunique())


def _only_counts(variable: Ordered) -> bool:
    """Whether the values say no more than the order of the words does, as 1 to 12 do of months."""
    steps = np.diff(variable.values)
    return bool(steps.mean() <= _MOST_UNEVEN * steps.min())


def fixes(keys: Sequence[Codes], values: Codes) -> bool:
    """Whether rows that agree in the keys agree in the values."""
    return bool(pd.Series(values).groupby(list(keys)).nunique().max() == 1)


def are_one(first: Codes, second: Codes) -> bool:
    """Whether they split the rows alike."""
    return fixes([first], second) and fixes([second], first)


def _with_sources(design: PairedExamples) -> Rows:
    return design.all_rows[design.sources[design.all_rows] != NO_SOURCE]


def _answer(table: pd.DataFrame, design: PairedExamples, answers: Codes, foils: Codes) -> Rival:
    """The label may be the answer under another name. But not if it lumps answers together, so
    that the source's label leaves open which is the foil. Nor if one label holds both ways of a
    choice, since something else then makes that choice."""
    labels, rows = codes_of(table["label"]), _with_sources(design)
    # A foil that the table states may depend on the row's own answer too, as was does on were.
    own = [answers[rows]] if "foil" in table or "pair" in table else []
    leaves_open = not fixes([*own, labels[design.sources[rows]]], foils[rows])
    lumps = leaves_open and not fixes([labels[rows]], answers[rows])
    choices = pd.MultiIndex.from_arrays([labels[rows], answers[rows], foils[rows]])
    both_ways = choices.isin(choices.swaplevel(1, 2)).mean() > 0.25
    # With many values, hardly two rows would share both their answer and their foil.
    by_both = "foil" in table and not design.ordered
    strata = codes_of(pd.Series(answers * (foils.max() + 1) + foils if by_both else answers))
    return Rival(ANSWER, strata, lookup_accuracy(answers, design), not (lumps or both_ways))


def _of_own_answers(table: pd.DataFrame, design: PairedExamples, answer: Rival) -> Rival:
    """Where each answer has a value to itself, a month's warmth would pass as its place in the year
    does. Only numbers among the answers can tell such labels apart."""
    assert design.ordered
    if (stretches := _stretches(table["answer"])) is not None:
        return answer._replace(values=stretches)
    if _only_counts(design.ordered):
        return answer
    return answer._replace(name=WORDS, accuracy=None, may_be_label=False)


def _of_answers(
    table: pd.DataFrame, design: PairedExamples, foil_texts: Sequence[str]
) -> Iterator[Rival]:
    answers, foils = answer_codes(table["answer"], pd.Series(foil_texts))
    answer = _answer(table, design, answers, foils)
    if design.ordered and fixes([answers], design.labels):
        answer = _of_own_answers(table, design, answer)
    yield answer
    # A correlate shows in the answers that it changes. If none changes, only pairs rule one out.
    shared = (answers == answers[design.sources]) & (foils == foils[design.sources])
    if "pair" not in table and shared[_with_sources(design)].mean() > 0.5:
        yield Rival(UNNAMED, design.labels, None, may_be_label=False)


def find_rivals(
    texts: LabelledTexts,
    design: PairedExamples,
    foils: Sequence[str] | None,
    positions: Sequence[str],
) -> list[Rival]:
    """The answer, and each other column that predicts the label in groups that it has not seen."""
    table = texts.table
    rivals = list(_of_answers(table, design, foils)) if foils and design.can_swap else []
    for column in texts.other_columns:
        name, values = column.removeprefix(USER_COLUMN), _values(table[column])
        if (accuracy := lookup_accuracy(values, design)) is not None:
            # A quote may be the very words that state the label, as those in which a pair differs.
            is_meant = "pair" in table or name in positions or table[column].equals(table["label"])
            is_wording = is_meant and column in texts.quoting_columns
            # A cell such as 1732 spells out the label 32.
            if design.ordered and is_wording and all(map(contains, table[column], table["label"])):
                values = codes_of(table[column])
            rivals.append(Rival(name, values, accuracy, may_be_label=is_wording))
    return rivals
