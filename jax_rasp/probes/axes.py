"""The coordinates in which a layer's probes are fitted."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from stats.checks import as_floats, require_finite, require_measurable
from stats.errors import InputError
from stats.subspace import pca

Activations = Float[np.ndarray, "row layer width"]


class Problem(NamedTuple):
    """What either solver is given."""

    x: Activations
    codes: Int[np.ndarray, " row"]
    fitted: Bool[np.ndarray, "seed row"]
    strengths: Float[np.ndarray, " strength"]
    standardise: bool
    max_iterations: int


class Fit(NamedTuple):
    """The fields of a `ProbeSweep`, for some of its layers."""

    weights: Float[np.ndarray, "layer seed strength label width"]
    biases: Float[np.ndarray, "layer seed strength label"]
    converged: Bool[np.ndarray, "layer seed strength"]
    scales: Float[np.ndarray, "layer width"]


class Axes(NamedTuple):
    """The principal axes of a scaled layer, padded with zeros to one size.

    The penalty is the same in these coordinates, and the Hessian is nearer to diagonal.
    """

    mean: Float[np.ndarray, " width"]
    matrix: Float[np.ndarray, "k width"]
    variance: Float[np.ndarray, " k"]
    scale: Float[np.ndarray, " width"]

    def project(self, rows: Float[np.ndarray, "row width"]) -> Float[np.ndarray, "row k"]:
        return (rows - self.mean) @ self.matrix.T


def layer_of(x: Activations, layer: int) -> Float[np.ndarray, "row width"]:
    rows = as_floats(x[:, layer], "x")
    broken = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    if len(broken):
        raise InputError(f"x is not finite at row {broken[0]}, layer {layer}.")
    return rows


def scale_of(
    rows: Float[np.ndarray, "row width"], standardise: bool
) -> Float[np.ndarray, " width"]:
    require_finite(rows, "x", ("row", "column"))
    spreads = np.ptp(rows, axis=0)
    require_measurable(spreads if standardise else spreads.max(), "A column of x")
    variances = rows.var(axis=0) if standardise else rows.var(axis=0).mean()
    return (spreads > 0) / np.sqrt(np.where(spreads > 0, variances, 1))


def principal_axes(rows: Float[np.ndarray, "row width"], standardise: bool) -> Axes:
    k, scale, mean = min(rows.shape), scale_of(rows, standardise), rows.mean(axis=0)
    matrix, variance = np.zeros((k, rows.shape[1])), np.zeros(k)
    if scale.any():
        fit = pca((rows - mean) * scale)
        rank = len(fit.basis)
        matrix[:rank] = fit.basis * scale
        variance[:rank] = fit.variance
    return Axes(mean, matrix, variance, scale)
