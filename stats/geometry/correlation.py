"""Representational similarity analysis: Spearman's rho between RDMs, with a permutation test.

The data are ranked once. Ranks are summed within pairs of blocks, so that one matrix product
scores every layer against a batch of permuted models.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.spatial.distance import squareform

from stats.checks import (
    MOST_DRAWS,
    Labels,
    as_floats,
    as_numpy,
    encode,
    finite,
    generator,
    whole_number,
)
from stats.errors import InputError
from stats.inference import p_value, shuffles

_BATCH_ENTRIES = 2**20  # permutations are scored in batches of about this many pairs
_CACHED_ENTRIES = 2**17

Square = Float[np.ndarray, "row row"]


@dataclass(frozen=True)
class RSAResult:
    """`rho`, `p` and `p_max` are floats for one RDM, and arrays `[layer]` for a stack."""

    rho: Any
    p: Any
    """One-sided: how often a permuted model correlates at least as well."""
    p_max: Any
    """The same against each permutation's best layer: valid for a peak chosen afterwards."""
    ceiling: float
    """The highest rho that distances without ties can reach against this model."""
    null: Float[np.ndarray, "permutation ..."]


def _as_square(matrix: ArrayLike, name: str) -> Square:
    matrix = as_numpy(matrix, name)
    if matrix.ndim == 1:
        pairs = finite(matrix, name, "pair")
        if math.isqrt(8 * len(pairs) + 1) ** 2 != 8 * len(pairs) + 1:
            raise InputError(f"{name} has {len(pairs)} entries, which is no condensed RDM's size.")
        return squareform(pairs)
    square = finite(matrix, name, "row", "column")
    if square.shape != square.T.shape or np.abs(square - square.T).max() > 1e-5 * np.ptp(square):
        raise InputError(f"{name} must be condensed, or square and symmetric.")
    return square


def _layers(rdm: np.ndarray, rows: int) -> tuple[list[Square], bool]:
    """The RDM of each layer, and whether the input was a stack."""
    square = rdm.ndim == 2 and rdm.shape[0] == rdm.shape[1]
    # Three rows have three pairs, so only a zero diagonal tells a square from a condensed stack.
    stacked = rdm.ndim > 1 and not (square and (len(rdm) == rows != 3 or not rdm.trace()))
    if stacked:
        layers = [_as_square(layer, f"layer {at} of rdm") for at, layer in enumerate(rdm)]
    else:
        layers = [_as_square(rdm, "rdm")]
    if not layers or len(layers[0]) != rows:
        raise InputError(f"model covers {rows} rows, but rdm has shape {rdm.shape}.")
    return layers, stacked


def require_varying(varies: bool, name: str) -> None:
    if not varies:
        raise InputError(f"{name} is constant over the pairs used, so it has no rank correlation.")


def unit_ranks(values: Float[np.ndarray, " pair"], name: str) -> Float[np.ndarray, " pair"]:
    """Average ranks, centred and of length 1: the dot product of two is Spearman's rho."""
    require_varying(len(values) > 1 and np.ptp(values) != 0, name)
    order = values.argsort()  # ties are averaged, so the slower stable sort is not needed
    starts = np.flatnonzero(np.diff(values[order], prepend=-np.inf))
    counts = np.diff(starts, append=len(values))
    ranks = np.empty(len(values))
    ranks[order] = np.repeat(starts + counts / 2, counts)
    return _unit(ranks)


def _unit(ranks: np.ndarray) -> Float[np.ndarray, " pair"]:
    centred = ranks - ranks.mean()
    return centred / np.linalg.norm(centred)


class Rho(NamedTuple):
    rho: float
    ceiling: float


def label_ceiling(same: int, pairs: int) -> float:
    """The rho of distances without ties that put the `same` pairs of one label first."""
    return math.sqrt(3 * same * (pairs - same) / (pairs**2 - 1))


