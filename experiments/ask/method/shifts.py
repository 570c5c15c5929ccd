"""The validation groups' choice among the sites, and of the way that a shift should move a row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Float

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import LEAST_EFFECT, Values
from experiments.ask.method.targets import CONTROLS, Candidate, Place, Target
from experiments.method.examples import TEST, VALIDATION, Codes, Rows
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site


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
        wanted = product(("shift", *CONTROLS), sites)
        edits = {(measure, site): self.edit(measure, site, rows) for measure, site in wanted}
        for site in place.supplied:
            own = fit_subspace(place.x[site], examples)
            edits["own", site] = self.edit("shift", site, rows, own)
        clean, drops = place.choices.drops(place.model, rows, edits)
        shifted = np.stack([drops["shift", site] for site in sites])
        self.choices = oriented(place.choices, examples, clean, shifted)
        signs = self.choices.signs_of(rows)
        self._drops = {key: (signs * found).mean() for key, found in drops.items()}

    def edit(
        self, measure: str, site: Site, rows: Rows, subspace: LabelSubspace | None = None
    ) -> Edit:
        """`subspace` is one that was fitted on other rows, in place of these examples' own."""
        target = Target(self.place, site, subspace or self.subspaces[site])
        return target.edit(measure, self.examples, rows)

    def best(self, measure: str, *, read_out: bool = False) -> Site | None:
        """Of the sites before the last block, or else of those in it."""
        sites = [site for site in self.sites if (site.layer == self.place.last_block) == read_out]

        def drop(site: Site) -> float:
            """What a supplied subspace does beyond the label's own shift shows no use."""
            most = self._drops.get(("own", site), np.inf) if measure == "shift" else np.inf
            return min(self._drops[measure, site], most)

        return max(sites, key=drop, default=None)

    def worst(self, measure: str) -> Site:
        return min(self.sites, key=lambda site: self._drops[measure, site])

    def candidate(self, site: Site, subspace: LabelSubspace) -> Candidate:
        rows, read_out = self.examples.swappable(TEST), site.layer == self.place.last_block
        elsewhere = {
            name: self.edit(name, self.best(name, read_out=read_out) or site, rows)
            for name in CONTROLS
        }
        target = Target(self.place, site, subspace)
        return Candidate([target], self.examples, self.choices, elsewhere)
