"""Labelled places in texts. They know nothing of where they came from, nor of any model."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from jaxtyping import Float, Int

from experiments.method.checks import Measure, by_unit, unit_interval
from stats.inference import Interval
from stats.variables import CATEGORY, Variable

FIT, VALIDATION, TEST, LONGER = range(4)
"""`LONGER` holds texts that are longer than any in the fit. They are scored apart."""
SPLIT_NAMES = ("fit", "validation", "test")
NO_SPLIT = -1

Codes = Int[np.ndarray, " row"]
Rows = Int[np.ndarray, " chosen"]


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
        return Measure(by_unit(values, self.groups[rows]).values, null=0.0)

    def interval(self, measure: Measure) -> Interval:
        return unit_interval(measure.values, measure.sizes, seed=self.seed)

    @property
    def chance(self) -> float:
        """The balanced accuracy on the test rows of any guess that knows nothing."""
        return 1 / len(np.unique(self.labels[self.rows(TEST)]))

    def above_chance(self, correct: Float[np.ndarray, " test_row"]) -> Measure:
        """Balanced accuracy less chance, by group. Every label weighs the same, and `correct` may
        be a share of several probes."""
        rows = self.rows(TEST)
        weights = self.chance * len(rows) / np.bincount(self.labels[rows])[self.labels[rows]]
        return self.mean_over((correct - self.chance) * weights, rows)

    def accuracy_columns(self, above_chance: Measure) -> dict[str, float]:
        found = self.interval(above_chance)
        values = np.clip(self.chance + np.array([found.estimate, found.low, found.high]), 0, 1)
        return dict(zip(("value", "low", "high"), values.tolist(), strict=True))
