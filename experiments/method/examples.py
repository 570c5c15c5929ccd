"""Labelled places in texts. They know nothing of where they came from, nor of any model."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from experiments.method.checks import Measure, by_unit
from stats.inference import Interval
from stats.order import folds_of
from stats.variables import CATEGORY, Ordered, Targets, Variable

FIT, VALIDATION, TEST, LONGER = range(4)
"""`LONGER` holds texts that are longer than any in the fit. They are scored apart."""
SPLIT_NAMES = ("fit", "validation", "test")
NO_SPLIT = -1

Codes = Int[np.ndarray, " row"]
Rows = Int[np.ndarray, " chosen"]


def linked(rows: Rows, others: Rows, count: int) -> Codes:
    links = coo_array((np.ones(len(rows)), (rows, others)), (count, count))
    return connected_components(links, directed=False)[1]


def joined(*groupings: Codes) -> Codes:
    """Rows that share a code in any of the groupings stay together."""
    count, firsts = len(groupings[0]), []
    for codes in groupings:
        _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    return linked(np.tile(np.arange(count), len(groupings)), np.concatenate(firsts), count)


@dataclass(frozen=True)
class Examples:
    """Subspaces are fitted on one split, sites are chosen on another, and a third tests them."""

    labels: Codes
    groups: Codes
    """The rows of a group lie in one split, and are resampled together."""
    splits: Codes
    _: KW_ONLY
    seed: int = 0
    variable: Variable = CATEGORY
    rounding: Float[np.ndarray, " row"] | float = 0
    """What each row's number has beyond its label's value, where many numbers share a label."""

    @property
    def ordered(self) -> Ordered | None:
        return self.variable if isinstance(self.variable, Ordered) else None

    @property
    def as_classes(self) -> Self:
        return replace(self, labels=self.variable.classes(self.labels), variable=CATEGORY)

    @property
    def numbers(self) -> Float[np.ndarray, " row"]:
        assert self.ordered
        return self.ordered.values[self.labels] + self.rounding

    @property
    def targets(self) -> Targets:
        """What a probe predicts."""
        return self.ordered.targets_of(self.numbers) if self.ordered else self.labels

    @property
    def folds(self) -> Codes:
        """Of each row's value. A probe is tested on the fold that it has not seen."""
        assert self.ordered
        return folds_of(len(self.ordered.values), self.seed)[self.labels]

    def rows(self, split: int) -> Rows:
        return np.flatnonzero(self.splits == split)

    @property
    def all_rows(self) -> Rows:
        return np.flatnonzero(self.splits != NO_SPLIT)

    @property
    def learning_rows(self) -> Rows:
        """All that a test may learn from."""
        return np.flatnonzero(np.isin(self.splits, (FIT, VALIDATION)))

    def mean_over(self, values: Float[np.ndarray, " chosen"], rows: Rows) -> Measure:
        """As a value for each group. Its null is zero."""
        return replace(by_unit(values, self.groups[rows]), null=0.0)

    def interval(self, measure: Measure) -> Interval:
        return measure.interval(self.seed)

    @property
    def chance(self) -> float:
        """The score on the test rows of a guess that knows nothing."""
        return 0.0 if self.ordered else 1 / len(np.unique(self.labels[self.rows(TEST)]))

    def above_chance(self, scores: Float[np.ndarray, " test_row"]) -> Measure:
        """The score less chance, by group. Every category weighs the same. `scores` may be the
        mean of several probes."""
        rows = self.rows(TEST)
        if self.ordered:
            return self.mean_over(scores, rows)
        weights = self.chance * len(rows) / np.bincount(self.labels[rows])[self.labels[rows]]
        return self.mean_over((scores - self.chance) * weights, rows)

    def accuracy_columns(self, above_chance: Measure) -> dict[str, float]:
        found = self.interval(above_chance)
        values = self.chance + np.array([found.estimate, found.low, found.high])
        values = values.clip(-np.inf if self.ordered else 0, 1)
        return dict(zip(("value", "low", "high"), values.tolist(), strict=True))
