"""Representational dissimilarity matrices."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import SMALLEST, Labels, Matrix, as_labels, as_matrix, as_numpy, encode, finite
from stats.errors import InputError, require_choice
from stats.spectrum import centre

_DECIMALS = 12  # coarser than rounding error, so that equal distances tie when ranked
_CLOSE = 1e-6  # of the largest square: below it, too few of those decimals are left


def _lengths(x: Matrix) -> Float[np.ndarray, " row"]:
    lengths = np.sqrt(np.einsum("rw,rw->r", x, x))
    is_tiny = lengths < SMALLEST  # their squares may have vanished
    lengths[is_tiny] = np.hypot.reduce(np.abs(x[is_tiny]), axis=1)
    return lengths


def unit_rows(x: Matrix, name: str = "x") -> Matrix:
    """Each row scaled to length 1. A row of zeros is refused."""
    norms = _lengths(x)[:, None]
    if not norms.all():
        raise InputError(
            f"Row {norms.argmin()} of {name} has no direction, so no angle to another."
        )
    return x / norms


def cosine_distances(cosines: Float[np.ndarray, "row row"]) -> Float[np.ndarray, "row row"]:
    distances = 1 - cosines
    return distances.round(_DECIMALS, out=distances).clip(0, 2, out=distances)


def _euclidean(x: Matrix) -> Float[np.ndarray, "row row"]:
    centred = centre(x)[0]  # a large common offset would cancel away the digits that matter
    radius = _lengths(centred).max()
    if radius == 0:
        return np.zeros((len(x), len(x)))
    centred /= radius
    gram = centred @ centred.T
    squared = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
    distances = radius * np.sqrt(squared.round(_DECIMALS).clip(min=0))
    # Beside a far outlier, or within a tight cluster, only subtracting the rows is accurate.
    is_close = np.triu(squared < _CLOSE, k=1)
    for row in np.flatnonzero(is_close.any(axis=1)):
        fractions, exponents = np.frexp(_lengths(x[is_close[row]] - x[row]))
        distances[row, is_close[row]] = np.ldexp(fractions.round(_DECIMALS), exponents)
    upper = np.triu(distances, k=1)
    return upper + upper.T


def _square_rdm(x: Matrix, metric: str, name: str) -> Float[np.ndarray, "row row"]:
    if metric == "euclidean":
        return _euclidean(x)
    x = unit_rows(centre(x.T)[0].T if metric == "correlation" else x, name)
    distances = cosine_distances(x @ x.T)  # NumPy computes one triangle, so it is symmetric
    np.fill_diagonal(distances, 0)
    # A large offset makes all the rows nearly parallel.
    return _euclidean(x) ** 2 / 2 if 0 < distances.max() < _CLOSE else distances


def rdm(x: ArrayLike, metric: str = "cosine") -> Float[np.ndarray, "*layer row row"]:
    """The `cosine`, `correlation` or `euclidean` distance between every two rows.

    `[row, width]` gives one square matrix, and `[row, layer, width]` a stack `[layer, row, row]`.

    >>> rdm([[1, 0], [0, 2], [-3, 0]]).tolist()
    [[0.0, 1.0, 2.0], [1.0, 0.0, 1.0], [2.0, 1.0, 0.0]]
    """
    require_choice("metric", metric, ("cosine", "correlation", "euclidean"))
    x = as_numpy(x, "x")
    if x.ndim != 3:
        return _square_rdm(as_matrix(x), metric, "x")
    layers = finite(x, "x", "row", "layer", "column").swapaxes(0, 1)
    return np.stack([_square_rdm(rows, metric, f"layer {at}") for at, rows in enumerate(layers)])


def label_rdm(labels: Labels) -> Float[np.ndarray, "row row"]:
    """0 between rows with the same label, and 1 between the others."""
    labels = as_labels(labels)
    codes = encode(labels, len(labels))
    return (codes[:, None] != codes).astype(np.float64)
