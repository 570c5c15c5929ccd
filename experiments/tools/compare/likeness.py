"""How alike two models hold one label, beside a ceiling and a floor.

The fit and test splits are two halves of the groups. One model's subspace comes from one half, and
the other's from the other, so that a model compared with itself gives its ceiling and not 1. Under
a floor, each half's labels are shuffled before the subspace is fitted.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Float

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import effect_columns, random_change
from experiments.method.examples import FIT, TEST, VALIDATION
from experiments.method.fit import fit_subspace
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from experiments.method.probe import probe
from stats.checks import Matrix
from stats.edits import Edit, Site
from stats.errors import InputError
from stats.geometry.similarity import cka
from stats.subspace import Basis

Row = dict[str, object]
Halves = tuple[Basis, Basis]

_SHUFFLES = 10


def _halves(x: Matrix, examples: PairedExamples) -> Halves:
    return fit_subspace(x, examples, FIT).basis, fit_subspace(x, examples, TEST).basis


def _shuffled(examples: PairedExamples, rng: np.random.Generator) -> PairedExamples:
    labels = examples.labels.copy()
    for split in (FIT, TEST):
        labels[examples.rows(split)] = rng.permutation(labels[examples.rows(split)])
    return replace(examples, labels=labels)


def principal_cosines(first: Basis, second: Basis) -> Float[np.ndarray, " angle"]:
    """Of the principal angles between two subspaces, from the smallest angle up."""
    return np.linalg.svd(first @ second.T, compute_uv=False).clip(0, 1)


def _cka(x: Matrix, y: Matrix) -> float:
    try:
        return cka(x, y)
    except InputError:  # a constant layer, or too few rows
        return np.nan


def _beside_ceiling(score: Callable[[int, int, int], float]) -> Row:
    """`score(model, other_model, draw)` sets one model's first half against the other's second.
    Draw 0 has the true labels."""
    both_ways, draws = [(0, 1), (1, 0)], range(1, _SHUFFLES + 1)
    return {
        "value": np.mean([score(*models, 0) for models in both_ways]),
        "ceiling": np.mean([score(model, model, 0) for model in (0, 1)]),
        "floor": np.mean([score(*models, draw) for models, draw in product(both_ways, draws)]),
    }


def geometry_rows(x: Matrix, y: Matrix, examples: PairedExamples) -> Iterator[Row]:
    """CKA for any two models, and for two of one width, the principal angles."""
    rng, held_out = np.random.default_rng(examples.seed), examples.rows(VALIDATION)
    labellings = [examples, *(_shuffled(examples, rng) for _ in range(_SHUFFLES))]
    activations = x, y
    bases = [[_halves(values, each) for each in labellings] for values in activations]
    if not all(len(half) for of_model in bases for half in of_model[0]):
        return  # the labels have one mean here

    def of_coordinates(model: int, other: int, draw: int) -> float:
        first = activations[model][held_out] @ bases[model][draw][0].T
        return _cka(first, activations[other][held_out] @ bases[other][draw][1].T)

    def cosines(model: int, other: int, draw: int) -> Float[np.ndarray, " angle"]:
        return principal_cosines(bases[model][draw][0], bases[other][draw][1])

    yield {"measure": "cka"} | _beside_ceiling(of_coordinates)
    rows = rng.permutation(len(x))[:1000]  # its cost grows with the square of the rows
    whole = {"value": _cka(x[rows], y[rows]), "floor": _cka(x[rows], y[rng.permutation(rows)])}
    yield {"measure": "whole_cka", "ceiling": 1.0} | whole
    if x.shape[1] == y.shape[1]:
        found = _beside_ceiling(lambda *pair: cosines(*pair).mean() if len(cosines(*pair)) else 0)
        degrees = np.degrees(np.arccos(cosines(0, 1, 0))).round(1).tolist()
        yield {"measure": "cosine", "angles": " ".join(f"{angle}°" for angle in degrees)} | found


def probe_rows(
    own: BySite, other: BySite, matched: Mapping[Site, Site], examples: PairedExamples
) -> list[Row]:
    """The other model's probe on this one's test rows, unchanged. The ceiling is its own probe.
    `matched` gives the other's site for each of this one's."""
    ours = np.stack([own[site] for site in matched], axis=1)
    theirs = np.stack([other[site] for site in matched.values()], axis=1)
    borrowed = np.where((examples.splits == TEST)[:, None, None], ours, theirs)
    scores, rows = [probe(x, examples, widen=False).scores[:, 0] for x in (ours, borrowed)], []
    for site, *by_probe in zip(matched, *scores, strict=True):
        ceiling, found = (
            examples.accuracy_columns(examples.above_chance(each)) for each in by_probe
        )
        limits = {"ceiling": ceiling["value"], "floor": examples.chance}
        rows.append({"layer": site.layer, "measure": "probe", **found, **limits})
    return rows


def swap_rows(
    model: Model,
    choices: Choices,
    own: BySite,
    other: BySite,
    matched: Mapping[Site, Site],
    examples: PairedExamples,
) -> list[Row]:
    """A swap in this model along the other's subspace. The ceiling is along its own, and the floor
    a random change as large as the swap's."""
    rows, edits = examples.swappable(TEST), {}
    for site, other_site in matched.items():
        x, source = own[site], own[site][examples.sources[rows]]
        basis = fit_subspace(other[other_site], examples).basis
        edits["borrowed", site] = Edit.swap(site, source, basis)
        edits["ceiling", site] = Edit.swap(site, source, fit_subspace(x, examples).basis)
        swapped = (source - x[rows]) @ basis.T
        edits["floor", site] = random_change(site, swapped, x.shape[1], rows, examples)
    clean, drops = choices.drops(model, rows, edits)
    return [
        {"layer": site.layer, "measure": "swap"}
        | effect_columns(drops["borrowed", site], clean, examples)
        | {limit: drops[limit, site].mean() / (2 * clean.mean()) for limit in ("ceiling", "floor")}
        for site in matched
    ]
