"""The map: how far each kind of edit moves the answer, at each site of one part and position."""

from collections.abc import Mapping, Sequence

import pandas as pd

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import Values, effect_columns
from experiments.ask.method.learned import LearnedSubspaces, search_rows
from experiments.ask.method.shape.dose_curve import dose_table
from experiments.ask.method.shape.ranks import ranks_table
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.site_checks import site_columns
from experiments.ask.method.targets import Place
from experiments.ask.method.use import use_checks
from experiments.method.examples import TEST, VALIDATION, Rows
from experiments.method.findings import Findings
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site
from stats.subspace import Basis

MEASURES = ("whole", "subspace", "shift", "learned", "erased", "random", "same_label")
EXACT_HEADS = 12

Drops = Mapping[tuple[str, Site], Values]
"""By measure and site."""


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


def _learn(shifts: Shifts, gradients: BySite, *, refine: bool) -> dict[Site, Basis]:
    place, choices, examples = shifts.place, shifts.choices, shifts.examples
    rank = max(1, *(len(subspace.basis) for subspace in shifts.subspaces.values()))
    x = {site: place.x[site] for site in shifts.sites}
    signed = choices.signed({site: gradients[site] for site in x}, search_rows(examples))
    return LearnedSubspaces(place.model, choices, x, signed, examples, rank).learn(refine=refine)


def map_edits(
    shifts: Shifts, learned: Mapping[Site, Basis], rows: Rows
) -> dict[tuple[str, Site], Edit]:
    sources = shifts.examples.sources[rows]

    def edit(measure: str, site: Site) -> Edit:
        if measure == "learned":
            return Edit.swap(site, shifts.place.x[site][sources], learned[site])
        return shifts.edit(measure, site, rows)

    measures = [name for name in MEASURES if learned or name != "learned"]
    return {(measure, site): edit(measure, site) for site in shifts.sites for measure in measures}


def effect_rows(
    drops: Drops, clean: Values, examples: PairedExamples, *, estimated: bool
) -> list[dict]:
    rows = []
    for (measure, site), found in drops.items():
        values = effect_columns(found, clean, examples)
        details = {"logits": found.mean(), "estimated": estimated}
        rows.append(site_columns(site) | {"measure": measure} | values | details)
    return rows


def swap_sites(
    place: Place,
    sites: Sequence[Site],
    gradients: BySite | None,
    examples: PairedExamples,
    *,
    refine: bool,
) -> Findings:
    """The tables `sites` and `site_checks`. `gradients` are those of the `search_rows`, and without
    them no subspace is learned.

    Heads are many, so gradients rank them, and only the strongest are measured exactly.
    """
    are_many = sites[0].part == "head" and len(sites) > EXACT_HEADS
    shifts = Shifts(
        place, _strongest_heads(place, sites, examples) if are_many else sites, examples
    )
    tested = examples.swappable(TEST)
    learned = _learn(shifts, gradients, refine=refine) if gradients else {}
    edits = map_edits(shifts, learned, tested)
    clean, drops = shifts.choices.drops(place.model, tested, edits)
    rows = effect_rows(drops, clean, examples, estimated=False)
    if others := [site for site in sites if site not in shifts.sites]:
        estimates = _estimate_whole(place, shifts.choices, others, examples, TEST)
        rows += effect_rows(estimates, clean, examples, estimated=True)
    tables = {"sites": pd.DataFrame(rows), "site_checks": use_checks(shifts)}
    if examples.ordered:
        tables |= {"ranks": ranks_table(shifts), "dose_curve": dose_table(shifts)}
    return Findings(tables)
