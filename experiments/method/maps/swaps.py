"""Does the answer move when the label's subspace is swapped or erased at each site?

An *effect* is the drop in the margin over twice the clean margin, so 1 is a full reversal.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from experiments.method.checks import Check, Measure, by_unit
from experiments.method.findings import Findings
from experiments.method.maps.choices import Choices
from experiments.method.maps.design import TEST, VALIDATION, BySite, Design, Rows, site_columns
from experiments.method.maps.learned import LearnedSubspaces
from experiments.method.maps.subspaces import fit_subspace
from experiments.method.maps.verdicts import site_checks
from experiments.method.model import Differentiable
from stats.edits import Edit, Site
from stats.subspace import Basis

MEASURES = ("whole", "subspace", "learned", "erased", "random", "same_label")
EXACT_HEADS = 12

_CONTROLS = {"random": "a random change", "same_label": "a source of the same label"}

Values = Float[np.ndarray, " chosen"]
Wanted = Sequence[tuple[str, Site]]


class _Drops(NamedTuple):
    clean: Values
    drops: dict[tuple[str, Site], Values]
    """By measure and site."""


def random_change(
    site: Site, swapped: Float[np.ndarray, "chosen k"], width: int, rows: Rows, design: Design
) -> Edit:
    """As long as each row of `swapped`. Each row gets another direction, so that no one lucky draw
    decides the control."""
    rng = np.random.default_rng([design.seed, site.layer, site.head or 0, rows[0]])
    noise, sizes = rng.normal(size=(len(rows), width)), np.linalg.norm(swapped, axis=1)[:, None]
    return Edit.steer(site, noise * sizes / np.linalg.norm(noise, axis=1, keepdims=True))


class _Swaps:
    """The sites of one part, at one position."""

    def __init__(self, model: Differentiable, choices: Choices, x: BySite, design: Design) -> None:
        self._model, self._choices, self._x, self._design = model, choices, x, design
        self._subspaces = {site: fit_subspace(values, design) for site, values in x.items()}
        self.learned: dict[Site, Basis] = {}

    def _edit(self, measure: str, site: Site, rows: Rows) -> Edit:
        x, subspace, design = self._x[site], self._subspaces[site], self._design
        source = x[design.sources[rows]]
        match measure:
            case "whole":
                return Edit.swap(site, source)
            case "subspace":
                return Edit.swap(site, source, subspace.basis)
            case "learned":
                return Edit.swap(site, source, self.learned[site])
            case "erased":
                return Edit.swap(site, subspace.means.mean(axis=0), subspace.basis)
            case "same_label":
                return Edit.swap(site, x[design.same_label_sources[rows]], subspace.basis)
        return random_change(site, (source - x[rows]) @ subspace.basis.T, x.shape[1], rows, design)

    def measure(self, split: int, wanted: Wanted) -> _Drops:
        rows = self._design.swappable(split)
        edits = [self._edit(measure, site, rows) for measure, site in wanted]
        clean, drops = self._choices.drops(self._model, rows, edits)
        return _Drops(clean, dict(zip(wanted, drops, strict=True)))

    def estimate_whole(self, split: int) -> dict[Site, Values]:
        """Each site's drop to first order, from one backward pass."""
        rows = self._design.swappable(split)
        sources = self._design.sources[rows]
        gradients = self._choices.gradients(self._model, rows, list(self._x))
        return {
            site: -(gradients[site] * (x[sources] - x[rows])).sum(axis=1)
            for site, x in self._x.items()
        }

    def learn(self, sites: Sequence[Site], gradients: BySite, *, refine: bool) -> None:
        rank = max(1, *(len(self._subspaces[site].basis) for site in sites))
        x = {site: self._x[site] for site in sites}
        search = LearnedSubspaces(self._model, self._choices, x, gradients, self._design, rank)
        self.learned = search.learn(refine=refine)


def effect_of(drops: Values, clean: Values, design: Design) -> Measure:
    """A ratio of means, as values by group that have its mean and, to first order, its spread."""
    scale = 2 * clean.mean()
    effect = drops.mean() / scale
    values = effect + (drops - effect * 2 * clean) / scale
    return Measure(by_unit(values, design.groups[design.swappable(TEST)]).values, null=0.0)


def effect_columns(drops: Values, clean: Values, design: Design) -> dict[str, float]:
    interval = design.interval(effect_of(drops, clean, design))
    return {"value": interval.estimate, "low": interval.low, "high": interval.high}


def _rows(found: _Drops, design: Design, *, estimated: bool) -> list[dict[str, object]]:
    rows = []
    for (measure, site), drops in found.drops.items():
        values = effect_columns(drops, found.clean, design)
        details = {"logits": drops.mean(), "estimated": estimated}
        rows.append(site_columns(site) | {"measure": measure} | values | details)
    return rows


def _use_checks(found: _Drops, chosen: Mapping[str, Site], design: Design) -> pd.DataFrame:
    """Each control must be beaten both at the subspace's site and at its own best one."""

    def effect(measure: str, site: Site) -> Measure:
        return effect_of(found.drops[measure, site], found.clean, design)

    site = chosen["subspace"]
    evidence = {"subspace": effect("subspace", site), "whole": effect("whole", site)}
    checks = [Check("moves the answer", "subspace"), Check("the whole vector moves it", "whole")]
    for control, words in _CONTROLS.items():
        evidence[control] = effect(control, site)
        evidence[f"best_{control}"] = effect(control, chosen[control])
        checks.append(Check(f"beats {words}", "subspace", control))
        checks.append(Check(f"beats {words} at its best site", "subspace", f"best_{control}"))
    return site_checks(checks, evidence, site, design)


def swap_sites(
    model: Differentiable,
    choices: Choices,
    x: BySite,
    gradients: BySite,
    design: Design,
    *,
    refine: bool,
) -> Findings:
    """The tables `sites` and `site_checks`, for the sites of one part at one position.
    `gradients` are those of the `search_rows` there.

    Heads are many, so gradients rank them, and only the strongest are measured exactly.
    """
    swaps, sites = _Swaps(model, choices, x, design), list(x)
    if sites[0].part == "head" and len(sites) > EXACT_HEADS:
        estimates = swaps.estimate_whole(VALIDATION)
        strongest = sorted(sites, key=lambda site: -abs(estimates[site].mean()))[:EXACT_HEADS]
        sites = [site for site in sites if site in strongest]
    choosing = ("subspace", *_CONTROLS)
    _, validation = swaps.measure(VALIDATION, [(name, site) for site in sites for name in choosing])
    chosen = {
        name: sites[int(np.argmax([validation[name, site].mean() for site in sites]))]
        for name in choosing
    }
    swaps.learn(sites, gradients, refine=refine)
    found = swaps.measure(TEST, [(name, site) for site in sites for name in MEASURES])
    rows = _rows(found, design, estimated=False)
    if len(sites) < len(x):
        estimates = swaps.estimate_whole(TEST)
        others = {("whole", site): estimates[site] for site in x if site not in sites}
        rows += _rows(_Drops(found.clean, others), design, estimated=True)
    checks = _use_checks(found, chosen, design)
    return Findings({"sites": pd.DataFrame(rows), "site_checks": checks})
