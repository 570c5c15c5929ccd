"""The label's edits at one site and position, or at several together.

A *shift* adds the mean of the source's label less that of the text's own. Unlike the source's own
coordinates, which carry much else when the rank is high, it holds nothing but the label.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from experiments.ask.method.choices import Choices, EditAt, Tokens
from experiments.ask.method.effects import Values, effect_of, random_change
from experiments.ask.method.site_checks import site_checks
from experiments.method.checks import Check, Evidence
from experiments.method.controls import fitted_to_noise
from experiments.method.correlates import Rival
from experiments.method.examples import FIT, TEST, Rows
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.intervene import Key
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from experiments.method.together import carried_up
from stats.checks import Matrix
from stats.edits import CLEAN, Edit, Intervention, Site, change_of, edits_of
from stats.subspace import Basis

CONTROLS = {"random": "a random change", "same_label": "a source of the same label"}
DRAWS = 19  # of each kind of random subspace beside a supplied one


class Supplied(NamedTuple):
    """Someone else's subspace at a site, which takes the place of the label's own."""

    basis: Basis
    controls: Callable[[], Sequence[Basis]]
    """Random subspaces of its rank. If the labels chose it, they chose those too."""
    frozen: LabelSubspace | None = None
    """With the means of the table that it was fitted on, if those are kept."""
    features: Sequence[int] = ()
    """Those of an autoencoder that span it."""

    def subspace(self, x: Matrix, examples: PairedExamples) -> LabelSubspace:
        return self.frozen or fit_subspace(x, examples).confined_to(self.basis)

    def of_noise(self, x: Matrix, examples: PairedExamples) -> list[Basis]:
        """Subspaces of its rank that are fitted to random labels."""
        return fitted_to_noise(x[examples.rows(FIT)], len(self.basis), DRAWS, examples.seed)


@dataclass(frozen=True, eq=False)
class Place:
    """One position of the texts, in a model that can be edited there."""

    model: Model
    choices: Choices
    x: BySite
    """Of the sites that are studied, and of those that `origin_sites` adds."""
    rivals_in: Callable[[PairedExamples], Sequence[Rival]]
    foils_are_stated: bool = True
    """Otherwise each is the answer of an unrelated text, and so no better than another answer."""
    is_pooled: bool = False
    """Whether the position is all of a text's tokens, so that `x` has their mean."""
    is_exhaustive: bool = False
    """Whether to run also those edits that can change no verdict."""
    supplied: Mapping[Site, Supplied] = field(default_factory=dict)

    def subspace(self, site: Site, examples: PairedExamples) -> LabelSubspace:
        """The one that is tested."""
        fit = self.supplied[site].subspace if site in self.supplied else fit_subspace
        return fit(self.x[site], examples)

    @property
    def last_block(self) -> int:
        return self.model.depth - 1

    @property
    def tokens(self) -> Tokens:
        assert self.choices.positions is not None
        return self.choices.positions

    def here_only(self, edit: Edit) -> EditAt:
        return EditAt(edit.site, edit.read, edit.write, edit.toward, edit.shift, tokens=self.tokens)


@dataclass(frozen=True)
class Target:
    """A site at a place, and the label's means there."""

    place: Place
    site: Site
    subspace: LabelSubspace
    is_joint: bool = False
    """Whether others are edited with it. The stream carries a shift upward, so adding one in each
    layer would pile them up. A joint shift sets the subspace to its clean value plus the shift."""

    @property
    def x(self) -> Matrix:
        return self.place.x[self.site]

    def fitted_by(self, fit: Callable[[Matrix], LabelSubspace]) -> "Target":
        """Other means, which stay within a supplied subspace."""
        subspace = fit(self.x)
        if supplied := self.place.supplied.get(self.site):
            subspace = subspace.confined_to(supplied.basis)
        return replace(self, subspace=subspace)

    def _shift(self, shifts: Matrix, rows: Rows) -> Edit:
        if self.is_joint:
            return Edit.swap(self.site, self.x[rows] + shifts, self.subspace.basis)
        return Edit.steer(self.site, shifts)

    def _swap(self, rows: Rows, sources: Rows, *, whole: bool = False) -> Edit:
        swap = Edit.swap(self.site, self.x[sources], None if whole else self.subspace.basis)
        if self.place.is_pooled and not self.is_joint:  # every token moves as their mean should
            return Edit.steer(self.site, change_of(swap, self.x[rows]))
        return swap

    def edit(
        self, measure: str, examples: PairedExamples, rows: Rows, sources: Rows | None = None
    ) -> Edit:
        """`sources` has one for each of the rows, in place of the examples' own."""
        site, subspace = self.site, self.subspace
        sources = examples.sources[rows] if sources is None else sources
        match measure:
            case "whole":
                return self._swap(rows, sources, whole=True)
            case "subspace":
                return self._swap(rows, sources)
            case "same_label":
                return self._swap(rows, examples.same_label_sources[rows])
            case "erased":
                return Edit.erase(site, subspace.eraser)
        shifts = subspace.shifts(examples, rows, sources)
        if measure == "random":
            return random_change(site, shifts, self.x.shape[1], rows, examples)
        return self._shift({"shift": shifts, "opposite": -shifts}[measure], rows)


