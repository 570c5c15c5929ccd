"""Position encodings that act inside attention, and depend only on distances."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_rasp.decoder.precision import Heads

_ROTARY_BASE = 10_000.0


def rotated(x: Heads) -> Heads:
    """At position t, coordinates i and i + d/2 turn together by the angle t × base^(−2i/d).

    From Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding".
    """
    seq, half = x.shape[2], x.shape[3] // 2
    angles = jnp.arange(seq)[:, None] * _ROTARY_BASE ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    turned = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(turned, axis=3).astype(x.dtype)


def distance_penalties(heads: int, seq: int) -> Float[Array, "head query key"]:
    """Head h of n, counting from 1, loses 2^(−8h/n) for each token between query and key.

    From Press et al., "Train Short, Test Long: Attention with Linear Biases Enables Input Length
    Extrapolation".
    """
    slopes = 2.0 ** (-8 * jnp.arange(1, heads + 1) / heads)
    return slopes[:, None, None] * (jnp.arange(seq)[:, None] - jnp.arange(seq))
