"""Fit the probes of some layers together, for every seed and strength."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_rasp.probes.axes import Activations, Axes, Fit, Problem, layer_of, principal_axes, scale_of
from jax_rasp.probes.lbfgs import MEMORY, Points, Totals, minimise
from jax_rasp.probes.loss import row_adder
from jax_rasp.runtime.devices import (
    active_devices,
    current_device,
    memory_to_use,
    place,
    spans_hosts,
)
from jax_rasp.runtime.hosts import from_first_host
from stats.checks import Matrix
from stats.spectrum import Singular, centre, numerical_rank
from stats.subspace import Basis

_TOLERANCE = 3e-5
_CURVATURE = 0.03  # of the loss near its minimum, as a share of that at the start: a rough guess


@jax.jit
def _penalty(points: Points, penalties: Points) -> Totals:
    return (penalties * points**2).sum(axis=-1) / 2, penalties * points


def _suits_gpu(rows: Matrix) -> bool:
    """A TPU has no float64. The decomposition holds about five copies."""
    return current_device().platform == "gpu" and 5 * rows.nbytes <= memory_to_use()


@jax.jit
def _singular_axes(centred: Matrix) -> tuple[Float[Array, " k"], Float[Array, "k width"]]:
    """A GPU is slow at an SVD. These axes are orthonormal however weak they are, and each singular
    value is measured along its axis, since an eigenvalue would have lost half its digits."""
    span, triangle = jnp.linalg.qr(centred.T)
    turn = jnp.linalg.eigh(triangle @ triangle.T)[1].T
    singular = jnp.linalg.norm(turn @ triangle, axis=1)
    order = jnp.argsort(-singular)
    return singular[order], turn[order] @ span.T


def _decomposed_on_gpu(centred: Matrix) -> tuple[Singular, Basis]:
    """Up to the rank. The GPU would otherwise wait longer for the host than it takes to fit."""
    with jax.enable_x64(True):
        singular, axes = jax.device_get(_singular_axes(centred))
    rank = numerical_rank(singular)
    return singular[:rank], axes[:rank]


def _axes(rows: Matrix, standardise: bool) -> Axes:
    if not _suits_gpu(rows):
        return principal_axes(rows, standardise)
    scale, (centred, mean) = scale_of(rows, standardise), centre(rows)
    singular, axes = _decomposed_on_gpu(centred * scale)
    padding = (0, min(rows.shape) - len(axes))
    variance = np.pad(singular**2 / (len(rows) - 1), padding)
    return Axes(mean, np.pad(axes * scale, [padding, (0, 0)]), variance, scale)


def _within_span(
    params: Float[np.ndarray, "strength label k_and_bias"], fitted: Float[np.ndarray, "row k"]
) -> Float[np.ndarray, "strength label k_and_bias"]:
    """The same logits on the fitted rows, from weights that lie in their span, as the minimum's do.

    With few rows, some axes come from the validation rows alone. Only the penalty acts along them,
    too weakly for L-BFGS to notice, and what it leaves there makes those rows look easy.
    """
    mean = fitted.mean(axis=0)
    if _suits_gpu(fitted):
        span = _decomposed_on_gpu(fitted - mean)[1].T
    else:  # SciPy's `orth` has its own threads, which would contend with NumPy's
        _, singular, directions = np.linalg.svd(fitted - mean, full_matrices=False)
        span = directions[: numerical_rank(singular, 1e-12)].T
    weights = params[..., :-1] @ span @ span.T
    biases = params[..., -1] + (params[..., :-1] - weights) @ mean
    return np.concatenate([weights, biases[..., None]], axis=-1)


def _fit_layers(
    x: Activations,
    axes: Sequence[Axes],
    codes: Int[np.ndarray, " row"],
    fitted: Bool[np.ndarray, "seed row"],
    strengths: Float[np.ndarray, " strength"],
    *,
    resident: bool,
    max_iterations: int,
) -> Fit:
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
    scales = np.stack([layer.scale for layer in axes])
    return Fit(weights, params[..., -1] - shifts, converged.reshape(shape[:3]), scales)


def fit_on_devices(problem: Problem, memory: int | None) -> list[Fit]:
    """As many layers at once as fit in `memory` bytes on each device."""
    x, codes, fitted, strengths, standardise, max_iterations = problem
    (rows, layers, width), memory = x.shape, memory or memory_to_use()
    k, probes = min(rows, width) + 1, len(fitted) * len(strengths) * (int(codes.max()) + 1)
    layer_bytes = 4 * k * (rows // len(active_devices()) + (2 * MEMORY + 8) * probes + 2 * width)
    at_once, fits = max(1, memory // layer_bytes), []
    for first in range(0, layers, at_once):
        some = slice(first, first + at_once)
        axes = [_axes(layer_of(x, layer), standardise) for layer in range(layers)[some]]
        if spans_hosts():  # rounding could otherwise turn an axis on one host alone
            axes = from_first_host(axes)
        given, resident = (x[:, some], axes, codes, fitted, strengths), layer_bytes <= memory
        fits.append(_fit_layers(*given, resident=resident, max_iterations=max_iterations))
    return fits
