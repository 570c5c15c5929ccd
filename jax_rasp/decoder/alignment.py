"""Swap a subspace between two inputs of a frozen decoder, and search for the best one to swap.

The search is that of Geiger et al., "Finding Alignments Between Interpretable Causal Variables and
Distributed Neural Representations": an orthonormal basis, trained by gradient.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jax_rasp.decoder.model import Residual
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.runtime.compiling import options_for_width
from jax_rasp.tasks.data import token_ids
from jax_rasp.tasks.pairs import Pairs
from jax_rasp.tasks.task import Rows
from stats.subspace import Basis

_PAIRS_A_STEP = 32
_PAIRS_A_CALL = 32
_RATE = 0.3  # Adam's step, as a share of the size of the basis's entries

_product = partial(jnp.matmul, precision="highest")


class _Swaps(NamedTuple):
    base: Residual
    shift: Residual
    """From the base to the source, and zero where nothing is swapped."""
    expected: Int[Array, "batch seq"]


@lru_cache(maxsize=2)  # a trained model and its untrained control share what is compiled
def _compiled(settings: Settings) -> tuple[Callable[..., Any], ...]:
    build = decoder_builder(settings)
    jit = partial(jax.jit, static_argnums=0, compiler_options=options_for_width(settings.width))

    def logits(layer: int, params: PyTree, swaps: _Swaps, projection: Array) -> Array:
        return build(params).logits_from(layer, swaps.base + _product(swaps.shift, projection))

    @jit
    def encode(layer: int, params: PyTree, ids: Array, swapped: Array, expected: Array) -> _Swaps:
        base, source = (build(params)(own).layers[layer] for own in ids)
        return _Swaps(base, (source - base) * swapped[..., None], expected)

    @jit
    def agree(layer: int, params: PyTree, swaps: _Swaps, projections: Array) -> Array:
        def one(projection: Array) -> Array:
            return logits(layer, params, swaps, projection).argmax(axis=-1) == swaps.expected

        return jax.lax.map(one, projections)

    @jit
    def search(
        layer: int,
        params: PyTree,
        data: tuple[_Swaps, Array],
        start: Array,
        rank: Array,
        order: Array,
    ) -> Float[Array, "width k"]:
        def loss(columns: Array, swaps: _Swaps, weights: Array) -> Array:
            # QR keeps the span of the leading columns, so one compiled search serves every rank.
            basis = jnp.linalg.qr(columns)[0] * (jnp.arange(columns.shape[1]) < rank)
            found = logits(layer, params, swaps, _product(basis, basis.T))
            errors = optax.softmax_cross_entropy_with_integer_labels(found, swaps.expected)
            return (errors * weights).mean()

        optimizer = optax.adam(optax.cosine_decay_schedule(_RATE / settings.width**0.5, len(order)))

        def step(carry: PyTree, numbers: Array) -> tuple[PyTree, None]:
            columns, state = carry
            gradient = jax.grad(loss)(columns, *jax.tree.map(lambda own: own[numbers], data))
            updates, state = optimizer.update(gradient, state)
            return (columns + updates, state), None

        columns = jax.lax.scan(step, (start, optimizer.init(start)), order)[0][0]
        return jnp.linalg.qr(columns)[0]

    return encode, agree, search


class Interchanges:
    """Some pairs at one block's output. The layers up to it run once, for any number of swaps."""

    def __init__(
        self, settings: Settings, params: PyTree, layer: int, rows: Rows, pairs: Pairs
    ) -> None:
        encode, agree, search = _compiled(settings)
        self._settings, self._pairs, params = settings, pairs, jax.device_put(params)
        self._agree, self._search = (partial(own, layer, params) for own in (agree, search))
        ids, expected = (token_ids(own, settings.vocab_size) for own in (rows, pairs.expected))
        count = len(pairs.base)
        self._calls = np.resize(np.arange(count), (-(-count // _PAIRS_A_CALL), _PAIRS_A_CALL))
        both = np.stack([pairs.base, pairs.source])
        self._swaps = [
            encode(layer, params, ids[both[:, own]], pairs.swapped[own], expected[own])
            for own in self._calls
        ]

    def agreement(self, bases: Sequence[Basis]) -> Bool[np.ndarray, "basis pair seq"]:
        """Where the model's likeliest token is the program's, with each subspace swapped."""
        projections = jnp.asarray(np.stack([basis.T @ basis for basis in bases]), jnp.float32)
        right = [self._agree(swaps, projections) for swaps in self._swaps]
        return np.concatenate(right, axis=1)[:, : len(self._pairs.base)]

    def search(self, ranks: Sequence[int], rng: np.random.Generator) -> list[Basis]:
        """A subspace of each rank. Tokens that should change and those that should not weigh
        the same in all, so that nothing is gained by breaking the model."""
        pairs, width = self._pairs, self._settings.width
        weights = sum(marked / max(marked.mean(), 1e-9) for marked in (pairs.changed, pairs.kept))
        swaps = jax.tree.map(lambda *parts: jnp.concatenate(parts), *self._swaps)
        data = swaps, jnp.asarray(np.asarray(weights)[self._calls.ravel()], jnp.float32)
        order = rng.integers(
            len(pairs.base), size=(self._settings.interchange_steps, _PAIRS_A_STEP)
        )
        start = (rng.normal(size=(width, max(ranks))) / width**0.5).astype(np.float32)
        found = {rank: self._search(data, start, rank, order) for rank in ranks}
        return [np.asarray(columns, np.float64).T[:rank] for rank, columns in found.items()]
