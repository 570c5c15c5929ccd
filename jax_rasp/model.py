"""A pre-norm decoder with learned positions, whose residual stream can be read and edited."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jax_rasp.settings import Settings

EMBEDDING = -1  # the layer number of the embedding; 0 is the first block's output

Residual = Float[Array, "batch seq width"]
Edit = Callable[[int, Residual], Residual]


class Forward(NamedTuple):
    logits: Float[Array, "batch seq vocab"]
    embedding: Residual
    layers: Float[Array, "layer batch seq width"]


class Block(nnx.Module):
    def __init__(self, settings: Settings, *, rngs: nnx.Rngs) -> None:
        width, hidden = settings.width, settings.mlp_ratio * settings.width
        reading = nnx.initializers.normal(0.02)
        writing = nnx.initializers.normal(0.02 / (2 * settings.depth) ** 0.5)
        self.heads = settings.heads
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, kernel_init=reading, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, kernel_init=writing, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp_in = nnx.Linear(width, hidden, kernel_init=reading, rngs=rngs)
        self.mlp_out = nnx.Linear(hidden, width, kernel_init=writing, rngs=rngs)

    def __call__(self, x: Residual) -> Residual:
        batch, seq, width = x.shape
        # Rows of one matrix: XLA's CPU products are faster without a batch axis.
        rows = x.reshape(batch * seq, width)
        qkv = self.qkv(self.attention_norm(rows)).reshape(batch, seq, 3, self.heads, -1)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        scores = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(seq, dtype=bool), scores, -jnp.inf))
        rows += self.attention_out((weights @ value).swapaxes(1, 2).reshape(rows.shape))
        rows += self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(rows))))
        return rows.reshape(x.shape)


class Decoder(nnx.Module):
    def __init__(self, settings: Settings, *, rngs: nnx.Rngs) -> None:
        normal, width = nnx.initializers.normal, settings.width
        self.tokens = nnx.Embed(
            settings.vocab_size, width, embedding_init=normal(settings.token_init), rngs=rngs
        )
        self.positions = nnx.Embed(
            settings.positions, width, embedding_init=normal(settings.position_init), rngs=rngs
        )
        self.blocks = nnx.List([Block(settings, rngs=rngs) for _ in range(settings.depth)])
        self.final_norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, settings.vocab_size, kernel_init=normal(0.02), rngs=rngs)

    def __call__(
        self,
        ids: Int[Array, "batch seq"],
        positions: Int[Array, "batch seq"] | None = None,
        *,
        edit: Edit | None = None,
    ) -> Forward:
        """`edit(layer, residual)` replaces the embedding and then each block's output."""
        if positions is None:
            positions = jnp.arange(ids.shape[1])
        edit = edit or (lambda layer, residual: residual)
        stream = [edit(EMBEDDING, self.tokens(ids) + self.positions(positions))]
        for layer, block in enumerate(self.blocks):
            stream.append(edit(layer, block(stream[-1])))
        rows = stream[-1].reshape(ids.size, -1)
        logits = self.head(self.final_norm(rows)).reshape(*ids.shape, -1)
        return Forward(logits, stream[0], jnp.stack(stream[1:]))
