"""The map: how far each kind of edit moves the answer, at each site of one part and position."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import Values, effect_columns
from experiments.ask.method.learned import LearnedSubspaces, overreaching, search_rows
from experiments.ask.method.shape.dose_curve import dose_table
from experiments.ask.method.shape.ranks import ranks_table
from experiments.ask.method.shifts import Drops, Key, Shifts
from experiments.ask.method.site_checks import site_columns
from experiments.ask.method.targets import Candidate, Place
from experiments.ask.method.use import tests_of_use
from experiments.method.examples import TEST, VALIDATION, Rows
from experiments.method.findings import Findings
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site, change_of
from stats.subspace import Basis

MEASURES = ("whole", "subspace", "shift", "learned", "erased", "random", "same_label")
EXACT_HEADS = 12
_GROUPS_TO_ESTIMATE = 8  # fewer validation groups would give a map of noise
_CONFIRMED = 2  # of the sites where a learned subspace seems to overreach


def _estimate_whole(
    place: Place, choices: Choices, sites: Sequence[Site], examples: PairedExamples, split: int
) -> Drops:
    """Each site's drop to first order, from one backward pass."""
    rows = examples.swappable(split)
    gradients, x = choices.gradients(place.model, rows, sites), place.x
    sources = examples.sources[rows]
    return {("whole", at): (gradients[at] * (x[at][rows] - x[at][sources])).sum(1) for at in sites}


def _strongest_heads(place: Place, heads: Sequence[Site], examples: PairedExamples) -> list[Site]:
    """Each label counts by itself, since their drops may have opposite signs."""
    labels = examples.labels[examples.swappable(VALIDATION)]
    estimates = _estimate_whole(place, place.choices, heads, examples, VALIDATION)

    def strength(head: Site) -> float:
        return pd.Series(estimates["whole", head]).groupby(labels).sum().abs().sum()

    strongest = sorted(heads, key=strength)[-EXACT_HEADS:]
    return [head for head in heads if head in strongest]


def gradient_rows(examples: PairedExamples) -> Rows:
    """Those that subspaces are learned from, and then those that effects are estimated on."""
    return np.r_[search_rows(examples), examples.swappable(VALIDATION)]


def effect_rows(
    drops: Drops, clean: Values, examples: PairedExamples, *, estimated: bool, split: int = TEST
) -> list[dict]:
    rows = []
    for (measure, site), found in drops.items():
        values = effect_columns(found, clean, examples, split)
        details = {"logits": found.mean(), "estimated": estimated}
        rows.append(site_columns(site) | {"measure": measure} | values | details)
    return rows


