"""Linear cross-entropy probes for every layer, seed and regularisation strength at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike
from scipy.linalg import orth

from jax_rasp.runtime import lbfgs
from jax_rasp.runtime.devices import (
    active_devices,
    current_device,
    memory_to_use,
    place,
    spans_hosts,
)
from jax_rasp.runtime.hosts import from_first_host
from stats.checks import (
    Labels,
    as_floats,
    as_labels,
    as_numpy,
    encode,
    encode_classes,
    generator,
    real_number,
    require_finite,
    require_measurable,
    share,
    whole_number,
)
from stats.errors import InputError
from stats.spectrum import numerical_rank
from stats.subspace import Basis, fix_signs, pca

__all__ = ["ProbeSweep", "probe_sweep"]

Activations = Float[np.ndarray, "row layer width"]

_TOLERANCE = 3e-5
_CURVATURE = 0.03  # of the loss near its minimum, as a share of that at the start: a rough guess
_VALIDATION = 0.2
_WEAKEST, _STRONGEST = 1e-12, 1e12  # the fit is in float32, and squares a penalty's inverse
# Logits in one call: few enough for a CPU's cache, or enough to keep an accelerator busy.
_LOGITS_ON_CPU, _LOGITS_ELSEWHERE = 2**21, 2**27
_MANY_CLASSES = 32


@dataclass(frozen=True)
class ProbeSweep:
    """Fitted probes. Their weights apply to the activations as given, with no scaling."""

    classes: np.ndarray
    strengths: Float[np.ndarray, " strength"]
    weights: Float[np.ndarray, "layer seed strength label width"]
    biases: Float[np.ndarray, "layer seed strength label"]
    converged: Bool[np.ndarray, "layer seed strength"]
    validation_accuracy: Float[np.ndarray, "layer seed strength"]
    fitted_rows: Bool[np.ndarray, "seed row"]
    scales: Float[np.ndarray, "layer width"]
    """What each feature was multiplied by for the fit: 0 for a constant one."""

    @property
    def chosen(self) -> Int[np.ndarray, " layer"]:
        """The strength with the best validation accuracy over the seeds; the first on a tie."""
        return self.validation_accuracy.mean(axis=1).argmax(axis=1)

    def predict(self, x: ArrayLike) -> np.ndarray:
        """The labels `[layer, seed, row]` of new activations, at each layer's chosen strength."""
        x = _as_activations(x)
        layers, *_, width = self.weights.shape
        if x.shape[1:] != (layers, width):
            raise InputError(f"x must be [row, {layers}, {width}] as in the fit, not {x.shape}.")
        codes = [
            _likeliest(_layer(x, layer), self.weights[layer, :, best], self.biases[layer, :, best])
            for layer, best in enumerate(self.chosen)
        ]
        return self.classes[np.stack(codes)]

    def basis(self, layer: int, seed: int = 0) -> Basis:
        """The directions that a probe reads, by falling singular value of its weights."""
        layers, seeds = self.weights.shape[:2]
        layer = whole_number(layer, "layer", -layers, layers - 1)
        seed = whole_number(seed, "seed, which counts through the seeds,", -seeds, seeds - 1)
        weights = self.weights[layer, seed, self.chosen[layer]].astype(np.float64)
        weights -= weights.mean(axis=0)  # adding one vector to every class's changes no prediction
        # The rank is judged in the fit's units, or one feature of tiny spread would hide the rest.
        as_fitted = weights / np.where(self.scales[layer] > 0, self.scales[layer], 1)
        rank = numerical_rank(np.linalg.svd(as_fitted, compute_uv=False), precision=1e-5)
        return fix_signs(np.linalg.svd(weights, full_matrices=False)[2][:rank])


def _as_activations(x: ArrayLike) -> Activations:
    x = as_numpy(x, "x")  # no copy, so that a memory-mapped file stays on disk
    if x.ndim != 3 or x.size == 0 or x.dtype.kind not in "fiu":
        raise InputError(f"x must be numbers shaped [row, layer, width], not {x.dtype} {x.shape}.")
    return x


def _layer(x: Activations, layer: int) -> Float[np.ndarray, "row width"]:
    rows = as_floats(x[:, layer], "x")
    broken = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    if len(broken):
        raise InputError(f"x is not finite at row {broken[0]}, layer {layer}.")
    return rows


def _likeliest(
    rows: Float[np.ndarray, "row width"],
    weights: Float[np.ndarray, "probe label width"],
    biases: Float[np.ndarray, "probe label"],
) -> Int[np.ndarray, "probe row"]:
    return np.stack([(rows @ w.T + b).argmax(axis=1) for w, b in zip(weights, biases, strict=True)])


