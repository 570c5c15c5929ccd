"""The coordinates in which a layer's probes are fitted."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stats.checks import require_finite, require_measurable
from stats.subspace import pca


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


def principal_axes(rows: Float[np.ndarray, "row width"], standardise: bool) -> Axes:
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
    return Axes(mean, matrix, variance, scale)
