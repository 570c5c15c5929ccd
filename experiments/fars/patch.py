"""Cross-form patching of one pair of forms: the paper's four methods, and their controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import stats
from experiments.fars.design import PARTS, Activations, Design, RowMask
from experiments.fars.donors import donor_rows
from experiments.fars.folds import Fold
from experiments.fars.interventions import Edit, Measured, Rows, Runner, run_edits
from experiments.fars.settings import Settings
from stats.checks import Matrix
from stats.subspace import Basis

SHARED_ENDING = "\nEnd."

_LEADING = ["pair", "concept", "instance", "layer", "method", "donor", "overlap", "kl"]

# Each target's new activation, given the targets' own and their donors'.
Rule = Callable[[Matrix, Matrix], Matrix]


@dataclass(frozen=True)
class Method:
    name: str
    rule: Rule
    draw: int = 0
    strict: bool = False
    """Whether its donors are other instances."""


def concept_basis(x: Matrix, design: Design, fitted: RowMask | slice, k: int) -> Basis:
    return stats.centroid_pca(x[fitted], design.concept[fitted]).basis[:k]


def _whole(target: Matrix, donor: Matrix) -> Matrix:
    return donor


def _in_subspace(basis: Basis) -> Rule:
    return partial(stats.patch, basis=basis)


def _by_part(part: Rows, bases: Sequence[Basis]) -> Rule:
    def rule(target: Matrix, donor: Matrix) -> Matrix:
        return np.choose(part[:, None], [stats.patch(target, donor, basis) for basis in bases])

    return rule


def _as_large_as(model: Rule, direction: Rule) -> Rule:
    def rule(target: Matrix, donor: Matrix) -> Matrix:
        size = np.linalg.norm(model(target, donor) - target, axis=1, keepdims=True)
        change = direction(target, donor) - target
        length = np.linalg.norm(change, axis=1, keepdims=True)
        return target + size * change / np.maximum(length, 1e-30)

    return rule


def _methods(
    x: Matrix, design: Design, target: str, layer: int, settings: Settings
) -> list[Method]:
    fars = concept_basis(x, design, slice(None), settings.k)
    rng, k = np.random.default_rng([settings.seed, layer]), len(fars)
    randoms = [
        _in_subspace(stats.random_basis(*fars.shape, seed=rng))
        for _ in range(settings.random_draws)
    ]
    methods = [
        Method("full", _whole),
        Method("fars", _in_subspace(fars)),
        Method("pca", _in_subspace(stats.pca(x).basis[:k])),
        *(Method("random", rule, draw) for draw, rule in enumerate(randoms)),
    ]
    if not settings.controlled or design.why_no_controls:
        return methods
    by_part = partial(_by_part, design.part[design.rows_of(target)])
    others = [design.part != part for part in range(PARTS)]
    # The target is in one part and its donor in the next, so the third is left to fit on.
    thirds = [Fold((part + 2) % PARTS, design.forms.index(target)) for part in range(PARTS)]
    strict = by_part([concept_basis(x, design, fold.fitted(design), k) for fold in thirds])
    return [
        *methods,
        Method("fars_held_out", by_part([concept_basis(x, design, rows, k) for rows in others])),
        Method("pca_held_out", by_part([stats.pca(x[rows]).basis[:k] for rows in others])),
        Method("full_strict", _whole, strict=True),
        Method("fars_strict", strict, strict=True),
        Method("equal_norm", _as_large_as(strict, randoms[0]), strict=True),
    ]


def _patch(
    runner: Runner,
    activations: Activations,
    design: Design,
    pair: str,
    methods: Mapping[int, Sequence[Method]],
    settings: Settings,
) -> Measured:
    source, target = design.split_pair(pair)
    targets = design.rows_of(target)
    lenders: dict[tuple[str, bool], Rows] = {}
    edits = []
    for layer, own in methods.items():
        for method in own:
            for donor in ("same", "other") if settings.controlled else ("same",):
                rows = lenders.setdefault(
                    (donor, method.strict),
                    donor_rows(
                        design, source, target, settings.seed, donor=donor, strict=method.strict
                    ),
                )
                vectors = method.rule(activations[targets, layer], activations[rows, layer])
                edits.append(
                    Edit(layer, method.name, vectors.astype(np.float32), method.draw, donor, rows)
                )
    table, path = run_edits(runner, activations, design, targets, edits)
    table = table.assign(pair=pair, source=source, target=target)
    return table[[*_LEADING, *table.columns.drop(_LEADING)]], path


def patch_pair(
    runner: Runner,
    activations: Activations,
    design: Design,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
) -> Measured:
    target = design.split_pair(pair)[1]
    methods = {
        layer: _methods(activations[:, layer].astype(np.float64), design, target, layer, settings)
        for layer in layers
    }
    return _patch(runner, activations, design, pair, methods, settings)


def replace_whole(
    runner: Runner,
    activations: Activations,
    design: Design,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
) -> Measured:
    """Full replacement alone, which needs the activations of only the pair's two forms."""
    methods = [Method("full", _whole)]
    if not design.why_no_controls:
        methods.append(Method("full_strict", _whole, strict=True))
    return _patch(runner, activations, design, pair, dict.fromkeys(layers, methods), settings)