class _Axes(NamedTuple):
    """The principal axes of a scaled layer, padded with zeros to one size.

    The penalty is the same in these coordinates, and the Hessian is nearer to diagonal.
    """

    mean: Float[np.ndarray, " width"]
    matrix: Float[np.ndarray, "k width"]
    variance: Float[np.ndarray, " k"]
    scale: Float[np.ndarray, " width"]


def _axes(rows: Float[np.ndarray, "row width"], standardise: bool) -> _Axes:
    require_finite(rows, "x", ("row", "column"))
    k = min(rows.shape)
    mean = rows.mean(axis=0)
    spreads = np.ptp(rows, axis=0)
    require_measurable(spreads if standardise else spreads.max(), "A column of x")
    varies = spreads > 0
    scale = np.zeros(rows.shape[1])
    matrix = np.zeros((k, rows.shape[1]))
    variance = np.zeros(k)
    if varies.any():
        variances = rows.var(axis=0) if standardise else rows.var(axis=0).mean()
        scale = varies / np.sqrt(np.where(varies, variances, 1))
        fit = pca((rows - mean) * scale)
        rank = len(fit.basis)
        matrix[:rank] = fit.basis * scale
        variance[:rank] = fit.variance
    return _Axes(mean, matrix, variance, scale)


class _Block(NamedTuple):
    features: Float[Array, "layer row k"]
    codes: Int[Array, " row"]
    shares: Float[Array, "seed row"]


Totals = tuple[Float[Array, " problem"], Float[Array, "problem parameter"]]


@jax.jit
def _penalty(points: lbfgs.Points, penalties: lbfgs.Points) -> Totals:
    return (penalties * points**2).sum(axis=-1) / 2, penalties * points


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _add_block(
    totals: Totals, points: lbfgs.Points, block: _Block, live: Int[Array, " live"], shape: tuple
) -> Totals:
    """Add some rows' cross-entropy and its gradient, for the strengths numbered in `live`."""
    product = partial(jnp.einsum, precision="highest")
    logits = product("lsrck,lnk->lsrcn", points.reshape(shape)[:, :, live], block.features)
    is_label = jnp.arange(shape[3])[:, None] == block.codes
    shifted = logits - logits.max(axis=3, keepdims=True)
    odds = jnp.exp(shifted)
    total = odds.sum(axis=3, keepdims=True)
    shares = block.shares[:, None, None]
    losses = jnp.log(total) - jnp.where(is_label, shifted, 0).sum(axis=3, keepdims=True)
    errors = odds * (shares / total) - is_label * shares
    values = totals[0].reshape(shape[:3]).at[:, :, live].add((losses * shares).sum(axis=(3, 4)))
    gradient = product("lsrcn,lnk->lsrck", errors, block.features)
    gradients = totals[1].reshape(shape).at[:, :, live].add(gradient)
    return values.ravel(), gradients.reshape(points.shape)


class _FittedRows(NamedTuple):
    """Each seed's own rows, padded with rows that have no share."""

    features: Float[Array, "layer seed row k"]
    codes: Int[Array, "seed row"]
    shares: Float[Array, "seed row"]

    @classmethod
    def of(cls, block: _Block) -> "_FittedRows":
        features, codes, shares = map(np.asarray, block)
        rows = np.argsort(shares == 0, axis=1, kind="stable")[:, : (shares > 0).sum(axis=1).max()]
        own_shares = np.take_along_axis(shares, rows, axis=1)
        return cls(*place((features[:, rows], codes[rows], own_shares)))


def _label_sums(blocks: Sequence[_FittedRows], shape: tuple) -> lbfgs.Points:
    """Of each label's rows, by their shares: the part of the gradient that never changes."""
    sums = np.zeros(shape)
    for block in blocks:
        features, codes, shares = map(np.asarray, block)
        by_label = (np.arange(shape[3])[:, None] == codes[:, None]) * shares[:, None]
        sums += (by_label.astype(np.float64) @ features)[:, :, None]
    return place(sums.astype(np.float32).reshape(-1, shape[3] * shape[4]))


