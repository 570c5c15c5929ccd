"""Fit the label's subspace on some values of a column, and test it on another.

The direction comes from the fitted values alone. The tested value's validation groups choose the
layer, and its test groups give every number.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool
from scipy.spatial.distance import cdist

from experiments.method.checks import Check, by_unit
from experiments.method.maps.choices import Choices
from experiments.method.maps.design import FIT, NO_SPLIT, TEST, VALIDATION, BySite, Design, Rows
from experiments.method.maps.subspaces import LabelSubspace, fit_subspace
from experiments.method.maps.swaps import effect_columns, effect_of, random_change
from experiments.method.maps.verdicts import LEAST_EFFECT, site_checks
from experiments.method.model import Differentiable
from stats.checks import Matrix
from stats.edits import Edit, Site

OTHERS = "all the others"

RowMask = Bool[np.ndarray, " row"]
Values = Mapping[str, RowMask]
"""The rows that have each value of the column."""
Correct = Bool[np.ndarray, " chosen"]

_READING = (
    Check("beats chance", "probe"),
    Check("beats an untrained model", "probe", "untrained"),
    Check("beats the words alone", "probe", "words"),
)
_MOVING = (Check("moves the answer", "subspace"), Check("beats random", "subspace", "random"))


def _fits(values: Values, tested: str) -> Iterator[tuple[str, RowMask]]:
    yield from values.items()
    if len(values) > 2:
        yield OTHERS, ~values[tested]


def _is_right(x: Matrix, fitted: Design, tested: Design) -> tuple[Correct, Correct]:
    """On the validation and the test rows, whether the nearest mean in the subspace is the row's.

    Each side is measured from its own mean row, which takes no label. A language, say, moves all
    of its texts alike, and that would put them all on one side of any threshold.
    """
    subspace = fit_subspace(x, fitted)
    means = (subspace.means - x[fitted.rows(FIT)].mean(axis=0)) @ subspace.basis.T
    origin = x[tested.rows(FIT)].mean(axis=0)

    def correct(rows: Rows) -> Correct:
        nearest = cdist((x[rows] - origin) @ subspace.basis.T, means).argmin(axis=1)
        return subspace.labels[nearest] == tested.labels[rows]

    return correct(tested.rows(VALIDATION)), correct(tested.rows(TEST))


def _best_reading(x: BySite, fitted: Design, tested: Design) -> tuple[Site, Correct]:
    found = {site: _is_right(values, fitted, tested) for site, values in x.items()}
    best = max(found, key=lambda site: found[site][0].mean())
    return best, found[best][1]


def transfer_probes(
    trained: BySite,
    untrained: BySite,
    words_are_right: Callable[[Design], Correct],
    design: Design,
    values: Values,
) -> pd.DataFrame:
    """Three rows for each cell: `probe`, and its baselines `untrained` and `words`. `passed` says
    that the probe beats chance, or for a baseline, that the probe beats it."""
    rows = []
    for tested_on, in_test in values.items():
        tested = design.within(in_test)
        for fitted_on, in_fit in _fits(values, tested_on):
            fitted = design.within(in_fit)
            site, correct = _best_reading(trained, fitted, tested)
            control_site, control = _best_reading(untrained, fitted, tested)
            is_used = np.where(design.splits == TEST, in_test, in_fit)
            both = replace(design, splits=np.where(is_used, design.splits, NO_SPLIT))
            evidence = {
                "probe": tested.above_chance(correct),
                "untrained": tested.above_chance(control),
                "words": tested.above_chance(words_are_right(both)),
            }
            passed = site_checks(_READING, evidence, site, tested)["passed"]
            layers = (site.layer, control_site.layer, None)
            rows += [
                {"fitted_on": fitted_on, "tested_on": tested_on, "layer": layer, "measure": name}
                | tested.accuracy_columns(evidence[name])
                | {"chance": tested.chance, "passed": has_passed}
                for name, layer, has_passed in zip(evidence, layers, passed, strict=True)
            ]
    return pd.DataFrame(rows).astype({"layer": "Int64"})


def _swaps_within(
    model: Differentiable,
    choices: Choices,
    x: BySite,
    tested: Design,
    subspaces: Mapping[str, Mapping[Site, LabelSubspace]],
) -> Iterator[dict[str, object]]:
    def swap(fitted_on: str, site: Site, rows: Rows) -> Edit:
        return Edit.swap(site, x[site][tested.sources[rows]], subspaces[fitted_on][site].basis)

    sites, rows = list(x), tested.swappable(VALIDATION)
    edits = [swap(fitted_on, site, rows) for fitted_on in subspaces for site in sites]
    by_site = choices.drops(model, rows, edits)[1].mean(axis=1).reshape(len(subspaces), -1)
    chosen = dict(zip(subspaces, [sites[at] for at in by_site.argmax(axis=1)], strict=True))
    rows, edits = tested.swappable(TEST), []
    for fitted_on, site in chosen.items():
        swapped = (x[site][tested.sources[rows]] - x[site][rows]) @ subspaces[fitted_on][
            site
        ].basis.T
        edits += [swap(fitted_on, site, rows)]
        edits += [random_change(site, swapped, x[site].shape[1], rows, tested)]
    clean, drops = choices.drops(model, rows, edits)
    # An effect is a share of the clean margin, which means nothing where the model has none.
    if not tested.interval(by_unit(clean, tested.groups[rows])).low > 0:
        return
    for (fitted_on, site), pair in zip(chosen.items(), np.split(drops, len(chosen)), strict=True):
        found = dict(zip(("subspace", "random"), pair, strict=True))
        evidence = {name: effect_of(values, clean, tested) for name, values in found.items()}
        moves, beats_random = site_checks(_MOVING, evidence, site, tested)["passed"]
        works = moves and beats_random and evidence["subspace"].estimate >= LEAST_EFFECT
        for name, passed in (("subspace", works), ("random", beats_random)):
            cell = {"fitted_on": fitted_on, "layer": site.layer, "measure": name}
            yield cell | effect_columns(found[name], clean, tested) | {"passed": passed}


def transfer_swaps(
    model: Differentiable, choices: Choices, x: BySite, design: Design, values: Values
) -> pd.DataFrame:
    """Two rows for each cell, `subspace` and `random`. A value gets none if the model cannot do
    the task there, or if its rows have no sources of the same value."""
    rows = []
    for tested_on, in_test in values.items():
        tested = design.within(in_test)
        if tested.can_swap:
            subspaces = {
                fitted_on: {site: fit_subspace(x[site], design.within(in_fit)) for site in x}
                for fitted_on, in_fit in _fits(values, tested_on)
            }
            found = _swaps_within(model, choices, x, tested, subspaces)
            rows += [{"tested_on": tested_on} | row for row in found]
    return pd.DataFrame(rows)
