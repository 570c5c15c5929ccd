"""Replace or remove the part of an activation that lies in a subspace."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import as_matrix
from stats.errors import InputError


def patch(
    target: ArrayLike, source: ArrayLike, basis: ArrayLike
) -> Float[np.ndarray, "*row width"]:
    """`target` with its part in the subspace taken from `source`: t + BᵀB(s − t).

    >>> patch([1, 2, 3], [7, 8, 9], [[0, 1, 0]]).tolist()
    [1.0, 8.0, 3.0]
    """
    basis, target = as_matrix(basis, "basis"), np.asarray(target, dtype=np.float64)
    if not np.allclose(basis @ basis.T, np.eye(len(basis)), atol=1e-4):
        raise InputError("The rows of basis must be orthonormal.")
    if {target.shape[-1:], np.shape(source)[-1:]} - {(), basis.shape[1:]}:
        raise InputError(f"The activations must have the width of basis, {basis.shape[1]}.")
    return target + (np.asarray(source) - target) @ basis.T @ basis


def ablate(
    x: ArrayLike, basis: ArrayLike, mean: ArrayLike = 0.0
) -> Float[np.ndarray, "*row width"]:
    """`x` with its part in the subspace set to zero, or to that of `mean`.

    >>> ablate([1, 2, 3], [[0, 1, 0]]).tolist()
    [1.0, 0.0, 3.0]
    """
    return patch(x, mean, basis)
