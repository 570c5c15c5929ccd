"""Fit the probes of some layers together, for every seed and strength."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import orth

from jax_rasp.probes.axes import Axes
from jax_rasp.probes.lbfgs import Points, Totals, minimise
from jax_rasp.probes.loss import row_adder
from jax_rasp.runtime.devices import place

_TOLERANCE = 3e-5
_CURVATURE = 0.03  # of the loss near its minimum, as a share of that at the start: a rough guess


@jax.jit
def _penalty(points: Points, penalties: Points) -> Totals:
    return (penalties * points**2).sum(axis=-1) / 2, penalties * points


def _within_span(
    params: Float[np.ndarray, "strength label k_and_bias"], fitted: Float[np.ndarray, "row k"]
) -> Float[np.ndarray, "strength label k_and_bias"]:
    """The same logits on the fitted rows, from weights that lie in their span, as the minimum's do.

    With few rows, some axes come from the validation rows alone. Only the penalty acts along them,
    too weakly for L-BFGS to notice, and what it leaves there makes those rows look easy.
    """
    mean = fitted.mean(axis=0)
    span = orth((fitted - mean).T)
    weights = params[..., :-1] @ span @ span.T
    biases = params[..., -1] + (params[..., :-1] - weights) @ mean
    return np.concatenate([weights, biases[..., None]], axis=-1)


def fit_layers(
    x: Float[np.ndarray, "row layer width"],
    axes: Sequence[Axes],
    codes: Int[np.ndarray, " row"],
    fitted: Bool[np.ndarray, "seed row"],
    strengths: Float[np.ndarray, " strength"],
    *,
    resident: bool,
    max_iterations: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weights, biases and convergence for the layers of `x`."""
    prior = np.bincount(codes) / len(codes)
    variance = np.stack([[*layer.variance, 1] for layer in axes])[:, None, None, None]
    shape = (len(axes), len(fitted), len(strengths), len(prior), variance.shape[-1])
    is_bias = np.arange(shape[-1]) == shape[-1] - 1

    def flat(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, shape).astype(np.float32).reshape(-1, shape[3] * shape[4])

    penalties = strengths[:, None, None] * ~is_bias
    on_device = place(flat(penalties))
    shares = (fitted / fitted.sum(axis=1, keepdims=True)).astype(np.float32)
    add_rows = row_adder(x, axes, codes, shares, shape, resident=resident)
    points, converged = minimise(
        lambda points, active: add_rows(_penalty(points, on_device), points, active),
        flat(np.log(prior)[:, None] * is_bias),
        flat(1 / (_CURVATURE * prior[:, None] * variance + penalties)),
        tolerance=_TOLERANCE,
        max_rounds=max_iterations,
    )
    params = np.array(points).reshape(shape)
    for seed in np.flatnonzero(fitted.sum(axis=1) < shape[-1]):
        for layer, own in enumerate(axes):
            rows = own.project(x[fitted[seed], layer])
            params[layer, seed] = _within_span(params[layer, seed], rows)
    weights = np.stack(
        [point[..., :-1] @ layer.matrix for point, layer in zip(params, axes, strict=True)]
    )
    shifts = np.stack([w @ layer.mean for w, layer in zip(weights, axes, strict=True)])
    return weights, params[..., -1] - shifts, converged.reshape(shape[:3])
