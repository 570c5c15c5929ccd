"""The cross-entropy of many probes, and its gradient, summed over blocks of rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_rasp.probes.axes import Axes
from jax_rasp.probes.lbfgs import Points, Totals
from jax_rasp.runtime.devices import active_devices, current_device, memory_to_use, place

# Logits in one call: few enough for a CPU's cache, or enough to keep an accelerator busy.
_LOGITS_ON_CPU, _LOGITS_ELSEWHERE = 2**21, 2**27
_MANY_CLASSES = 32

Shape = tuple[int, int, int, int, int]
"""Of all parameters: layer, seed, strength, label, and k with the bias. The first three number the
problems."""


class _Block(NamedTuple):
    features: Float[Array, "layer row k"]
    codes: Int[Array, " row"]
    shares: Float[Array, "seed row"]


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _add_block(
    totals: Totals, points: Points, block: _Block, live: Int[Array, " live"], shape: Shape
) -> Totals:
    """Add some rows' cross-entropy and its gradient, for the strengths numbered in `live`."""
    product = partial(jnp.einsum, precision="highest")
    logits = product("lsrck,lnk->lsrcn", points.reshape(shape)[:, :, live], block.features)
    is_label = jnp.arange(shape[3])[:, None] == block.codes
    shifted = logits - logits.max(axis=3, keepdims=True)
    odds = jnp.exp(shifted)
    total = odds.sum(axis=3, keepdims=True)
    shares = block.shares[:, None, None]
    losses = jnp.log(total) - jnp.where(is_label, shifted, 0).sum(axis=3, keepdims=True)
    errors = odds * (shares / total) - is_label * shares
    values = totals[0].reshape(shape[:3]).at[:, :, live].add((losses * shares).sum(axis=(3, 4)))
    gradient = product("lsrcn,lnk->lsrck", errors, block.features)
    gradients = totals[1].reshape(shape).at[:, :, live].add(gradient)
    return values.ravel(), gradients.reshape(points.shape)


class _FittedRows(NamedTuple):
    """Each seed's own rows, padded with rows that have no share."""

    features: Float[Array, "layer seed row k"]
    codes: Int[Array, "seed row"]
    shares: Float[Array, "seed row"]

    @classmethod
    def of(cls, block: _Block) -> "_FittedRows":
        features, codes, shares = map(np.asarray, block)
        rows = np.argsort(shares == 0, axis=1, kind="stable")[:, : (shares > 0).sum(axis=1).max()]
        own_shares = np.take_along_axis(shares, rows, axis=1)
        return cls(*place((features[:, rows], codes[rows], own_shares)))


def _label_sums(blocks: Sequence[_FittedRows], shape: Shape) -> Points:
    """Of each label's rows, by their shares: the part of the gradient that never changes."""
    sums = np.zeros(shape)
    for block in blocks:
        features, codes, shares = map(np.asarray, block)
        by_label = (np.arange(shape[3])[:, None] == codes[:, None]) * shares[:, None]
        sums += (by_label.astype(np.float64) @ features)[:, :, None]
    return place(sums.astype(np.float32).reshape(-1, shape[3] * shape[4]))


@partial(jax.jit, static_argnums=5, donate_argnums=0)
def _add_one_by_one(
    totals: Totals,
    points: Points,
    rows: _FittedRows,
    order: Int[Array, " problem"],
    count: int,
    shape: Shape,
) -> Totals:
    """As `_add_block`, for the first `count` problems of `order`, and for their fitted rows alone.
    The caller subtracts `_label_sums` from the gradient.

    A probe of many classes fills a CPU by itself, so nothing is gained by taking along those that
    have converged.
    """
    product = partial(jnp.matmul, precision="highest")

    def add(at: Array, totals: Totals) -> Totals:
        problem = order[at]
        layer, seed, _ = jnp.unravel_index(problem, shape[:3])
        x, codes, shares = rows.features[layer, seed], rows.codes[seed], rows.shares[seed]
        # With a column for each row, the softmax runs along whole vectors.
        logits = product(points[problem].reshape(shape[3:]), x.T)
        highest = logits.max(axis=0)
        odds = jnp.exp(logits - highest)
        total = odds.sum(axis=0)
        losses = jnp.log(total) + (highest - logits[codes, jnp.arange(len(x))])
        gradient = product(odds, x * (shares / total)[:, None])
        values, gradients = totals
        return values.at[problem].add(losses @ shares), gradients.at[problem].add(gradient.ravel())

    return jax.lax.fori_loop(0, count, add, totals)


def _blocks(
    x: Float[np.ndarray, "row layer width"],
    axes: Sequence[Axes],
    codes: np.ndarray,
    shares: np.ndarray,
    size: int,
) -> Iterator[_Block]:
    """Rows in the probes' coordinates, with a last column of ones for the bias.

    Each device gets a part of a block's rows.
    """
    for start in range(0, len(x), size):
        rows = np.minimum(np.arange(start, start + size), len(x) - 1)
        features = np.ones((len(axes), size, len(axes[0].variance) + 1), np.float32)
        for layer, own in enumerate(axes):
            features[layer, :, :-1] = own.project(x[rows, layer])
        real = np.arange(start, start + size) < len(x)
        yield _Block(place(features, 1), place(codes[rows], 0), place(shares[:, rows] * real, 1))


def row_adder(
    x: Float[np.ndarray, "row layer width"],
    axes: Sequence[Axes],
    codes: Int[np.ndarray, " row"],
    shares: Float[np.ndarray, "seed row"],
    shape: Shape,
    *,
    resident: bool,
) -> Callable[[Totals, Points, np.ndarray], Totals]:
    """A function that adds every row's loss and gradient, for the problems that are active."""
    layers, seeds, strengths, classes, features = shape
    devices, on_cpu = len(active_devices()), current_device().platform == "cpu"

    def blocks(logits_a_row: int) -> Iterator[_Block]:
        at_once = devices * (_LOGITS_ON_CPU if on_cpu else _LOGITS_ELSEWHERE)
        count = -(-len(x) // max(256, at_once // logits_a_row))
        return _blocks(x, axes, codes, shares, devices * -(-len(x) // (count * devices)))

    fits_for_each_seed = 4 * len(x) * layers * seeds * features <= memory_to_use()
    if resident and fits_for_each_seed and on_cpu and devices == 1 and classes >= _MANY_CLASSES:
        own_rows = [_FittedRows.of(block) for block in blocks(classes) if block.shares.any()]
        label_sums = _label_sums(own_rows, shape)

        def one_by_one(totals: Totals, points: Points, active: np.ndarray) -> Totals:
            for rows in own_rows:
                order, count = np.argsort(~active), active.sum()
                totals = _add_one_by_one(totals, points, rows, order, count, shape)
            return totals[0], totals[1] - label_sums

        return one_by_one

    stream = partial(blocks, layers * seeds * strengths * classes)
    kept = list(stream()) if resident else None

    def all_at_once(totals: Totals, points: Points, active: np.ndarray) -> Totals:
        # Strong penalties converge many times sooner, and then cost nothing.
        live = np.flatnonzero(active.reshape(shape[:3]).any(axis=(0, 1)))
        for block in kept or stream():
            totals = _add_block(totals, points, block, live, shape)
            if not resident:  # or the host would run ahead, and queue every block on the device
                jax.block_until_ready(totals)
        return totals

    return all_at_once
