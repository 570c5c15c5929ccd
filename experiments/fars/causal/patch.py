"""Cross-form patching of one pair of forms: the paper's four methods, and their controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

import stats
from experiments.console import note
from experiments.fars.causal.donors import Donors, Rows, find_donors
from experiments.fars.causal.effects import Measured, Recording, Variant, measure_variants
from experiments.fars.design import PARTS, Design, DesignError, RowMask
from experiments.fars.geometry.folds import Fold
from experiments.fars.settings import Settings
from experiments.run_folder.pieces import Keep, keep_nothing
from stats.checks import Matrix
from stats.subspace import Basis, leading_axes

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
    if len(set(design.concept[fitted])) < 2:
        raise DesignError("A concept subspace needs two concepts among the rows it is fitted on.")
    return stats.centroid_pca(x[fitted], design.concept[fitted]).basis[:k]


def _whole(target: Matrix, donor: Matrix) -> Matrix:
    return donor


def in_subspace(basis: Basis) -> Rule:
    return partial(stats.patch, basis=basis)


def _by_part(part: Rows, bases: Sequence[Basis]) -> Rule:
    def rule(target: Matrix, donor: Matrix) -> Matrix:
        return np.choose(part[:, None], [stats.patch(target, donor, basis) for basis in bases])

    return rule


def as_large_as(model: Rule, direction: Rule) -> Rule:
    def rule(target: Matrix, donor: Matrix) -> Matrix:
        size = np.linalg.norm(model(target, donor) - target, axis=1, keepdims=True)
        change = direction(target, donor) - target
        length = np.linalg.norm(change, axis=1, keepdims=True)
        return target + size * change / np.maximum(length, 1e-30)

    return rule


def strict_patch(x: Matrix, design: Design, targets: Rows, k: int) -> Rule:
    """In a subspace fitted without the targets' form, and without their or their donors' part."""
    # The target is in one part and its donor in the next, so the third is left to fit on.
    thirds = [Fold((part + 2) % PARTS, design.form[targets[0]]) for part in range(PARTS)]
    bases = [concept_basis(x, design, fold.fitted(design), k) for fold in thirds]
    return _by_part(design.part[targets], bases)


def _methods(
    x: Matrix, design: Design, donors: Donors, layer: int, settings: Settings
) -> list[Method]:
    fars = concept_basis(x, design, slice(None), settings.k)
    rng, k = np.random.default_rng([settings.seed, layer]), len(fars)
    randoms = [
        in_subspace(stats.random_basis(*fars.shape, seed=rng)) for _ in range(settings.random_draws)
    ]
    methods = [
        Method("full", _whole),
        Method("fars", in_subspace(fars)),
        Method("pca", in_subspace(leading_axes(x, k))),
        *(Method("random", rule, draw) for draw, rule in enumerate(randoms)),
    ]
    if not donors.strict:
        return methods
    by_part, target = partial(_by_part, design.part[donors.targets]), design.form[donors.targets[0]]
    others = [(design.part != part) & (design.form != target) for part in range(PARTS)]
    strict = strict_patch(x, design, donors.targets, k)
    return [
        *methods,
        Method("fars_held_out", by_part([concept_basis(x, design, rows, k) for rows in others])),
        Method("pca_held_out", by_part([leading_axes(x[rows], k) for rows in others])),
        Method("full_strict", _whole, strict=True),
        Method("fars_strict", strict, strict=True),
        Method("equal_norm", as_large_as(strict, randoms[0]), strict=True),
    ]


def _patch(
    recording: Recording,
    pair: str,
    donors: Donors,
    methods: Mapping[int, Sequence[Method]],
    keep: Keep,
) -> Measured:
    design, activations, targets = recording.design, recording.activations, donors.targets
    source, target = design.split_pair(pair)
    if unserved := len(design.rows_of(target)) - len(targets):
        note(f"  Leaving out {unserved} of the {target} texts, which lack a donor in {source}")
    variants = []
    for layer, at_layer in methods.items():
        for method, ((donor, strict), rows) in product(at_layer, donors.lenders.items()):
            if strict == method.strict:
                patched = method.rule(activations[targets, layer], activations[rows, layer])
                vectors = patched.astype(np.float32)
                variants.append(Variant(layer, method.name, vectors, method.draw, donor, rows))
    table, path = measure_variants(recording, targets, variants, keep)
    table = table.assign(pair=pair, source=source, target=target)
    return table[[*_LEADING, *table.columns.drop(_LEADING)]], path


def patch_pair(
    recording: Recording,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    design, activations = recording.design, recording.activations
    donors = find_donors(design, pair, settings)
    methods = {
        layer: _methods(activations[:, layer].astype(np.float64), design, donors, layer, settings)
        for layer in layers
    }
    return _patch(recording, pair, donors, methods, keep)


def replace_whole(
    recording: Recording,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    """Full replacement alone, which needs the activations of only the pair's two forms."""
    donors = find_donors(recording.design, pair, settings)
    methods = [Method("full", _whole), Method("full_strict", _whole, strict=True)]
    return _patch(recording, pair, donors, dict.fromkeys(layers, methods), keep)
