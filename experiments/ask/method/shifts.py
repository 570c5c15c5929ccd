"""The validation groups' choice among the sites, and of the way that a shift should move a row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from jaxtyping import Float, Int

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import LEAST_EFFECT, Values
from experiments.ask.method.targets import CONTROLS, Candidate, Place, Target
from experiments.method.examples import TEST, VALIDATION, Codes, Rows
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site

# If a control matched the shift by reversing some rows, the few would hold this many of those.
_REVERSALS_TO_SEE, _FEWEST_ROWS = 6, 8
_SHARE_TO_RIVAL = 0.25  # of the shift's drop, for the mean size of a control's

Key = tuple[str, Site]
"""A measure and its site."""
Drops = dict[Key, Values]


def shares_answer(choices: Choices, examples: PairedExamples, rows: Rows) -> np.ndarray:
    """Whether each row has the answer and the foil of its source."""
    answers, foils = choices.answers, choices.foils
    pairs = zip(rows, examples.sources[rows], strict=True)
    return np.array([(answers[a], foils[a]) == (answers[b], foils[b]) for a, b in pairs])


def signs_by_label(choices: Choices, examples: PairedExamples, rows: Rows, clean: Values) -> Codes:
    """−1 for a row that shares its answer with a source whose label has the higher margins, as
    they are in `rows`."""
    count = examples.labels.max() + 1
    sizes = np.bincount(examples.labels[rows], minlength=count)
    margins = np.bincount(examples.labels[rows], clean, count) / np.maximum(sizes, 1)
    if examples.ordered:  # most values have few rows or none
        features = examples.ordered.smooth_over(len(sizes.nonzero()[0])).encode(np.arange(count))
        margins = features @ np.linalg.lstsq(features[examples.labels[rows]], clean)[0]
    everyone = np.arange(len(examples.labels))
    should_rise = margins[examples.labels[examples.sources]] > margins[examples.labels]
    return np.where(shares_answer(choices, examples, everyone) & should_rise, -1, 1)


def oriented(
    choices: Choices,
    examples: PairedExamples,
    clean: Values,
    shifted: Float[np.ndarray, "candidate chosen"],
) -> Choices:
    """With signs, if the validation rows' drops under some shifts call for them.

    Where a pair shares its answer, a swap may lower both margins, as when it points the model to
    the wrong one of two names. Or it may exchange them, and so cancel out in the mean.
    """
    rows = examples.swappable(VALIDATION)
    signs = signs_by_label(choices, examples, rows, clean)
    plain, signed = shifted.mean(axis=1).max(), (shifted * signs[rows]).mean(axis=1).max()
    least = LEAST_EFFECT * clean.mean()  # half the drop that would matter
    return replace(choices, signs=signs if signed > max(least, plain) else None)


class Shifts:
    """Of some sites at one place, each by itself. Making it runs the validation rows."""

    def __init__(self, place: Place, sites: Sequence[Site], examples: PairedExamples) -> None:
        self.place, self.sites, self.examples = place, sites, examples
        self.subspaces = {site: place.subspace(site, examples) for site in sites}
        rows = examples.swappable(VALIDATION)
        edits = {("shift", site): self.edit("shift", site, rows) for site in sites}
        for site in place.supplied:
            own = fit_subspace(place.x[site], examples)
            edits["own", site] = self.edit("shift", site, rows, own)
        self.clean, drops = place.choices.drops(place.model, rows, edits)
        shifted = np.stack([drops["shift", site] for site in sites])
        self.choices = oriented(place.choices, examples, self.clean, shifted)
        self.drops = {key: self.choices.signs_of(rows) * found for key, found in drops.items()}
        """Of the validation rows, whose margins are `clean`."""

    def edit(
        self, measure: str, site: Site, rows: Rows, subspace: LabelSubspace | None = None
    ) -> Edit:
        """`subspace` is one that was fitted on other rows, in place of these examples' own."""
        target = Target(self.place, site, subspace or self.subspaces[site])
        return target.edit(measure, self.examples, rows)

    def _among(self, *, read_out: bool) -> list[Site]:
        """The sites before the last block, or else those in it."""
        return [site for site in self.sites if (site.layer == self.place.last_block) == read_out]

    def best(self, *, read_out: bool = False) -> Site | None:
        def drop(site: Site) -> float:
            """What a supplied subspace does beyond the label's own shift shows no use."""
            shift = self.drops["shift", site]
            return min(shift.mean(), self.drops.get(("own", site), shift).mean())

        return max(self._among(read_out=read_out), key=drop, default=None)

    def effect(self, site: Site) -> float:
        """Of its shift, on the validation rows."""
        return self.drops["shift", site].mean() / (2 * self.clean.mean())

    def worst(self) -> Site:
        return min(self.sites, key=lambda site: self.drops["shift", site].mean())

    def _control_drops(self, keys: Sequence[Key], some: Int[np.ndarray, " some"]) -> Drops:
        """Of some of the validation rows, each with the edit that it has among them all."""
        rows = self.examples.swappable(VALIDATION)
        edits = {key: self.edit(*key, rows).at_marks(some) for key in keys}
        return self.choices.drops(self.place.model, rows[some], edits)[1] if keys else {}

    def _controls_elsewhere(self, site: Site) -> dict[str, Edit]:
        """Most controls do next to nothing. So each first runs on a few rows, and on the others
        only where it may rival the shift at `site`. A gradient would miss damage."""
        sites = self._among(read_out=site.layer == self.place.last_block)
        shift, count = self.drops["shift", site].mean(), len(self.clean)
        reversed_rows = count * self.effect(site)
        if reversed_rows > _REVERSALS_TO_SEE and not self.place.is_exhaustive:
            count = max(_FEWEST_ROWS, math.ceil(count * _REVERSALS_TO_SEE / reversed_rows))
        order = np.random.default_rng(self.examples.seed).permutation(len(self.clean))
        few, others = np.sort(order[:count]), np.sort(order[count:])
        drops = self._control_drops(list(product(CONTROLS, sites)), few)
        rivals = [key for key in drops if np.abs(drops[key]).mean() >= _SHARE_TO_RIVAL * shift]
        for key, found in self._control_drops(rivals if len(others) else [], others).items():
            drops[key] = np.r_[drops[key], found]
        best = {name: max(sites, key=lambda at: drops[name, at].mean()) for name in CONTROLS}
        return {name: self.edit(name, best[name], self.examples.swappable(TEST)) for name in best}

    def candidate(self, site: Site, subspace: LabelSubspace) -> Candidate:
        elsewhere = partial(self._controls_elsewhere, site)
        return Candidate(
            [Target(self.place, site, subspace)], self.examples, self.choices, elsewhere
        )
