"""The compiled passes of a decoder with fixed weights: clean, edited, and a search's steps."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jax_rasp.decoder.model import Decoder, Residual
from jax_rasp.decoder.precision import float32_products
from jax_rasp.decoder.settings import DecoderConfig
from jax_rasp.decoder.train import decoder_builder
from stats.edits import EMBEDDING
from stats.inputs import NO_TOKEN

Mask = Bool[Array | np.ndarray, "batch seq"]
_product = partial(jnp.matmul, precision="highest")


class Padded(NamedTuple):
    ids: Int[np.ndarray, "batch seq"]
    marked: Mask
    answering: Mask
    expected: Int[np.ndarray, "batch seq"]
    foils: Int[np.ndarray, "batch seq"] | None
    members: Int[np.ndarray, "batch seq side member"] | None = None
    """If some answers or foils are sets."""
    options: Int[np.ndarray, " option"] | None = None


class LaidOut(NamedTuple):
    """An edit in the shape of a batch."""

    marked: Mask
    projection: Float[Array, "width width"]
    """readᵀ write, which has one shape for every rank, so that a new subspace compiles nothing."""
    toward: Float[Array, "*position width"]
    shift: Float[Array, "*position width"] | float = 0.0


def apply_edit(x: Residual, edit: LaidOut) -> Residual:
    changed = x + _product(edit.toward - x, edit.projection) + edit.shift
    return jnp.where(edit.marked[..., None], changed, x)


def _edited_stream(
    model: Decoder, start: int, x: Residual, layers: Sequence[int], edits: Sequence[LaidOut]
) -> list[Residual]:
    """From `x`, the clean output of layer `start`, to the last block's. Each edit has a layer."""
    stream = []
    for layer in range(start, len(model.blocks)):
        x = model.blocks[layer](x) if layer > start else x
        for edit in [edit for at, edit in zip(layers, edits, strict=True) if at == layer]:
            x = apply_edit(x, edit)
        stream.append(x)
    return stream


def scores(logits: Float[Array, "batch seq vocab"], texts: Padded) -> tuple[Array, ...]:
    """Each expected token's log-probability, less its foil's; the likeliest token, if there are no
    foils; and the log-probabilities of any options, or with foils their logits."""

    def of(tokens: Any, side: int) -> Float[Array, "batch seq"]:
        if texts.members is None:
            return jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
        members = texts.members[:, :, side]
        own = jnp.take_along_axis(logits, members, axis=-1)
        return jax.nn.logsumexp(jnp.where(members == NO_TOKEN, -jnp.inf, own), axis=-1)

    options = logits[..., :0] if texts.options is None else logits[..., texts.options]
    if texts.foils is not None:
        return of(texts.expected, 0) - of(texts.foils, 1), jnp.asarray(texts.expected), options
    total = jax.nn.logsumexp(logits, axis=-1)
    return of(texts.expected, 0) - total, logits.argmax(axis=-1), options - total[..., None]


class Passes(NamedTuple):
    """The first argument of each names layers, and each value of it is compiled."""

    stream: Callable[..., list[Residual]]
    score: Callable[..., tuple[Array, ...]]
    grad: Callable[..., list[Residual]]
    whole_pass: Callable[..., tuple[Array, Array, Array]]
    search: Callable[..., Array]


