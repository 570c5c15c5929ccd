"""A decoder with fixed weights, whose residual stream is read, edited and searched."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jax_rasp.decoder.model import Residual
from jax_rasp.decoder.precision import float32_products
from jax_rasp.decoder.settings import DecoderConfig
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.runtime.threads import two_at_a_time
from stats.edits import EMBEDDING, Edit, Site
from stats.errors import InputError
from stats.inputs import Inputs, Scores, Search, TextNumbers
from stats.subspace import Basis

# Texts run in a few shapes, since each shape is compiled.
_LENGTH_STEP = 32
_TEXTS_A_CALL = 16
_SHORT_TEXTS_A_CALL = 64  # with fewer, starting a call costs more than its work
_TOKENS_STEP = 64

Mask = Bool[Array | np.ndarray, "batch seq"]

_product = partial(jnp.matmul, precision="highest")


class _Padded(NamedTuple):
    ids: Int[np.ndarray, "batch seq"]
    marked: Mask
    answering: Mask
    expected: Int[np.ndarray, "batch seq"]


def _pad(inputs: Inputs, texts: TextNumbers, shape: tuple[int, int]) -> _Padded:
    ids, expected = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    marked, answering = np.zeros(shape, bool), np.zeros(shape, bool)
    for row, text in enumerate(texts):
        ids[row, : len(inputs.ids[text])] = inputs.ids[text]
        marked[row, inputs.marks[text]] = True
        answering[row, inputs.answering(text)] = True
        expected[row, inputs.answering(text)] = inputs.answers[text]
    return _Padded(ids, marked, answering, expected)


def _scatter(
    values: Float[np.ndarray, " token *width"], mask: Mask
) -> Float[Array, "batch seq ..."]:
    spread = np.zeros((*mask.shape, *values.shape[1:]), np.float32)
    spread[mask] = values
    return jax.device_put(spread)


def _packed(
    is_real: Bool[np.ndarray, "step text seq"], is_scored: Bool[np.ndarray, "step text seq"]
) -> tuple[Int[np.ndarray, "step token"], int]:
    """Each step's slots, with the scored tokens first and then the other real ones. Also how many
    of them include all the scored ones."""

    def enough_for(mask: Bool[np.ndarray, "step text seq"]) -> int:
        most = max(1, int(mask.sum(axis=(1, 2)).max()))
        return most + -most % _TOKENS_STEP

    urgency = (is_real.astype(int) + is_scored).reshape(len(is_real), -1)
    slots = np.argsort(-urgency, axis=1, kind="stable")
    return slots[:, : enough_for(is_real)], enough_for(is_scored)


def apply_edit(
    x: Residual,
    marked: Mask,
    projection: Float[Array, "width width"],
    toward: Float[Array, "*position width"],
    shift: Float[Array, "*position width"] | float = 0.0,
) -> Residual:
    """x + (toward − x) readᵀ write + shift, where `marked`. `projection` is readᵀ write, which has
    one shape for every rank, so that a new subspace compiles nothing."""
    return jnp.where(marked[..., None], x + _product(toward - x, projection) + shift, x)


class Pass(NamedTuple):
    """All that a decoder computes on one sequence."""

    logits: Float[np.ndarray, "seq vocab"]
    embedding: Float[np.ndarray, "seq width"]
    layers: Float[np.ndarray, "layer seq width"]
    """The residual stream after each block."""
    attention: Float[np.ndarray, "layer head query key"]


class _Compiled(NamedTuple):
    whole_pass: Callable[..., tuple[Array, Array, Array]]
    stream: Callable[..., list[Residual]]
    score: Callable[..., tuple[Array, Array]]
    search: Callable[..., Array]


@lru_cache(maxsize=4)  # a trained model and its untrained control share what is compiled
def _compile(config: DecoderConfig) -> _Compiled:
    build = decoder_builder(config)

    def stream(params: PyTree, ids: Array) -> list[Residual]:
        with float32_products():
            forward = build(params)(ids)
        return [forward.embedding, *forward.layers]

    def whole_pass(
        layer: int, params: PyTree, ids: Array, marked: Array, edit: Any
    ) -> tuple[Array, Array, Array]:
        def edited(after: int, x: Residual) -> Residual:
            return apply_edit(x, marked, *edit) if after == layer else x

        with float32_products():
            model = build(params)
            stream, attention = [edited(EMBEDDING, model.embed(ids))], []
            for number, block in enumerate(model.blocks):
                attention.append(block.attention(stream[-1]))
                stream.append(edited(number, block(stream[-1])))
            logits = model.logits_from(config.depth - 1, stream[-1])
        return logits[0], jnp.concatenate(stream), jnp.concatenate(attention)

    def finish(layer: int, params: PyTree, x: Residual, expected: Array) -> tuple[Array, Array]:
        with float32_products():
            logits = build(params).logits_from(layer, x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, expected)
        return logits.argmax(axis=-1) == expected, -losses

    def score(layer: int, params: PyTree, x: Residual, texts: Any, edit: Any) -> Any:
        return finish(layer, params, apply_edit(x, texts.marked, *edit), texts.expected)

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
            rows = apply_edit(x, texts.marked, _product(basis, basis.T), source)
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

        def step(carry: PyTree, drawn: tuple[Array, Array]) -> tuple[PyTree, None]:
            columns, state = carry
            with float32_products():  # the gradient of QR has products of its own
                gradient = jax.grad(loss)(columns, *drawn)
            updates, state = optimizer.update(gradient, state)
            return (columns + updates, state), None

        (columns, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), (batches, tokens))
        return jnp.linalg.qr(_product(within, columns))[0]

    return _Compiled(
        jax.jit(whole_pass, static_argnums=0),
        jax.jit(stream),
        jax.jit(score, static_argnums=0),
        jax.jit(search, static_argnums=(0, 1, 2)),
    )


class FrozenDecoder:
    """Its sites are the embedding and each block's output."""

    def __init__(self, config: DecoderConfig, params: PyTree) -> None:
        self._config, self._params = config, jax.device_put(params)
        self._compiled = _compile(config)

    def _require_site(self, site: Site) -> None:
        if site.part != "block" or site.layer >= self._config.depth:
            raise InputError(
                f"This decoder has the part block in layers −1 to {self._config.depth - 1}, "
                f"and not {site}."
            )

    def _batches(self, inputs: Inputs) -> Iterator[tuple[np.ndarray, _Padded, dict[int, Residual]]]:
        """Some texts' numbers, their tokens, and their clean residual stream by layer."""
        lengths = np.array([len(ids) for ids in inputs.ids])
        if len(inputs.prefix) or inputs.foils or lengths.max() > self._config.positions:
            raise InputError(
                f"This decoder takes no prefix or foils, and up to {self._config.positions} tokens."
            )
        widths = np.minimum(lengths + -lengths % _LENGTH_STEP, self._config.positions)
        for width in np.unique(widths):
            members = np.flatnonzero(widths == width)
            is_many_short = width <= _LENGTH_STEP and len(members) >= 4 * _SHORT_TEXTS_A_CALL
            count = _SHORT_TEXTS_A_CALL if is_many_short else _TEXTS_A_CALL
            for start in range(0, len(members), count):
                texts = members[start : start + count]
                padded = _pad(inputs, texts, (count, width))
                stream = self._compiled.stream(self._params, padded.ids)
                yield texts, padded, dict(enumerate(stream, start=EMBEDDING))

    def read(
        self, inputs: Inputs, sites: Sequence[Site]
    ) -> dict[Site, Float[np.ndarray, "mark width"]]:
        """The activations at the marks."""
        for site in sites:
            self._require_site(site)
        shape = (inputs.mark_starts[-1], self._config.width)
        found = {site: np.empty(shape, np.float32) for site in sites}
        for texts, padded, stream in self._batches(inputs):
            marks = inputs.marks_of(texts)
            for site, activations in found.items():
                activations[marks] = np.asarray(stream[site.layer])[padded.marked]
        return found

    def _projection(self, edit: Edit) -> Float[Array, "width width"]:
        width = self._config.width
        if edit.read is not None and edit.write is not None:
            matrix = edit.read.T @ edit.write
        else:
            matrix = np.zeros((width, width)) if edit.toward is None else np.eye(width)
        return jax.device_put(matrix.astype(np.float32))

    def run(self, inputs: Inputs, edits: Sequence[Edit]) -> Scores:
        """Score the answers under each edit. The layers below an edit run once for all."""
        for edit in edits:
            self._require_site(edit.site)
            edit.require_fit(inputs.mark_starts[-1], self._config.width)
        projections = [self._projection(edit) for edit in edits]
        # Edits often share their vectors, which are then laid out once.
        vectors = {id(each): each for edit in edits for each in (edit.toward, edit.shift)}
        for_all_marks = {
            key: jnp.zeros(self._config.width) if each is None else jnp.asarray(each, jnp.float32)
            for key, each in vectors.items()
            if each is None or each.ndim == 1
        }
        shape = (len(edits), inputs.answer_starts[-1])
        found = Scores(np.empty(shape, bool), np.empty(shape, np.float32))
        for texts, padded, stream in self._batches(inputs):
            marks, on_device = inputs.marks_of(texts), jax.device_put(padded)
            laid_out = for_all_marks | {
                key: _scatter(each[marks], padded.marked)
                for key, each in vectors.items()
                if each is not None and each.ndim == 2
            }
            calls = [
                partial(
                    self._compiled.score,
                    edit.site.layer,
                    self._params,
                    stream[edit.site.layer],
                    on_device,
                    (projection, laid_out[id(edit.toward)], laid_out[id(edit.shift)]),
                )
                for edit, projection in zip(edits, projections, strict=True)
            ]
            results = list(two_at_a_time(lambda call: jax.device_get(call()), calls))
            for table, values in zip(found, zip(*results, strict=True), strict=True):
                table[:, inputs.answers_of(texts)] = np.stack(values)[:, padded.answering]
        return found

    def whole_pass(self, ids: Sequence[int], marks: Sequence[int], edit: Edit) -> Pass:
        """One sequence, with `edit` applied at the positions `marks`."""
        self._require_site(edit.site)
        edit.require_fit(len(marks), self._config.width)
        length = len(ids)
        padded = np.zeros((1, length + -length % _LENGTH_STEP), np.int32)
        padded = padded[:, : self._config.positions]
        padded[0, :length] = ids
        marked = np.isin(np.arange(padded.shape[1]), marks)[None]
        toward, shift = np.zeros((2, *padded.shape, self._config.width), np.float32)
        toward[0, marks] = 0 if edit.toward is None else edit.toward
        shift[0, marks] = 0 if edit.shift is None else edit.shift
        found = self._compiled.whole_pass(
            edit.site.layer, self._params, padded, marked, (self._projection(edit), toward, shift)
        )
        logits, stream, attention = map(np.array, found)
        return Pass(
            logits[:length],
            stream[0, :length],
            stream[1:, :length],
            attention[:, :, :length, :length],
        )

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """A subspace of each rank. The layers up to the site run once for all."""
        lengths = np.array([len(ids) for ids in inputs.ids])
        padded = _pad(inputs, range(len(inputs)), (len(inputs), lengths.max()))
        base = self.read(inputs.marked_everywhere(), [search.site])[search.site]
        is_real = np.arange(lengths.max()) < lengths[:, None]
        data = (
            _scatter(base, is_real),
            _scatter(search.source, padded.marked),
            jax.device_put(padded),
            _scatter(search.weights, padded.answering),
        )
        within, start = search.within.astype(np.float32), search.start.astype(np.float32)
        tokens, scored = _packed(is_real[search.batches], np.asarray(data[3])[search.batches] != 0)
        run = partial(self._compiled.search, search.site.layer, search.rate, scored, self._params)
        found = {rank: run(data, within, start, rank, search.batches, tokens) for rank in ranks}
        return [np.asarray(columns, np.float64).T[:rank] for rank, columns in found.items()]
