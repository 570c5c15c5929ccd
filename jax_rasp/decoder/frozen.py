"""A decoder with fixed weights: read its residual stream, or erase from it and score the output."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jax_rasp.decoder.evaluate import all_right
from jax_rasp.decoder.model import Residual
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.tasks.data import Batch, fixed_batches, is_scored
from jax_rasp.tasks.task import Rows
from stats.erasure import Eraser


class Erasure(NamedTuple):
    eraser: Eraser
    everywhere: bool = False
    """Whether it applies to the prompt too, or only to the output positions."""


class Frozen(Protocol):
    """What probing and erasure need of a model. `FrozenDecoder` documents the methods."""

    layers: Sequence[int]
    """The blocks under study."""

    def activations(self, rows: Rows) -> Float[np.ndarray, "token layer width"]: ...

    def matches(
        self, rows: Rows, layer: int, erasures: Sequence[Erasure]
    ) -> Bool[np.ndarray, "erasure batch"]: ...


class _Affine(NamedTuple):
    """An erasure in one shape for every rank, so that a new subspace compiles nothing."""

    removed: Float[np.ndarray, "width width"]
    mean: Float[np.ndarray, " width"]
    everywhere: np.bool_


def _affine(erasure: Erasure) -> _Affine:
    eraser = erasure.eraser
    removed = (eraser.read.T @ eraser.write).astype(np.float32)
    return _Affine(removed, eraser.mean.astype(np.float32), np.bool_(erasure.everywhere))


@lru_cache(maxsize=4)  # a trained model and its untrained control share what is compiled
def _compiled(settings: Settings) -> tuple[Callable[..., Any], Callable[..., Any]]:
    build = decoder_builder(settings)

    @jax.jit
    def stream(params: PyTree, batch: Batch) -> list[Residual]:
        forward = build(params)(jnp.asarray(batch.inputs), jnp.asarray(batch.positions))
        return [forward.embedding, *forward.layers]

    @partial(jax.jit, static_argnums=0)
    def finish(layer: int, params: PyTree, batch: Batch, x: Residual, edit: _Affine) -> Array:
        part = jnp.matmul(x - edit.mean, edit.removed, precision="highest")
        x = jnp.where((batch.scored | edit.everywhere)[..., None], x - part, x)
        return all_right(build(params).logits_from(layer, x), batch)

    return stream, finish


class FrozenDecoder:
    def __init__(self, settings: Settings, params: PyTree) -> None:
        self._settings, self._params = settings, jax.device_put(params)
        self.layers: Sequence[int] = range(settings.depth)
        self._stream, self._finish = _compiled(settings)

    def activations(self, rows: Rows) -> Float[np.ndarray, "token layer width"]:
        """At every output position, row by row. The embedding comes first, then each block."""
        settings = self._settings
        owner = is_scored(rows).nonzero()[0]
        found = np.empty((len(owner), settings.depth + 1, settings.width), np.float32)
        for numbers, batch in fixed_batches(rows, settings):
            stream = np.stack(self._stream(self._params, batch), axis=2)
            found[np.isin(owner, numbers)] = stream[batch.scored]
        return found

    def matches(
        self, rows: Rows, layer: int, erasures: Sequence[Erasure]
    ) -> Bool[np.ndarray, "erasure batch"]:
        """Whether each whole output is right under each erasure from the output of `layer`.

        The layers up to that one run once, whatever the number of erasures.
        """
        edits = jax.device_put([_affine(erasure) for erasure in erasures])
        right = np.empty((len(edits), len(rows)), dtype=bool)
        for numbers, batch in fixed_batches(rows, self._settings):
            batch = jax.device_put(batch)
            x = self._stream(self._params, batch)[layer + 1]
            results = [self._finish(layer, self._params, batch, x, edit) for edit in edits]
            right[:, numbers] = np.stack(results)[:, : len(numbers)]
        return right