class Map:
    """`gradients` are those of the `gradient_rows`. Without them, no subspace is learned and
    nothing is estimated."""

    def __init__(self, shifts: Shifts, gradients: BySite | None) -> None:
        self._shifts, self._examples = shifts, shifts.examples
        self._gradients: BySite = {}
        self._learned: dict[Site, Basis] = {}
        if gradients:
            own = {site: gradients[site] for site in shifts.sites}
            self._gradients = shifts.choices.signed(own, gradient_rows(self._examples))
            self._learned = self._learn()
        measures = [name for name in MEASURES if self._learned or name != "learned"]
        self.keys = [(measure, site) for site in shifts.sites for measure in measures]

    def _learn(self) -> dict[Site, Basis]:
        shifts, place, count = self._shifts, self._shifts.place, len(search_rows(self._examples))
        rank = max(1, *(len(subspace.basis) for subspace in shifts.subspaces.values()))
        x = {site: place.x[site] for site in shifts.sites}
        gradients = {site: found[:count] for site, found in self._gradients.items()}
        search = LearnedSubspaces(place.model, shifts.choices, x, gradients, self._examples, rank)
        return search.learn(refine=place.is_exhaustive)

    def edit(self, measure: str, site: Site, rows: Rows) -> Edit:
        if measure != "learned":
            return self._shifts.edit(measure, site, rows)
        sources = self._shifts.place.x[site][self._examples.sources[rows]]
        return Edit.swap(site, sources, self._learned[site])

    def exact(self, keys: Sequence[Key]) -> list[dict]:
        """On the test rows."""
        if not keys:
            return []
        shifts, rows = self._shifts, self._examples.swappable(TEST)
        edits = {key: self.edit(*key, rows) for key in keys}
        clean, drops = shifts.choices.drops(shifts.place.model, rows, edits)
        return effect_rows(drops, clean, self._examples, estimated=False)

    def _estimate(self, measure: str, site: Site) -> Values:
        """The shift has been run on the validation rows. An edit's part along it gets that share of
        its drop, and only the rest is left to the gradient."""
        rows = self._examples.swappable(VALIDATION)
        x, gradients = self._shifts.place.x[site][rows], self._gradients[site][-len(rows) :]
        shift, change = (change_of(self.edit(name, site, rows), x) for name in ("shift", measure))
        share = (change * shift).sum(axis=1) / (shift**2).sum(axis=1).clip(1e-30)
        rise = (gradients * (change - share[:, None] * shift)).sum(axis=1)
        return share * self._shifts.drops["shift", site] - rise

    def estimated(self) -> list[dict]:
        drops = {key: self._estimate(*key) for key in self.keys}
        clean = self._shifts.clean
        return effect_rows(drops, clean, self._examples, estimated=True, split=VALIDATION)

    def screened(self, tested: Sequence[Candidate]) -> list[dict]:
        """Estimates, but for what the verdict and its note rest on."""
        found = []
        for candidate in tested:
            (clean, drops), site = candidate.measured, candidate.targets[0].site
            of_map = {(name, site): drops[name] for name in MEASURES if name in drops}
            found += effect_rows(of_map, clean, self._examples, estimated=False)
        estimates, wanted = self.estimated(), []
        if self._examples.ordered:  # the ranks are drawn beside it
            wanted = [("whole", site) for site in self._shifts.sites]
        layers = overreaching(pd.DataFrame(estimates).assign(position=""))["layer"][:_CONFIRMED]
        suspects = [site for site in self._shifts.sites if site.layer in set(layers)]
        wanted += product(("learned", "whole"), suspects)
        every = [*estimates, *found, *self.exact(wanted)]
        return list({(row["layer"], row["measure"]): row for row in every}.values())


def shifts_at(place: Place, sites: Sequence[Site], examples: PairedExamples) -> Shifts:
    """Heads are many, so gradients rank them, and only the strongest are measured exactly."""
    if sites[0].part == "head" and len(sites) > EXACT_HEADS:
        sites = _strongest_heads(place, sites, examples)
    return Shifts(place, sites, examples)


def swap_sites(
    shifts: Shifts, sites: Sequence[Site], gradients: BySite | None, *, may_estimate: bool
) -> Findings:
    """The tables `sites` and `site_checks`, from the `shifts_at` these sites."""
    place, examples, are_heads = shifts.place, shifts.examples, sites[0].part == "head"
    tested, checks = zip(*tests_of_use(shifts), strict=True)
    effects, groups = Map(shifts, gradients), set(examples.groups[examples.swappable(VALIDATION)])
    if not may_estimate or are_heads or len(groups) < _GROUPS_TO_ESTIMATE or not gradients:
        rows = effects.exact(effects.keys)
    else:
        rows = effects.screened(tested)
    if others := [site for site in sites if site not in shifts.sites]:
        estimates = _estimate_whole(place, shifts.choices, others, examples, TEST)
        rows += effect_rows(estimates, tested[0].measured[0], examples, estimated=True)
    tables = {"sites": pd.DataFrame(rows), "site_checks": pd.concat(checks, ignore_index=True)}
    if examples.ordered:
        tables |= {"ranks": ranks_table(shifts), "dose_curve": dose_table(shifts)}
    return Findings(tables)