class SortedRDM:
    """An RDM over some pairs, to be correlated with the RDMs of labels and with no test.

    Against labels, rho is a scaled sum of the ranks of the pairs that share one. Those few are
    looked up among the sorted distances, which is far quicker than ranking them all.
    """

    def __init__(self, rdm: Square, pairs: Bool[np.ndarray, "row row"]) -> None:
        self._rdm, self._pairs, self._sorted = rdm, pairs, np.sort(rdm[pairs])
        require_varying(len(self._sorted) > 1 and self._sorted[0] < self._sorted[-1], "An RDM")
        # A value with t ties before it takes t (t + 1) / 4 from the ranks' sum of squares.
        tied = np.flatnonzero(self._sorted[1:] == self._sorted[:-1]) + 1
        before, count = tied - self._sorted.searchsorted(self._sorted[tied]), len(self._sorted)
        self._squares = (count**3 - count) / 12 - before @ (before + 1.0) / 4

    def rho(self, codes: Int[np.ndarray, " row"]) -> Rho:
        same, count = np.sort(self._rdm[self._pairs & (codes[:, None] == codes)]), len(self._sorted)
        require_varying(0 < len(same) < count, "model")
        ends = self._sorted.searchsorted(same, "left") + self._sorted.searchsorted(same, "right")
        spread = math.sqrt(self._squares * len(same) * (1 - len(same) / count))
        rho = np.clip((count - ends).sum() / 2 / spread, -1, 1)
        return Rho(float(rho), label_ceiling(len(same), count))


def _permuted_units(
    model: Square,
    blocks: Int[np.ndarray, " row"],
    strata: Int[np.ndarray, " row"],
    count: int,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, " row"], Square, Int[np.ndarray, "draw unit"]]:
    """Each row's unit, the model between units, and permutations of the units.

    A unit is a whole block if the model cannot tell the block's rows apart, and otherwise a row.
    """
    first, sizes = np.unique(blocks, return_index=True, return_counts=True)[1:]
    if (strata != strata[first][blocks]).any():
        raise InputError("Each block must lie within one stratum.")
    between = model[np.ix_(first, first)]
    if np.array_equal(between[np.ix_(blocks, blocks)], model):
        return blocks, between, shuffles(strata[first], count, rng)
    # The k-th row of a block moves to the k-th row of another, which must be as large.
    kinds = encode(strata[first] * (len(blocks) + 1) + sizes, len(sizes))
    by_block = np.argsort(blocks, kind="stable")
    starts = np.cumsum(sizes) - sizes
    place = np.argsort(by_block) - starts[blocks]
    moved = by_block[starts[shuffles(kinds, count, rng)][:, blocks] + place]
    return np.arange(len(blocks)), model, moved


def _level_scores(counts: Float[np.ndarray, "draw level"]) -> Float[np.ndarray, "draw level"]:
    """The entry of `unit_ranks` for each distinct model value, given how many pairs hold it."""
    ranks = counts.cumsum(axis=1) - counts / 2 - counts.sum(axis=1, keepdims=True) / 2
    norms = np.sqrt((counts * ranks**2).sum(axis=1, keepdims=True))
    return ranks / np.where(norms > 0, norms, np.inf)


