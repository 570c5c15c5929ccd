"""The edits of the label at each site, and the validation groups' choice among the sites.

A *shift* adds the mean of the source's label less that of the text's own. Unlike the source's own
coordinates, which carry much else when the rank is high, it holds nothing but the label.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import LEAST_EFFECT, Values, random_change
from experiments.method.correlates import Rival
from experiments.method.examples import VALIDATION, Codes, Rows
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site
from stats.erasure import Eraser

CONTROLS = {"random": "a random change", "same_label": "a source of the same label"}


@dataclass(frozen=True)
class Place:
    """One position of the texts, in a model that can be edited there."""

    model: Model
    choices: Choices
    x: BySite
    """Of the sites that are studied, and of those that `origin_sites` adds."""
    rivals_in: Callable[[PairedExamples], Sequence[Rival]]
    foils_are_stated: bool = True
    """Otherwise each is the answer of an unrelated text, and so no better than another answer."""

    @property
    def last_block(self) -> int:
        return self.model.depth - 1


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
    everyone = np.arange(len(examples.labels))
    should_rise = margins[examples.labels[examples.sources]] > margins[examples.labels]
    return np.where(shares_answer(choices, examples, everyone) & should_rise, -1, 1)


class Shifts:
    """Of some sites at one place. Making it runs the validation rows."""

    def __init__(self, place: Place, sites: Sequence[Site], examples: PairedExamples) -> None:
        self.place, self.sites, self.examples = place, sites, examples
        self.subspaces = {site: fit_subspace(place.x[site], examples) for site in sites}
        rows = examples.swappable(VALIDATION)
        wanted = product(("shift", *CONTROLS), sites)
        edits = {(measure, site): self.edit(measure, site, rows) for measure, site in wanted}
        clean, by_edit = place.choices.drops(place.model, rows, edits)
        drops = np.stack(list(by_edit.values()))
        # Where a pair shares its answer, a swap may lower both margins, as when it points the model
        # to the wrong one of two names. Or it may exchange them, and so cancel out in the mean.
        signs = signs_by_label(place.choices, examples, rows, clean)
        plain, signed = drops.mean(axis=1), (drops * signs[rows]).mean(axis=1)
        least = LEAST_EFFECT * clean.mean()  # half the drop that would matter
        self.is_signed = bool(signed[: len(sites)].max() > max(least, plain[: len(sites)].max()))
        self.choices = replace(place.choices, signs=signs if self.is_signed else None)
        self._drops = dict(zip(edits, signed if self.is_signed else plain, strict=True))

    def edit(
        self, measure: str, site: Site, rows: Rows, subspace: LabelSubspace | None = None
    ) -> Edit:
        """`subspace` is one that was fitted on other rows, in place of these examples' own."""
        x, subspace, examples = self.place.x[site], subspace or self.subspaces[site], self.examples
        match measure:
            case "whole":
                return Edit.swap(site, x[examples.sources[rows]])
            case "subspace":
                return Edit.swap(site, x[examples.sources[rows]], subspace.basis)
            case "shift":
                return Edit.steer(site, subspace.shifts(examples, rows))
            case "opposite":
                return Edit.steer(site, -subspace.shifts(examples, rows))
            case "erased":
                return Edit.erase(site, Eraser.along(subspace.basis, subspace.means.mean(axis=0)))
            case "same_label":
                return Edit.swap(site, x[examples.same_label_sources[rows]], subspace.basis)
        return random_change(site, subspace.shifts(examples, rows), x.shape[1], rows, examples)

    def best(self, measure: str, *, read_out: bool = False) -> Site | None:
        """Of the sites before the last block, or else of those in it."""
        sites = [site for site in self.sites if (site.layer == self.place.last_block) == read_out]
        return max(sites, key=lambda site: self._drops[measure, site], default=None)