@partial(jax.jit, static_argnums=5, donate_argnums=0)
def _add_one_by_one(
    totals: Totals,
    points: lbfgs.Points,
    rows: _FittedRows,
    order: Int[Array, " problem"],
    count: int,
    shape: tuple,
) -> Totals:
    """As `_add_block`, for the first `count` problems of `order`, and for their fitted rows alone.
    The caller subtracts `_label_sums` from the gradient.

    A probe of many classes fills a CPU by itself, so nothing is gained by taking along those that
    have converged.
    """
    product = partial(jnp.matmul, precision="highest")

    def add(at: Array, totals: Totals) -> Totals:
        problem = order[at]
        layer, seed, _ = jnp.unravel_index(problem, shape[:3])
        x, codes, shares = rows.features[layer, seed], rows.codes[seed], rows.shares[seed]
        # With a column for each row, the softmax runs along whole vectors.
        logits = product(points[problem].reshape(shape[3:]), x.T)
        highest = logits.max(axis=0)
        odds = jnp.exp(logits - highest)
        total = odds.sum(axis=0)
        losses = jnp.log(total) + (highest - logits[codes, jnp.arange(len(x))])
        gradient = product(odds, x * (shares / total)[:, None])
        values, gradients = totals
        return values.at[problem].add(losses @ shares), gradients.at[problem].add(gradient.ravel())

    return jax.lax.fori_loop(0, count, add, totals)


def _blocks(
    x: Activations, axes: Sequence[_Axes], codes: np.ndarray, shares: np.ndarray, size: int
) -> Iterator[_Block]:
    """Rows in the probes' coordinates, with a last column of ones for the bias.

    Each device gets a part of a block's rows.
    """
    for start in range(0, len(x), size):
        rows = np.minimum(np.arange(start, start + size), len(x) - 1)
        features = np.ones((len(axes), size, len(axes[0].variance) + 1), np.float32)
        for layer, (mean, matrix, *_) in enumerate(axes):
            features[layer, :, :-1] = (x[rows, layer] - mean) @ matrix.T
        real = np.arange(start, start + size) < len(x)
        yield _Block(place(features, 1), place(codes[rows], 0), place(shares[:, rows] * real, 1))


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