def _null_of_all_pairs(
    rank_sums: Float[np.ndarray, "layer cell"],
    scores: Square,
    orders: Int[np.ndarray, "draw unit"],
) -> Float[np.ndarray, "draw layer"]:
    """One product for each unit's pairs with the later ones, over many draws at once."""
    units = len(scores)
    lowest, highest = scores.min(), scores.max()
    label = (scores == lowest).argmax(axis=1).astype(np.min_scalar_type(units))
    # The ranks sum to zero, so a label model needs only to know which pairs share a label.
    by_label = np.array_equal(scores, np.where(label[:, None] == label, lowest, highest))
    null = np.zeros((len(orders), len(rank_sums)))
    step = max(64, _CACHED_ENTRIES // units)
    for first in range(0, len(orders), step):
        draws = slice(first, first + step)
        moved = label[orders[draws]] if by_label else orders[draws]
        start = 0
        for unit in range(units - 1):
            current, later = moved[:, unit, None], moved[:, unit + 1 :]
            if by_label:
                model = (later == current).astype(float)
            else:
                model = scores.take(current * units + later)
            end = start + later.shape[1]
            null[draws] += model @ rank_sums[:, start:end].T
            start = end
    return null * (lowest - highest) if by_label else null


def _null(
    rank_sums: Float[np.ndarray, "layer cell"],
    weights: Float[np.ndarray, " cell"],
    cells: Int[np.ndarray, " cell"],
    between: Square,
    orders: Int[np.ndarray, "draw unit"],
) -> Float[np.ndarray, "draw layer"]:
    """Rho under each order of the units. A cell is a pair of units, as a flat index."""
    values, levels = np.unique(between, return_inverse=True)
    levels = levels.reshape(between.shape)

    def score(moved: Int[np.ndarray, " cell"]) -> Float[np.ndarray, " level"]:
        return _level_scores(np.bincount(moved, weights, minlength=len(values))[None])[0]

    # If every pair of units counts equally, a permutation only moves the model's ranks about.
    all_pairs = len(cells) == math.comb(len(between), 2) and (cells % (len(between) + 1)).all()
    if all_pairs and np.ptp(weights) == 0:
        return _null_of_all_pairs(rank_sums, score(levels.take(cells))[levels], orders)

    def permuted(order: Int[np.ndarray, " unit"]) -> Float[np.ndarray, " cell"]:
        moved = levels.take(order, axis=0).take(order, axis=1).take(cells)
        return score(moved)[moved]

    null = np.empty((len(orders), len(rank_sums)))
    step = max(1, _BATCH_ENTRIES // len(cells))
    for start in range(0, len(orders), step):
        batch = np.stack([permuted(order) for order in orders[start : start + step]])
        null[start : start + step] = batch @ rank_sums.T
    return null


def _used_pairs(mask: ArrayLike | None, rows: int) -> Bool[np.ndarray, "row row"]:
    used = np.ones((rows, rows)) if mask is None else _as_square(mask, "mask")
    if len(used) != rows:
        raise InputError(f"model covers {rows} rows, but mask covers {len(used)}.")
    if mask is not None and (used != used.round()).any():
        raise InputError("mask must say True or False for each pair. It cannot weigh them.")
    return np.triu(used != 0, k=1)


def rsa(
    rdm: ArrayLike,
    model: ArrayLike,
    *,
    permutations: int = 1000,
    blocks: Labels | None = None,
    strata: Labels | None = None,
    mask: ArrayLike | None = None,
    seed: int = 0,
) -> RSAResult:
    """Spearman's rho between `rdm` and `model`, tested by permuting the model's rows (Mantel).

    Both are square or condensed, and `rdm` may be a stack of layers. Rows with the same `blocks`
    label move together, rows move only within their `strata` label, and only the pairs that
    `mask` marks are compared.

    >>> from stats import label_rdm, rdm
    >>> x = [[1, 0.1], [1, 0.2], [0.1, 1], [0.3, 1]]
    >>> result = rsa(rdm(x), label_rdm(["a", "a", "b", "b"]))
    >>> round(result.rho, 3), round(result.ceiling, 3)
    (0.828, 0.828)
    """
    (result,) = rsa_of_models(
        rdm, [model], permutations=permutations, blocks=blocks, strata=strata, mask=mask, seed=seed
    )
    return result


def rsa_of_models(
    rdm: ArrayLike,
    models: Sequence[ArrayLike],
    *,
    permutations: int = 1000,
    blocks: Labels | None = None,
    strata: Labels | None = None,
    mask: ArrayLike | None = None,
    seed: int = 0,
) -> list[RSAResult]:
    """`rsa` against each of several models of one size, with `rdm` ranked only once."""
    permutations = whole_number(permutations, "permutations", 0, MOST_DRAWS)
    uppers = [np.triu(_as_square(model, "model"), k=1) for model in models]
    rows = len(uppers[0])
    layers, stacked = _layers(as_floats(rdm, "rdm"), rows)
    used = _used_pairs(mask, rows)
    each_model = [unit_ranks(upper[used], "model") for upper in uppers]
    ranks = np.stack(
        [unit_ranks(layer[used], f"Layer {at} of rdm") for at, layer in enumerate(layers)]
    )
    block_codes = np.arange(rows) if blocks is None else encode(blocks, rows, "blocks")
    stratum_codes = np.zeros(rows, dtype=int) if strata is None else encode(strata, rows, "strata")
    results = []
    for upper, model_ranks in zip(uppers, each_model, strict=True):
        rho = (ranks @ model_ranks).clip(-1, 1)
        ceiling = float(np.sort(model_ranks) @ _unit(np.arange(len(model_ranks))))
        null = np.empty((0, len(layers)))
        if permutations:
            units, between, orders = _permuted_units(
                upper + upper.T, block_codes, stratum_codes, permutations, generator(seed)
            )
            low, high = np.sort(units[np.stack(used.nonzero())], axis=0)
            cells, cell_of_pair = np.unique(low * len(between) + high, return_inverse=True)
            rank_sums = np.stack([np.bincount(cell_of_pair, layer) for layer in ranks])
            weights = np.bincount(cell_of_pair).astype(float)
            null = _null(rank_sums, weights, cells, between, orders)
        p = p_value(rho, null)
        p_max = p_value(rho, null.max(axis=1, keepdims=True))
        if stacked:
            results.append(RSAResult(rho, p, p_max, ceiling, null))
        else:
            results.append(RSAResult(rho.item(), p.item(), p_max.item(), ceiling, null[:, 0]))
    return results
