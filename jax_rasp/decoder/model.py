"""A pre-norm decoder."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jax_rasp.decoder.positions import distance_penalties, rotated
from jax_rasp.decoder.precision import FULL, Heads, Precision, fused_attention
from jax_rasp.decoder.settings import DecoderConfig

Residual = Float[Array, "batch seq width"]


class Forward(NamedTuple):
    logits: Float[Array, "batch seq vocab"]
    embedding: Residual
    layers: Float[Array, "layer batch seq width"]


Scores = Float[Array, "batch head query key"]


def stick_breaking_weights(scores: Scores) -> Scores:
    """Going back from the query, each earlier key takes a share sigmoid(score) of what is left.

    From Tan et al., "Scaling Stick-Breaking Attention: An Efficient Implementation and In-depth
    Study". The most recent match wins at any distance, and with no match a head writes nothing.
    """
    seq = scores.shape[-1]
    earlier = jnp.tri(seq, k=-1, dtype=bool)
    taken = jnp.where(earlier, jax.nn.softplus(scores), 0).reshape(-1, seq)
    # A product with a triangle sums from the key onward, and is faster than cumsum on a CPU.
    onward = jnp.matmul(taken, jnp.tri(seq), precision="highest").reshape(scores.shape)
    return jnp.exp(jnp.where(earlier, scores - onward, -jnp.inf))


def softmax_weights(scores: Scores) -> Scores:
    return jax.nn.softmax(jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -jnp.inf))


class Block(nnx.Module):
    def __init__(
        self, config: DecoderConfig, *, rngs: nnx.Rngs, precision: Precision = FULL
    ) -> None:
        width, hidden = config.width, config.mlp_ratio * config.width
        reading = nnx.initializers.normal(0.02)
        writing = nnx.initializers.normal(0.02 / (2 * config.depth) ** 0.5)
        linear = partial(nnx.Linear, dtype=precision.dtype, rngs=rngs)
        self.fused = precision.fused
        self.heads, self.length_scaling = config.heads, config.length_scaling
        self.matching_head, self.position_encoding = config.matching_head, config.position_encoding
        self.weigh = stick_breaking_weights if config.stick_breaking else softmax_weights
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv = linear(width, 3 * width, kernel_init=reading)
        self.attention_out = linear(width, width, kernel_init=writing)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp_in = linear(width, hidden, kernel_init=reading)
        self.mlp_out = linear(hidden, width, kernel_init=writing)

    def projected(self, rows: Float[Array, "row width"]) -> Float[Array, "row qkv"]:
        """Each token's queries, keys and values, side by side."""
        return self.qkv(self.attention_norm(rows))

    def _heads(self, projected: Float[Array, "row qkv"], seq: int) -> tuple[Heads, Heads, Heads]:
        qkv = projected.reshape(len(projected) // seq, seq, 3, self.heads, -1)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        if self.matching_head:  # so that like attends to like, also in pairs never trained on
            key = key.at[:, 0].set(query[:, 0])
        if self.length_scaling:  # keeps attention as sharp among many keys as among few
            query *= jnp.log(jnp.arange(seq) + 2.0)[:, None]
        if self.position_encoding == "rope":
            query, key = rotated(query), rotated(key)
        return query, key, value

    def _weights(self, query: Heads, key: Heads) -> Scores:
        scores = jnp.matmul(query, key.swapaxes(-1, -2), preferred_element_type=jnp.float32)
        scores /= query.shape[-1] ** 0.5
        if self.position_encoding == "alibi":
            scores -= distance_penalties(self.heads, scores.shape[-1])
        return self.weigh(scores)

    def attention(self, x: Residual) -> Scores:
        """The weight that each query gives each key, when the block's input is `x`."""
        query, key, _ = self._heads(self.projected(x.reshape(-1, x.shape[2])), x.shape[1])
        return self._weights(query, key)

    def mixed(self, projected: Float[Array, "row qkv"], seq: int) -> Float[Array, "row width"]:
        """What the heads fetch, for sequences of `seq` rows each."""
        query, key, value = self._heads(projected, seq)
        if self.fused:
            mixed = fused_attention(query, key, value, self.fused)
        else:
            mixed = self._weights(query, key).astype(value.dtype) @ value
        return mixed.swapaxes(1, 2).reshape(len(projected), -1)

    def after_mlp(self, rows: Float[Array, "row width"]) -> Float[Array, "row width"]:
        return rows + self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(rows))))

    def __call__(self, x: Residual) -> Residual:
        rows = x.reshape(-1, x.shape[2])  # XLA's CPU products are faster without a batch axis
        rows += self.attention_out(self.mixed(self.projected(rows), x.shape[1]))
        return self.after_mlp(rows).reshape(x.shape)


def spread_out(vectors: Float[Array, "token width"]) -> Float[Array, "token width"]:
    """Vectors of one length, pushed apart so that no two are nearly alike or opposite."""

    def unit(rows: Array) -> Array:
        return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)

    def push(_: int, rows: Array) -> Array:
        force = (rows @ rows.T - jnp.eye(len(rows))) ** 5 @ rows
        return unit(rows - 0.05 * force / (jnp.linalg.norm(force, axis=1).max() + 1e-30))

    size = jnp.linalg.norm(vectors, axis=1).mean()
    return size * jax.lax.fori_loop(0, 200, push, unit(vectors))


class Decoder(nnx.Module):
    def __init__(
        self, config: DecoderConfig, *, rngs: nnx.Rngs, precision: Precision = FULL
    ) -> None:
        normal, width = nnx.initializers.normal, config.width
        self.tokens = nnx.Embed(
            config.vocab_size, width, embedding_init=normal(config.token_init), rngs=rngs
        )
        if config.spread_tokens:
            self.tokens.embedding[...] = spread_out(self.tokens.embedding[...])
        # Drawn in any case, so that one seed gives every encoding the same other weights.
        table = nnx.Embed(
            config.positions, width, embedding_init=normal(config.position_init), rngs=rngs
        )
        self.positions = table if config.position_encoding == "learned" else None
        self.blocks = nnx.List(
            [Block(config, rngs=rngs, precision=precision) for _ in range(config.depth)]
        )
        self.final_norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, config.vocab_size, kernel_init=normal(0.02), rngs=rngs)

    def embed(
        self, ids: Int[Array, "batch seq"], positions: Int[Array, "batch seq"] | None = None
    ) -> Residual:
        """`positions` index the learned table. The other encodings see only distances."""
        if self.positions is None:
            return self.tokens(ids)
        if positions is None:
            positions = jnp.arange(ids.shape[1])
        return self.tokens(ids) + self.positions(positions)

    def __call__(
        self,
        ids: Int[Array, "batch seq"],
        positions: Int[Array, "batch seq"] | None = None,
    ) -> Forward:
        stream = [self.embed(ids, positions)]
        for block in self.blocks:
            stream.append(block(stream[-1]))
        logits = self.logits_from(len(self.blocks) - 1, stream[-1])
        return Forward(logits, stream[0], jnp.stack(stream[1:]))

    def logits_from(self, layer: int, x: Residual) -> Float[Array, "batch seq vocab"]:
        """Finish a forward pass, given the output of `layer`."""
        for block in list(self.blocks)[layer + 1 :]:
            x = block(x)
        return self.head(self.final_norm(x.reshape(-1, x.shape[-1]))).reshape(*x.shape[:2], -1)
