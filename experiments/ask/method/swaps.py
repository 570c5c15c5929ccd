"""The map: how far each kind of edit moves the answer, at each site of one part and position."""

from collections.abc import Mapping, Sequence

import pandas as pd

from experiments.ask.method.choices import Choices
from experiments.ask.method.design import TEST, VALIDATION, BySite, Design, Rows, site_columns
from experiments.ask.method.effects import Values, effect_columns
from experiments.ask.method.learned import LearnedSubspaces, search_rows
from experiments.ask.method.shifts import Place, Shifts
from experiments.ask.method.use import use_checks
from experiments.method.findings import Findings
from stats.edits import Edit, Site
from stats.subspace import Basis

MEASURES = ("whole", "subspace", "shift", "learned", "erased", "random", "same_label")
EXACT_HEADS = 12

Drops = Mapping[tuple[str, Site], Values]
"""By measure and site."""


def _estimate_whole(
    place: Place, choices: Choices, sites: Sequence[Site], design: Design, split: int
) -> Drops:
    """Each site's drop to first order, from one backward pass."""
    rows = design.swappable(split)
    gradients, x = choices.gradients(place.model, rows, sites), place.x
    return {
        ("whole", site): (gradients[site] * (x[site][rows] - x[site][design.sources[rows]])).sum(1)
        for site in sites
    }


def _strongest_heads(place: Place, heads: Sequence[Site], design: Design) -> list[Site]:
    """Each label counts by itself, since their drops may have opposite signs."""
    labels = design.labels[design.swappable(VALIDATION)]
    estimates = _estimate_whole(place, place.choices, heads, design, VALIDATION)

    def strength(head: Site) -> float:
        return pd.Series(estimates["whole", head]).groupby(labels).sum().abs().sum()

    strongest = sorted(heads, key=strength)[-EXACT_HEADS:]
    return [head for head in heads if head in strongest]


def _learn(shifts: Shifts, gradients: BySite, *, refine: bool) -> dict[Site, Basis]:
    place, choices, design = shifts.place, shifts.choices, shifts.design
    rank = max(1, *(len(subspace.basis) for subspace in shifts.subspaces.values()))
    x = {site: place.x[site] for site in shifts.sites}
    signed = choices.signed({site: gradients[site] for site in x}, search_rows(design))
    return LearnedSubspaces(place.model, choices, x, signed, design, rank).learn(refine=refine)


def map_edits(
    shifts: Shifts, learned: Mapping[Site, Basis], rows: Rows
) -> dict[tuple[str, Site], Edit]:
    def edit(measure: str, site: Site) -> Edit:
        if measure == "learned":
            return Edit.swap(site, shifts.place.x[site][shifts.design.sources[rows]], learned[site])
        return shifts.edit(measure, site, rows)

    return {(measure, site): edit(measure, site) for site in shifts.sites for measure in MEASURES}


def _rows(drops: Drops, clean: Values, design: Design, *, estimated: bool) -> list[dict]:
    rows = []
    for (measure, site), found in drops.items():
        values = effect_columns(found, clean, design)
        details = {"logits": found.mean(), "estimated": estimated}
        rows.append(site_columns(site) | {"measure": measure} | values | details)
    return rows


def swap_sites(
    place: Place, sites: Sequence[Site], gradients: BySite, design: Design, *, refine: bool
) -> Findings:
    """The tables `sites` and `site_checks`. `gradients` are those of the `search_rows`.

    Heads are many, so gradients rank them, and only the strongest are measured exactly.
    """
    are_many = sites[0].part == "head" and len(sites) > EXACT_HEADS
    shifts = Shifts(place, _strongest_heads(place, sites, design) if are_many else sites, design)
    tested = design.swappable(TEST)
    edits = map_edits(shifts, _learn(shifts, gradients, refine=refine), tested)
    clean, drops = shifts.choices.drops(place.model, tested, list(edits.values()))
    rows = _rows(dict(zip(edits, drops, strict=True)), clean, design, estimated=False)
    if others := [site for site in sites if site not in shifts.sites]:
        estimates = _estimate_whole(place, shifts.choices, others, design, TEST)
        rows += _rows(estimates, clean, design, estimated=True)
    return Findings({"sites": pd.DataFrame(rows), "site_checks": use_checks(shifts)})