def _row_adder(
    x: Activations,
    axes: Sequence[_Axes],
    codes: Int[np.ndarray, " row"],
    shares: Float[np.ndarray, "seed row"],
    shape: tuple,
    *,
    resident: bool,
) -> Callable[[Totals, lbfgs.Points, np.ndarray], Totals]:
    """A function that adds every row's loss and gradient, for the problems that are active."""
    layers, seeds, strengths, classes, features = shape
    devices, on_cpu = len(active_devices()), current_device().platform == "cpu"

    def blocks(logits_a_row: int) -> Iterator[_Block]:
        at_once = devices * (_LOGITS_ON_CPU if on_cpu else _LOGITS_ELSEWHERE)
        count = -(-len(x) // max(256, at_once // logits_a_row))
        return _blocks(x, axes, codes, shares, devices * -(-len(x) // (count * devices)))

    fits_for_each_seed = 4 * len(x) * layers * seeds * features <= memory_to_use()
    if resident and fits_for_each_seed and on_cpu and devices == 1 and classes >= _MANY_CLASSES:
        own_rows = [_FittedRows.of(block) for block in blocks(classes) if block.shares.any()]
        label_sums = _label_sums(own_rows, shape)

        def one_by_one(totals: Totals, points: lbfgs.Points, active: np.ndarray) -> Totals:
            for rows in own_rows:
                order, count = np.argsort(~active), active.sum()
                totals = _add_one_by_one(totals, points, rows, order, count, shape)
            return totals[0], totals[1] - label_sums

        return one_by_one

    stream = partial(blocks, layers * seeds * strengths * classes)
    kept = list(stream()) if resident else None

    def all_at_once(totals: Totals, points: lbfgs.Points, active: np.ndarray) -> Totals:
        # Strong penalties converge many times sooner, and then cost nothing.
        live = np.flatnonzero(active.reshape(shape[:3]).any(axis=(0, 1)))
        for block in kept or stream():
            totals = _add_block(totals, points, block, live, shape)
            if not resident:  # or the host would run ahead, and queue every block on the device
                jax.block_until_ready(totals)
        return totals

    return all_at_once


def _fit_layers(
    x: Activations,
    axes: Sequence[_Axes],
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
    add_rows = _row_adder(x, axes, codes, shares, shape, resident=resident)
    found = lbfgs.minimise(
        lambda points, active: add_rows(_penalty(points, on_device), points, active),
        flat(np.log(prior)[:, None] * is_bias),
        flat(1 / (_CURVATURE * prior[:, None] * variance + penalties)),
        tolerance=_TOLERANCE,
        max_rounds=max_iterations,
    )
    params = np.array(found.point).reshape(shape)
    for seed in np.flatnonzero(fitted.sum(axis=1) < shape[-1]):
        for layer, (mean, matrix, *_) in enumerate(axes):
            rows = (x[fitted[seed], layer] - mean) @ matrix.T
            params[layer, seed] = _within_span(params[layer, seed], rows)
    weights = np.stack(
        [point[..., :-1] @ layer.matrix for point, layer in zip(params, axes, strict=True)]
    )
    shifts = np.stack([w @ layer.mean for w, layer in zip(weights, axes, strict=True)])
    return weights, params[..., -1] - shifts, found.converged.reshape(shape[:3])


def fitted_rows(
    groups: Labels, seed: int, validation: float = _VALIDATION
) -> Bool[np.ndarray, " row"]:
    """The rows that a seed's probes learn from. The others validate them."""
    members = encode(groups, len(groups), "groups")
    count = members.max() + 1
    if count < 2:
        raise InputError("Probing needs at least two groups: one to fit, and one to validate.")
    held = np.clip(round(validation * count), 1, count - 1)
    return generator(seed).permutation(count)[members] >= held


def probe_sweep(
    x: ArrayLike,
    labels: Labels,
    groups: Labels | None = None,
    *,
    strengths: Sequence[float] = (1e-1, 1e-2, 1e-3, 1e-4),
    seeds: Sequence[int] = (0,),
    validation: float = _VALIDATION,
    standardise: bool = True,
    max_iterations: int = 1000,
    memory: int | None = None,
) -> ProbeSweep:
    """Fit multinomial logistic regressions to activations `[row, layer, width]`.

    Each minimises mean cross-entropy + strength / 2 × |weights|² on standardised features. Without
    `standardise`, a layer's features share one scale, so that no direction is favoured. Each
    seed keeps another `validation` share of the `groups` (by default, of the rows) out of the fit.
    Rows are shared among JAX's local devices, and stream if they pass `memory` bytes on each.

    >>> x = np.random.default_rng(0).normal(size=(200, 2, 5))
    >>> sweep = probe_sweep(x, x[:, 1, 0] > 0)
    >>> (sweep.validation_accuracy.max(axis=(1, 2)) > 0.9).tolist(), bool(sweep.converged.all())
    ([False, True], True)
    """
    x = _as_activations(x)
    strength = as_floats(strengths, "strengths").copy()
    codes = encode_classes(labels, len(x)).astype(np.int32)
    members = np.arange(len(x)) if groups is None else encode(groups, len(x), "groups")
    is_allowed = (strength >= _WEAKEST) & (strength <= _STRONGEST)
    if strength.ndim != 1 or not (len(strength) and is_allowed.all()):
        raise InputError(
            f"strengths must be one or more numbers above 0, from {_WEAKEST:g} to {_STRONGEST:g}."
        )
    seeds = as_numpy(seeds, "seeds").tolist()
    if not (isinstance(seeds, list) and seeds):
        raise InputError("seeds must be a list of at least one seed.")
    validation = share(validation, "validation")
    max_iterations = whole_number(max_iterations, "max_iterations", 1)
    fitted = np.stack([fitted_rows(members, seed, validation) for seed in seeds])
    rows, layers, width = x.shape
    memory = memory_to_use() if memory is None else int(real_number(memory, "memory", 1, 1e18))
    k = min(rows, width) + 1
    probes = len(seeds) * len(strength) * (int(codes.max()) + 1)
    layer_bytes = (
        4 * k * (rows // len(active_devices()) + (2 * lbfgs.MEMORY + 8) * probes) + 8 * k * width
    )
    at_once = max(1, memory // layer_bytes)
    parts, scales = [], []
    for first in range(0, layers, at_once):
        axes = [
            _axes(_layer(x, layer), standardise)
            for layer in range(first, min(first + at_once, layers))
        ]
        if spans_hosts():  # rounding could otherwise turn an axis on one host alone
            axes = from_first_host(axes)
        part = _fit_layers(
            x[:, first : first + at_once],
            axes,
            codes,
            fitted,
            strength,
            resident=layer_bytes <= memory,
            max_iterations=max_iterations,
        )
        parts.append(part)
        scales += [layer.scale for layer in axes]
    weights, biases, converged = map(np.concatenate, zip(*parts, strict=True))
    accuracy = np.empty(converged.shape)
    for layer in range(layers):
        every_row = _layer(x, layer)
        for seed, held in enumerate(~fitted):
            guesses = _likeliest(every_row[held], weights[layer, seed], biases[layer, seed])
            accuracy[layer, seed] = (guesses == codes[held]).mean(axis=1)
    classes = np.unique(as_labels(labels))
    return ProbeSweep(
        classes, strength, weights, biases, converged, accuracy, fitted, np.stack(scales)
    )
