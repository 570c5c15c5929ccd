"""Fit the label's subspace on some values of a column, and test it on another.

The fitted values alone give the direction and choose the layer. If the tested value chose it, a
direction that reverses there would be hidden behind a layer that reads nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.ask.method.effects import LEAST_EFFECT, effect_columns, effect_of
from experiments.ask.method.probes import BASELINES, Reading, fit_sites, reading_checks
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.site_checks import site_checks
from experiments.ask.method.targets import Candidate, Place
from experiments.ask.method.use import direction_checks, use_checks
from experiments.method.checks import ALPHA, Check
from experiments.method.examples import FIT, NO_SPLIT, TEST, VALIDATION
from experiments.method.findings import Findings
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.model import BySite
from experiments.method.pairs import OTHERS, PairedExamples
from experiments.method.verdicts import DECODABLE, LEAST_MARGIN, REVERSED, claim_p, judge_reading
from experiments.run_folder.files import where
from experiments.tables.across import Values
from stats.checks import Matrix
from stats.edits import Site
from stats.inference import holm

RowMask = Bool[np.ndarray, " row"]
Scores = Float[np.ndarray, " chosen"]
Row = dict[str, object]

_BACKWARD = Check("move the answer the other way", "backward", smallest=LEAST_EFFECT)


class _Reading(NamedTuple):
    scores: Scores
    lead: float
    """How much nearer a row is to its label's mean than to the next, as a share of both distances.
    It still tells layers apart where the accuracy is full."""


def _fits(values: Values, tested: str) -> Iterator[tuple[str, RowMask]]:
    yield from values.items()
    if len(values) > 2:
        yield OTHERS, ~values[tested]


def _centred(x: Matrix, examples: PairedExamples, values: Values) -> Matrix:
    """Each value's rows less their own mean, which takes no label. A language, say, moves all of
    its texts alike, and that would put them all on one side of any threshold."""
    centred = x.copy()
    for rows in values.values():
        centred[rows] -= x[examples.within(rows).rows(FIT)].mean(axis=0)
    return centred


def nearest_means(
    x: Matrix, subspace: LabelSubspace, examples: PairedExamples, split: int
) -> _Reading:
    """Take each row for the label whose mean is nearest in the subspace."""
    rows = examples.rows(split)
    labels = examples.labels[rows]
    distances = subspace.distances(x[rows])
    is_own = subspace.labels == labels[:, None]
    own, other = (distances * is_own).sum(axis=1), np.where(is_own, np.inf, distances).min(axis=1)
    leads = (other - own) / (other + own).clip(1e-30)
    nearest = examples.variable.targets(subspace.labels[distances.argmin(axis=1)])
    scores = examples.variable.score(nearest, examples.targets[rows])
    return _Reading(scores, leads[is_own.any(axis=1)].mean())


def read_by_means(
    by_site: BySite, subspaces: Mapping[Site, LabelSubspace], examples: PairedExamples
) -> Reading:
    leads, accuracies = {}, {}
    for site, subspace in subspaces.items():
        x = by_site[site]
        leads[site] = nearest_means(x, subspace, examples, VALIDATION).lead
        accuracies[site] = examples.above_chance(nearest_means(x, subspace, examples, TEST).scores)
    return Reading(accuracies, max(leads, key=leads.__getitem__), True, None)


def _transferred(by_site: BySite, examples: PairedExamples) -> Reading:
    """The means of an ordered variable have seen every value, so it gets its usual probe."""
    if examples.ordered:
        return fit_sites(by_site, examples)
    subspaces = {site: fit_subspace(x, examples) for site, x in by_site.items()}
    return read_by_means(by_site, subspaces, examples)


def _probe_cell(
    activations: Mapping[str, BySite], words: Scores, examples: PairedExamples
) -> Iterator[Row]:
    """`examples` have the test rows of the tested value, and the other rows of the fitted ones."""
    found = {name: _transferred(by_site, examples) for name, by_site in activations.items()}
    evidence = {name: reading.accuracies[reading.site] for name, reading in found.items()}
    evidence["words"] = examples.above_chance(words)
    site, regressions = found["probe"].site, found["probe"].regressions
    reading = reading_checks(evidence["probe"], site, examples)
    above, below = reading.iloc[:1], reading.iloc[1:]
    if regressions:
        above = pd.concat([above, regressions.shape_checks()])
        below = pd.concat([below, pd.DataFrame([regressions.against_shuffles(-1)])])
    baselines = site_checks("baseline", BASELINES, evidence, site, examples)
    outcome: dict[str, Row] = {row.rival: {"passed": row.passed} for row in baselines.itertuples()}
    outcome["probe"] = {"passed": bool(above["passed"].all()), "p": claim_p(above)}
    outcome["probe"]["p_reversed"] = claim_p(below)
    for name, each in found.items():
        for at, measure in each.accuracies.items():
            row = {"layer": at.layer, "measure": name, **examples.accuracy_columns(measure)}
            yield row | {"chosen": at == each.site} | (outcome[name] if at == each.site else {})
    row = {"layer": None, "measure": "words", **examples.accuracy_columns(evidence["words"])}
    yield row | {"chosen": True, **outcome["words"]}


def transfer_probes(
    trained: BySite,
    untrained: BySite,
    word_scores: Callable[[PairedExamples], Scores],
    examples: PairedExamples,
    values: Values,
) -> pd.DataFrame:
    """For each cell, `probe` and `untrained` at every layer, and `words`. In the `chosen` rows,
    `passed` says that the probe beats chance, or for a baseline, that the probe beats it."""
    rows = []
    activations = {
        name: {site: _centred(x, examples, values) for site, x in by_site.items()}
        for name, by_site in (("probe", trained), ("untrained", untrained))
    }
    for tested_on, in_test in values.items():
        for fitted_on, in_fit in _fits(values, tested_on):
            is_used = np.where(examples.splits == TEST, in_test, in_fit)
            both = replace(examples, splits=np.where(is_used, examples.splits, NO_SPLIT))
            found = _probe_cell(activations, word_scores(both), both)
            cell = {"fitted_on": fitted_on, "tested_on": tested_on}
            rows += [cell | row | {"chance": both.chance} for row in found]
    return pd.DataFrame(rows).astype({"layer": "Int64"})


def backward_checks(role: str, tested: Candidate, drops: Scores, clean: Scores) -> pd.DataFrame:
    """`drops` are those of its shift."""
    evidence = {_BACKWARD.measure: effect_of(-drops, clean, tested.examples)}
    return tested.checks(role, [_BACKWARD], evidence)


def _swap_cell(fitted: Shifts, tested: Shifts) -> Iterator[Row]:
    chosen = fitted.best() or fitted.sites[-1]
    candidate, examples = tested.candidate(chosen, fitted.subspaces[chosen]), tested.examples
    wanted = [*(("shift", site) for site in tested.sites), ("subspace", chosen), ("random", chosen)]
    clean, drops = candidate.drops(
        {
            (name, at): tested.edit(name, at, candidate.rows, fitted.subspaces[at])
            for name, at in wanted
        }
    )
    use = where(direction_checks(candidate), role="use")
    backward = backward_checks("use", candidate, drops["shift", chosen], clean)
    works = use["passed"].all() and chosen.layer != tested.place.last_block
    outcome = {
        "shift": {"passed": works, "p": claim_p(use), "p_reversed": claim_p(backward)},
        "subspace": {"passed": works},
        "random": {"passed": where(use, rival="random")["passed"].item()},
    }
    for (name, site), values in drops.items():
        row = {"layer": site.layer, "measure": name, **effect_columns(values, clean, examples)}
        yield row | ({"chosen": True, **outcome[name]} if site == chosen else {"chosen": False})


def transfer_swaps(
    place: Place,
    sites: Sequence[Site],
    examples: PairedExamples,
    values: Values,
    able: Sequence[str],
) -> Findings:
    """The table `transfer`, with `shift` at every layer, and `subspace` and `random` at the chosen
    one. And `site_checks`, with each value's own test of use. Only the values that are `able` to
    be swapped are tested."""
    own = {
        value: Shifts(place, sites, examples.within(rows))
        for value, rows in values.items()
        if examples.within(rows).can_swap
    }
    findings = Findings()
    for tested_on in able:
        rows = []
        for fitted_on, in_fit in _fits(values, tested_on):
            if (within := examples.within(in_fit)).can_swap:
                fitted = own.get(fitted_on) or Shifts(place, sites, within)
                cell = {"fitted_on": fitted_on, "tested_on": tested_on}
                rows += [cell | row for row in _swap_cell(fitted, own[tested_on])]
        checks = use_checks(own[tested_on]).assign(within=tested_on)
        findings.add(Findings({"transfer": pd.DataFrame(rows), "site_checks": checks}))
    return findings


def _cell_verdict(lead: pd.DataFrame) -> str:
    lead = lead.assign(smallest=LEAST_MARGIN)
    unread = judge_reading(lead, lead, "", is_settled=True)  # the nearest mean needs no fit
    return unread.word if unread else DECODABLE


def judge_transfer(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the `verdict` on each cell's probe, and marks a shift that is reversed. Holm's
    correction is over the cells, positions and parts of a column."""
    table = table.assign(verdict="")
    for (_, measure), rows in table.dropna(subset="p").groupby(["across", "measure"]):
        passes, reverses = (holm(rows[name].tolist()) <= ALPHA for name in ("p", "p_reversed"))
        table.loc[rows.index, "passed"] = rows["passed"].eq(True) & passes
        if measure == "probe":
            leads = rows.assign(passed=passes, high=rows["high"] - rows["chance"])
            table.loc[rows.index, "verdict"] = [_cell_verdict(leads.loc[[at]]) for at in rows.index]
        table.loc[rows.index[reverses], "verdict"] = REVERSED
    return table
