"""A layout becomes the weights of our decoder, under a random rotation."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jax_rasp.compiler.layout import StreamLayout
from jax_rasp.compiler.variables import Head, Linear, Steps, Variable
from stats.subspace import Basis

Params = dict[str, Any]
Matrix = Float[np.ndarray, "row column"]

# The length of a variable in the residual stream. The stream's variance is then far below the
# layer norm's epsilon, so that the norm divides by a constant and is linear.
UNIT = 2.0**-16
NORM_EPSILON = 1e-6
# A test is the difference of two GELUs, which rises from 0 to 1 between about −1/4 and 1/4. A
# sharper step would leave a search for a subspace no gradient to follow.
_SLOPE, _OFFSET = 48.0, 12.0
_LOGIT = 12.0


class Compiled:
    """`seed` chooses the rotation."""

    def __init__(self, layout: StreamLayout, seed: int) -> None:
        self._layout, self._config = layout, layout.config
        rng, width = np.random.default_rng(seed), self._config.width
        # Orthogonal to the all-ones direction, so that every activation has a mean of zero.
        columns = np.column_stack([np.ones(width), rng.normal(size=(width, layout.size))])
        self._directions = np.linalg.qr(columns)[0].T[1:]

    def _directions_of(self, variable: Variable) -> Basis:
        return self._directions[self._layout.coordinates[variable]]

    def subspace(self, name: str) -> Basis:
        """A direction for each value of a named variable, in rising order of the values."""
        return self._directions_of(self._layout.graph.named[name])

    def _reading(self, features: Linear) -> Matrix:
        kernel = np.zeros((self._config.width, len(features)))
        for variable, weights in features.weights.items():
            kernel += self._directions_of(variable).T @ weights
        return kernel

    def _attention(self, time: int) -> Params:
        width, heads = self._config.width, self._config.heads
        size = width // heads
        kernel, bias = np.zeros((width, 3, heads, size)), np.zeros((3, heads, size))
        out = np.zeros((heads, size, width))
        for number, variable in enumerate(self._layout.written_at(time)):
            head = variable.source
            assert isinstance(head, Head)
            for part, features in enumerate((head.queries, head.keys, head.values)):
                kernel[:, part, number, : len(features)] = self._reading(features)
                bias[part, number, : len(features)] = features.bias
            out[number, : len(variable)] = self._directions_of(variable)
        # The decoder divides its scores by this.
        kernel[:, 0] *= size**0.5
        bias[0] *= size**0.5
        return {
            "qkv": _layer(kernel.reshape(width, -1), bias.ravel()),
            "attention_out": _layer(UNIT * out.reshape(width, width), np.zeros(width)),
        }

    def _mlp(self, time: int) -> Params:
        """Its units come in pairs, whose outputs are subtracted."""
        width = self._config.width
        pairs = self._config.mlp_ratio * width // 2
        kernel, bias = np.zeros((width, pairs, 2)), np.zeros((pairs, 2))
        out, base = np.zeros((pairs, width)), np.zeros(width)
        # gelu(x) − gelu(−x) is x.
        cleared = self._directions[self._layout.cleared_at(time)]
        kernel[:, : len(cleared)] = cleared.T[..., None] * [1, -1]
        out[: len(cleared)] = -cleared
        used = len(cleared)
        for variable in self._layout.written_at(time):
            steps, directions = variable.source, self._directions_of(variable)
            assert isinstance(steps, Steps)
            tests = slice(used, used + len(steps.tests))
            kernel[:, tests] = _SLOPE * self._reading(steps.tests)[..., None]
            bias[tests] = _SLOPE * steps.tests.bias[:, None] + [_OFFSET, -_OFFSET]
            out[tests] = steps.changes @ directions / (2 * _OFFSET)
            base += steps.base @ directions
            used = tests.stop
        spare = (0, self._config.mlp_ratio * width % 2)
        signed = np.stack([out, -out], axis=1).reshape(-1, width)
        return {
            "mlp_in": _layer(
                np.pad(kernel.reshape(width, -1), ((0, 0), spare)), np.pad(bias.ravel(), spare)
            ),
            "mlp_out": _layer(UNIT * np.pad(signed, (spare, (0, 0))), UNIT * base),
        }

    def params(self) -> Params:
        """As a checkpoint holds them."""
        layout, graph, config = self._layout, self._layout.graph, self._config
        norm = {
            "scale": np.full(config.width, NORM_EPSILON**0.5 / UNIT, np.float32),
            "bias": np.zeros(config.width, np.float32),
        }
        logits = Linear(config.vocab_size)
        logits.of(layout.output)[...] = _LOGIT * np.eye(config.vocab_size)[layout.output.values]
        embeddings = {
            name: {"embedding": np.float32(UNIT * self._directions_of(variable))}
            for name, variable in (("tokens", graph.tokens), ("positions", graph.positions))
        }
        blocks = {
            str(block): {"attention_norm": norm, "mlp_norm": norm}
            | self._attention(2 * block + 1)
            | self._mlp(2 * block + 2)
            for block in range(config.depth)
        }
        head = _layer(self._reading(logits), logits.bias)
        return embeddings | {"blocks": blocks, "final_norm": norm, "head": head}


def _layer(kernel: Matrix, bias: Float[np.ndarray, " column"]) -> Params:
    return {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