@dataclass(frozen=True)
class Candidate:
    """One target or several, which were chosen without the test rows."""

    targets: Sequence[Target]
    examples: PairedExamples
    """They have the test rows."""
    choices: Choices
    """With the tokens of all the targets, and the signs that the validation rows gave."""
    controls_elsewhere: Callable[[], Mapping[str, Edit]] = dict
    """Finds each control's own best site, and gives its edit there."""

    @property
    def place(self) -> Place:
        return self.targets[0].place

    @property
    def is_joint(self) -> bool:
        return self.targets[0].is_joint

    @cached_property
    def rows(self) -> Rows:
        return self.examples.swappable(TEST)

    @cached_property
    def _widened(self) -> list[Target]:
        if self.targets[0].site.part != "block":  # only the stream carries anything upward
            return list(self.targets)
        by_place: dict[Place, list[Target]] = {}
        for target in self.targets:
            by_place.setdefault(target.place, []).append(target)
        return [
            replace(target, subspace=target.subspace._replace(basis=basis))
            for rising in by_place.values()
            for target, basis in zip(
                rising, carried_up([at.subspace.basis for at in rising]), strict=True
            )
        ]

    def edit(
        self, measure: str, rows: Rows | None = None, sources: Rows | None = None
    ) -> Intervention:
        rows = self.rows if rows is None else rows
        return tuple(
            target.place.here_only(target.edit(measure, self.examples, rows, sources))
            for target in self._widened
        )

    def fitted_by(self, fit: Callable[[Matrix], LabelSubspace]) -> "Candidate":
        return replace(self, targets=[target.fitted_by(fit) for target in self.targets])

    def within(self, subspaces: Sequence[LabelSubspace]) -> "Candidate":
        """With another subspace for each target."""
        pairs = zip(self.targets, subspaces, strict=True)
        return replace(self, targets=[replace(target, subspace=other) for target, other in pairs])

    def baseline(self, intervention: Intervention, rows: Rows) -> Intervention:
        """What an intervention is measured from. To set all tokens to one value also evens them
        out, whatever the value. So that is measured from setting them to their own mean."""
        if not (self.is_joint and self.place.is_pooled):
            return CLEAN
        setting = [edit for edit in edits_of(intervention) if edit.toward is not None]
        return tuple(replace(edit, toward=self.place.x[edit.site][rows]) for edit in setting)

    def drops(
        self, edits: Mapping[Key, Intervention], rows: Rows | None = None
    ) -> tuple[Values, dict[Key, Values]]:
        rows = self.rows if rows is None else rows
        conditions = {(key, "edited"): each for key, each in edits.items()}
        for key, each in edits.items():
            if baseline := self.baseline(each, rows):
                conditions[key, "baseline"] = baseline
        clean, found = self.choices.drops(self.place.model, rows, conditions)
        return clean, {key: found[key, "edited"] - found.get((key, "baseline"), 0) for key in edits}

    def effects(self, edits: Mapping[str, Intervention]) -> Evidence:
        clean, drops = self.drops(edits)
        return {name: effect_of(found, clean, self.examples) for name, found in drops.items()}

    @cached_property
    def measured(self) -> tuple[Values, dict[str, Values]]:
        """The `drops` of the shift and of its controls."""
        measures = ["shift", "opposite", "whole", *CONTROLS] + ["subspace"] * self.is_joint
        return self.drops({measure: self.edit(measure) for measure in measures})

    @cached_property
    def evidence(self) -> Evidence:
        clean, drops = self.measured
        return {name: effect_of(found, clean, self.examples) for name, found in drops.items()}

    def checks(self, role: str, checks: Sequence[Check], evidence: Evidence) -> pd.DataFrame:
        return site_checks(role, checks, evidence, self.targets[0].site, self.examples)
