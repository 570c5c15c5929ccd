"""Which text lends its activation to which, and what the model should then write."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.method.examples import FIT, NO_SPLIT, TEST, VALIDATION, Codes, Examples, Rows
from stats.inputs import Inputs

NO_SOURCE = -1
OTHERS = "all the others"  # in a transfer, the fit on every value but the tested one


@dataclass(frozen=True)
class PairedExamples(Examples):
    """Their sources are among themselves, as those of a table are."""

    sources: Codes
    """A row of another label in the same split, or NO_SOURCE."""
    same_label_sources: Codes

    def swappable(self, split: int) -> Rows:
        return np.flatnonzero((self.splits == split) & (self.sources != NO_SOURCE))

    def within(self, kept: Bool[np.ndarray, " row"]) -> "PairedExamples":
        """The other rows keep their numbers, but lie in no split and are no row's source."""
        sources = np.where(kept[self.sources], self.sources, NO_SOURCE)
        return replace(self, splits=np.where(kept, self.splits, NO_SPLIT), sources=sources)

    def without_swapping(self, rows: Rows) -> "PairedExamples":
        sources = self.sources.copy()
        sources[rows] = NO_SOURCE
        return replace(self, sources=sources)

    @property
    def can_swap(self) -> bool:
        return all(len(self.swappable(split)) for split in (FIT, VALIDATION, TEST))


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """Of pairs that a program draws. An *outcome* is one thing that the model should write on a
    base, given a source. It may take several tokens."""

    changed: Bool[np.ndarray, " outcome"]
    """Those that the swap should change."""
    kept: Bool[np.ndarray, " outcome"]
    """Those that it should leave as they were. An outcome that is neither is not scored."""
    units: Int[np.ndarray, " outcome"]

    @property
    def weights(self) -> Float[np.ndarray, " outcome"]:
        """Those that should change and those that should not weigh the same in all, so that a
        search gains nothing by breaking the model."""
        changed, kept = (marked / max(marked.sum(), 1) for marked in (self.changed, self.kept))
        return changed + kept


@dataclass(frozen=True, kw_only=True)
class Counterfactuals(Outcomes):
    """With their own texts."""

    base: Inputs
    """Its marks are swapped, and its answers are the counterfactual ones."""
    source: Inputs
    """It has a mark for each of the base's."""
    wrong_source: Inputs
    """So has this. Swapping from it shows what damage alone scores."""
    outcomes: Int[np.ndarray, " answer"]


PairSets = Mapping[str, Counterfactuals]
"""One variable's pairs for `fit`, `validation` and `test`. It may also have `longer` ones, and
`single` ones that are swapped at one position."""