@lru_cache(maxsize=4)  # a trained model and its untrained control share what is compiled
def compile_passes(config: DecoderConfig) -> Passes:
    build, last = decoder_builder(config), config.depth - 1

    def stream(
        layers: Sequence[int], top: int, params: PyTree, ids: Array, edits: Sequence[LaidOut]
    ) -> list[Residual]:
        """Up to the layer `top`. The compiler leaves out those above it."""
        with float32_products():
            model = build(params)
            found = _edited_stream(model, EMBEDDING, model.embed(ids), layers, edits)
        return found[: top - EMBEDDING + 1]

    def score(
        layers: Sequence[int], params: PyTree, x: Residual, texts: Padded, edits: Sequence[LaidOut]
    ) -> tuple[Array, ...]:
        """`x` is the clean stream at the lowest of the layers, or else the last."""
        with float32_products():
            model = build(params)
            x = _edited_stream(model, min(layers, default=last), x, layers, edits)[-1]
            return scores(model.logits_from(last, x), texts)

    def grad(
        layers: Sequence[int], params: PyTree, x: Residual, texts: Padded, edits: Sequence[LaidOut]
    ) -> list[Residual]:
        def total(nudges: list[Residual]) -> Array:
            pairs = zip(edits, nudges, strict=True)
            nudged = [edit._replace(shift=edit.shift + nudge) for edit, nudge in pairs]
            return jnp.where(texts.answering, score(layers, params, x, texts, nudged)[0], 0).sum()

        with float32_products():
            return jax.grad(total)([jnp.zeros_like(x) for _ in edits])

    def whole_pass(
        layers: Sequence[int], params: PyTree, ids: Array, edits: Sequence[LaidOut]
    ) -> tuple[Array, Array, Array]:
        with float32_products():
            model, found = build(params), stream(layers, last, params, ids, edits)
            attention = [block.attention(x) for block, x in zip(model.blocks, found, strict=False)]
            logits = model.logits_from(last, found[-1])
        return logits[0], jnp.concatenate(found), jnp.concatenate(attention)

    def search(
        layer: int,
        rate: float,
        scored: int,
        params: PyTree,
        data: Any,
        within: Array,
        start: Array,
        rank: int,
        batches: Int[Array, "step text"],
        tokens: Int[Array, "step token"],
    ) -> Float[Array, "width k"]:
        """`tokens` has the slots of each step's batch that may hold a real token. The others exist
        only in attention. Only the first `scored` of them can count in the loss."""

        def loss(columns: Array, numbers: Array, slots: Array) -> Array:
            # QR keeps the span of the leading columns, so one compiled search serves every rank.
            is_leading = jnp.arange(columns.shape[1]) < rank
            basis = jnp.linalg.qr(_product(within, columns))[0] * is_leading
            model, seq = build(params), data[0].shape[1]
            blocks = list(model.blocks)[layer + 1 :]
            slots = slots if blocks else slots[:scored]
            x, source, texts, weights = jax.tree.map(
                lambda array: array[numbers[slots // seq], slots % seq], data
            )
            rows = apply_edit(x, LaidOut(texts.marked, _product(basis, basis.T), source))
            for block in blocks:
                padded = jnp.zeros((len(numbers) * seq, 3 * config.width))
                padded = padded.at[slots].set(block.projected(rows), unique_indices=True)
                if block is blocks[-1]:
                    rows, slots = rows[:scored], slots[:scored]
                fetched = block.mixed(padded, seq).at[slots].get(unique_indices=True)
                rows = block.after_mlp(rows + block.attention_out(fetched))
            logits, expected = model.head(model.final_norm(rows)), texts.expected[:scored]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, expected)
            return (losses * weights[:scored]).sum() / len(numbers)

        optimizer = optax.adam(optax.cosine_decay_schedule(rate, len(batches)))

        def step(carry: PyTree, drawn: tuple[Array, ...]) -> tuple[PyTree, None]:
            columns, state = carry
            with float32_products():  # the gradient of QR has products of its own
                gradient = jax.grad(loss)(columns, *drawn)
            updates, state = optimizer.update(gradient, state)
            return (columns + updates, state), None

        (columns, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), (batches, tokens))
        return jnp.linalg.qr(_product(within, columns))[0]

    return Passes(
        jax.jit(stream, static_argnums=(0, 1)),
        jax.jit(score, static_argnums=0),
        jax.jit(grad, static_argnums=0),
        jax.jit(whole_pass, static_argnums=0),
        jax.jit(search, static_argnums=(0, 1, 2)),
    )
