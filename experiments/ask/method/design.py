"""Labelled texts, how they are split, and which text lends its activation to which."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from experiments.method.checks import Measure, by_unit, unit_interval
from stats.edits import Site
from stats.inference import Interval

FIT, VALIDATION, TEST = range(3)
SPLIT_NAMES = ("fit", "validation", "test")
NO_SOURCE = NO_SPLIT = -1
RESAMPLES = 2000
OTHERS = "all the others"  # in a transfer, the fit on every value but the tested one

Codes = Int[np.ndarray, " row"]
Rows = Int[np.ndarray, " chosen"]
BySite = dict[Site, Float[np.ndarray, "row width"]]


@dataclass(frozen=True)
class Design:
    """Subspaces are fitted on one split, sites are chosen on another, and a third tests them."""

    labels: Codes
    groups: Codes
    """The rows of a group lie in one split, and are resampled together."""
    splits: Codes
    sources: Codes
    """A row of another label in the same split, or NO_SOURCE."""
    same_label_sources: Codes
    seed: int

    def rows(self, split: int) -> Rows:
        return np.flatnonzero(self.splits == split)

    def swappable(self, split: int) -> Rows:
        return np.flatnonzero((self.splits == split) & (self.sources != NO_SOURCE))

    def within(self, kept: Bool[np.ndarray, " row"]) -> "Design":
        """The other rows keep their numbers, but lie in no split and are no row's source."""
        sources = np.where(kept[self.sources], self.sources, NO_SOURCE)
        return replace(self, splits=np.where(kept, self.splits, NO_SPLIT), sources=sources)

    def label_shifts(
        self, means: Float[np.ndarray, "label width"], rows: Rows
    ) -> Float[np.ndarray, "chosen width"]:
        return means[self.labels[self.sources[rows]]] - means[self.labels[rows]]

    @property
    def all_rows(self) -> Rows:
        return np.flatnonzero(self.splits != NO_SPLIT)

    @property
    def learning_rows(self) -> Rows:
        """All that a test may learn from."""
        return np.flatnonzero(np.isin(self.splits, (FIT, VALIDATION)))

    @property
    def can_swap(self) -> bool:
        return all(len(self.swappable(split)) for split in (FIT, VALIDATION, TEST))

    def interval(self, measure: Measure) -> Interval:
        return unit_interval(measure.values, measure.sizes, resamples=RESAMPLES, seed=self.seed)

    @property
    def chance(self) -> float:
        """The balanced accuracy on the test rows of any guess that knows nothing."""
        return 1 / len(np.unique(self.labels[self.rows(TEST)]))

    def above_chance(self, correct: Shaped[np.ndarray, " test_row"]) -> Measure:
        """Balanced accuracy less chance, by group. Every label weighs the same, and `correct` may
        be a share of several probes."""
        rows = self.rows(TEST)
        weights = self.chance * len(rows) / np.bincount(self.labels[rows])[self.labels[rows]]
        return Measure(by_unit((correct - self.chance) * weights, self.groups[rows]).values, 0.0)

    def accuracy_columns(self, above_chance: Measure) -> dict[str, float]:
        found = self.interval(above_chance)
        values = np.clip(self.chance + np.array([found.estimate, found.low, found.high]), 0, 1)
        return dict(zip(("value", "low", "high"), values.tolist(), strict=True))


def site_columns(site: Site) -> dict[str, object]:
    return {"part": site.part, "layer": site.layer, "head": site.head}
