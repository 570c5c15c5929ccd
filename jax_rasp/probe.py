"""Linear cross-entropy probes for every layer, seed and regularisation strength at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jax_rasp.probes import newton
from jax_rasp.probes.axes import Activations, Problem, layer_of
from jax_rasp.runtime import guest
from stats.checks import (
    Labels,
    as_floats,
    as_labels,
    as_numpy,
    encode,
    encode_classes,
    generator,
    real_number,
    share,
    whole_number,
)
from stats.errors import InputError
from stats.spectrum import numerical_rank
from stats.subspace import Basis, fix_signs

__all__ = ["ProbeSweep", "probe_sweep"]

_VALIDATION = 0.2
_WEAKEST, _STRONGEST = 1e-12, 1e12  # the fit is in float32, and squares a penalty's inverse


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
            _likeliest(
                layer_of(x, layer), self.weights[layer, :, best], self.biases[layer, :, best]
            )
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


def _likeliest(
    rows: Float[np.ndarray, "row width"],
    weights: Float[np.ndarray, "probe label width"],
    biases: Float[np.ndarray, "probe label"],
) -> Int[np.ndarray, "probe row"]:
    return np.stack([(rows @ w.T + b).argmax(axis=1) for w, b in zip(weights, biases, strict=True)])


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
    A few hundred rows are solved directly. More are shared among JAX's local devices, and stream if
    they pass `memory` bytes on each.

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
    problem = Problem(x, codes, fitted, strength, standardise, max_iterations)
    is_small = newton.is_small(fitted.sum(axis=1).max(), codes.max() + 1, strength.min())
    if is_small and memory is None and not guest.spans_hosts():
        fits = list(newton.fit_directly(problem))
    else:
        from jax_rasp.probes.fit import fit_on_devices  # it imports JAX

        memory = None if memory is None else int(real_number(memory, "memory", 1, 1e18))
        with guest.started():
            fits = fit_on_devices(problem, memory)
    weights, biases, converged, scales = map(np.concatenate, zip(*fits, strict=True))
    accuracy = np.empty(converged.shape)
    for layer in range(x.shape[1]):
        every_row = layer_of(x, layer)
        for seed, held in enumerate(~fitted):
            guesses = _likeliest(every_row[held], weights[layer, seed], biases[layer, seed])
            accuracy[layer, seed] = (guesses == codes[held]).mean(axis=1)
    classes = np.unique(as_labels(labels))
    return ProbeSweep(classes, strength, weights, biases, converged, accuracy, fitted, scales)
