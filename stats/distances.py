"""Representational dissimilarity matrices."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import Labels, Matrix, as_matrix, encode, finite
from stats.errors import InputError, require_choice

_DECIMALS = 12  # coarser than rounding error, so that equal distances tie when ranked


def unit_rows(x: Matrix, name: str = "x") -> Matrix:
    """Each row scaled to length 1. A row of zeros is refused."""
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    if not norms.all():
        raise InputError(
            f"Row {norms.argmin()} of {name} has no direction, so no angle to another."
        )
    return x / norms


def cosine_distances(x: Matrix, y: Matrix) -> Float[np.ndarray, "x_row y_row"]:
    """1 − cos(angle) between each row of `x` and each row of `y`."""
    return (1 - unit_rows(x) @ unit_rows(y).T).round(_DECIMALS).clip(0, 2)


def _square_rdm(x: Matrix, metric: str, name: str) -> Float[np.ndarray, "row row"]:
    if metric == "euclidean":
        x = x - x.mean(axis=0)  # a large common offset would cancel away the digits that matter
        gram = x @ x.T
        scale = gram.diagonal().max() or 1.0
        squared = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram) / scale
        distances = np.sqrt(squared.round(_DECIMALS).clip(min=0) * scale)
    else:
        if metric == "correlation":
            x = (x - x.mean(axis=1, keepdims=True)) * (np.ptp(x, axis=1, keepdims=True) > 0)
        x = unit_rows(x, name)
        distances = (1 - x @ x.T).round(_DECIMALS).clip(0, 2)
    upper = np.triu(distances, k=1)
    return upper + upper.T


def rdm(x: ArrayLike, metric: str = "cosine") -> Float[np.ndarray, "*layer row row"]:
    """The `cosine`, `correlation` or `euclidean` distance between every two rows.

    `[row, width]` gives one square matrix, and `[row, layer, width]` a stack `[layer, row, row]`.

    >>> rdm([[1, 0], [0, 2], [-3, 0]]).tolist()
    [[0.0, 1.0, 2.0], [1.0, 0.0, 1.0], [2.0, 1.0, 0.0]]
    """
    require_choice("metric", metric, ("cosine", "correlation", "euclidean"))
    if np.ndim(x) != 3:
        return _square_rdm(as_matrix(x), metric, "x")
    layers = finite(x, "x", "row", "layer", "column").swapaxes(0, 1)
    return np.stack([_square_rdm(rows, metric, f"layer {at}") for at, rows in enumerate(layers)])


def label_rdm(labels: Labels) -> Float[np.ndarray, "row row"]:
    """0 between rows with the same label, and 1 between the others."""
    codes = encode(labels, len(labels))
    return (codes[:, None] != codes).astype(np.float64)
