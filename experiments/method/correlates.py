"""Tell a variable from what changes together with it, by the rows in which the two disagree."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.linalg import lstsq

from experiments.method.examples import Codes, Examples, Rows, linked
from experiments.method.fit import LabelSubspace, varying_axes
from experiments.method.pairs import PairedExamples
from stats.checks import Matrix, encode, one_hot
from stats.variables import Ordered

_LEAST_ROWS_A_VALUE = 10
_LEAST_ROOM = 0.02  # of an ordered label's variance
ANSWER = "answer"
UNNAMED = "all else in the text"
WORDS = "which word it is"


class Rival(NamedTuple):
    name: str
    values: Codes
    accuracy: float | None
    """With which it predicts the label, if that is above chance."""
    may_be_label: bool
    """Whether it counts as the label under another name, where the two never disagree."""

    def comparable(self, examples: PairedExamples, rows: Rows) -> Bool[np.ndarray, " chosen"]:
        """Whether the table sets a row's label and its source's side by side under one value of
        the rival, directly or by way of other labels."""
        known = examples.all_rows
        if examples.ordered:
            return np.full(len(rows), self._leaves_room(examples, examples.ordered))
        labels, values = examples.labels, examples.labels.max() + 1 + self.values
        family = linked(labels[known], values[known], values.max() + 1)[labels]
        return family[rows] == family[examples.sources[rows]]

    def _leaves_room(self, examples: Examples, variable: Ordered) -> bool:
        """Whether an ordered label varies under one value of the rival. A rival that may be the
        label can cut its range into stretches, as a threshold does, and that does not count."""
        rows = examples.all_rows
        labels, strata = examples.labels[rows], self.values[rows]
        targets = pd.DataFrame(replace(variable, rank=variable.RANKS[0]).encode(labels))

        def within(values: Codes) -> float:
            left = targets - targets.groupby(values).transform("mean")
            return (left**2).to_numpy().sum() / max(1, len(rows) - len(np.unique(values)))

        middles = pd.Series(labels).groupby(strata).transform("median")
        stretches = strata[np.lexsort([strata, middles])][labels.argsort().argsort()]
        room = within(strata) - (within(stretches) if self.may_be_label else 0)
        return room > _LEAST_ROOM * targets.var().sum()

    def adjusted(self, x: Matrix, examples: Examples) -> LabelSubspace:
        """Of each label's part in a regression of the activations on the label and the rival."""
        rows = examples.learning_rows
        by_label = examples.variable.encode(np.arange(examples.labels.max() + 1))
        features = pd.DataFrame(by_label[examples.labels[rows]])
        within = (features - features.groupby(self.values[rows]).transform("mean")).to_numpy()
        means = by_label @ np.linalg.lstsq(within, x[rows].astype(np.float64), rcond=1e-6)[0]
        return LabelSubspace(varying_axes(means), means, np.arange(len(means)))

    def disagreeing(self, examples: Examples) -> int:
        """How many of the regression's rows have another label than is usual for their value."""
        rows = examples.learning_rows
        counts = (
            pd.DataFrame({"value": self.values, "label": examples.labels}).iloc[rows].value_counts()
        )
        return len(rows) - int(counts.groupby("value").max().sum())


def decorrelated(
    x: Float[np.ndarray, "row ..."], examples: Examples, others: Iterable[Codes]
) -> Float[np.ndarray, "row ..."]:
    """Activations whose learning rows are as they would be if the `others` were independent of the
    labels.

    One regression on all of them tells their parts apart, by the rows in which they disagree. The
    others' part is then shuffled among the rows. Taking it out instead would hide its directions
    from an eraser, which would then be thrown off by them.
    """
    rows = examples.learning_rows
    codes = [encode(column[rows], len(rows)) for column in others]
    parts = [one_hot(each) for each in codes if 0 < each.max() < len(rows) / _LEAST_ROWS_A_VALUE]
    if not parts:
        return x
    theirs, flat = np.hstack(parts), x[rows].reshape(len(rows), -1).astype(np.float64)
    design = np.hstack([theirs, examples.variable.encode(examples.labels[rows])])
    weights = lstsq(design - design.mean(axis=0), flat - flat.mean(axis=0), cond=1e-6)[0]
    their_part = theirs @ weights[: theirs.shape[1]]
    moved = flat - their_part + np.random.default_rng(examples.seed).permutation(their_part)
    apart = x.copy()  # in the activations' own type, whose rounding an eraser knows to leave alone
    apart[rows] = moved.reshape(len(rows), *x.shape[1:])
    return apart
