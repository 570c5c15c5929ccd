"""How alike two representations of the same rows are: linear CKA, and CCA."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import Matrix, as_matrix, as_numpy, require_measurable
from stats.errors import InputError
from stats.spectrum import above_rounding, centre, numerical_rank, rounding_of
from stats.subspace import fix_signs

Gram = Float[np.ndarray, "*batch row row"]


@dataclass(frozen=True)
class CCAResult:
    """The canonical correlations, and the weights that give each side's variates."""

    correlations: Float[np.ndarray, " component"]
    """In descending order."""
    x_weights: Float[np.ndarray, "x_width component"]
    """`(x - x.mean(0)) @ x_weights` are the canonical variates, each of variance 1."""
    y_weights: Float[np.ndarray, "y_width component"]


def _centred_pair(x: ArrayLike, y: ArrayLike) -> list[Matrix]:
    pair = {"x": as_matrix(x, "x"), "y": as_matrix(y, "y")}
    if len(pair["x"]) != len(pair["y"]):
        raise InputError(f"x has {len(pair['x'])} rows, but y has {len(pair['y'])}.")
    for name, matrix in pair.items():
        if not np.ptp(matrix, axis=0).any():
            raise InputError(f"Every row of {name} is the same, so it resembles nothing.")
    return [centre(matrix)[0] for matrix in pair.values()]


def _u_centred(gram: Gram) -> Gram:
    """Székely and Rizzo's centring, whose inner product is the unbiased estimate of HSIC."""
    rows = gram.shape[-1]
    if rows < 4:
        raise InputError("Debiased CKA needs at least 4 rows.")
    off_diagonal = 1 - np.eye(rows)
    means = (gram * off_diagonal).sum(axis=-1, keepdims=True) / (rows - 2)
    total = means.sum(axis=-2, keepdims=True) / (rows - 1)
    centred = (gram - means - means.swapaxes(-1, -2) + total) * off_diagonal
    if (_norm(centred) <= 1e-12 * _norm(gram)).any():
        raise InputError("The rows of x or y are equally far apart: debiased CKA is undefined.")
    return centred


def _norm(gram: Gram) -> Float[np.ndarray, "*batch"]:
    return np.linalg.norm(gram, axis=(-2, -1))


def gram_alignment(first: Gram, second: Gram, *, debiased: bool) -> Float[np.ndarray, "*batch"]:
    """CKA from Gram matrices, which must be of centred features unless `debiased`."""
    if debiased:
        first, second = _u_centred(first), _u_centred(second)
    return (first * second).sum(axis=(-2, -1)) / _norm(first) / _norm(second)


def cka(x: ArrayLike, y: ArrayLike, *, debiased: bool = True) -> float:
    """Linear centred kernel alignment, ⟨K, L⟩ / (‖K‖ ‖L‖) for centred Gram matrices K and L.

    The biased estimate nears 1 for unrelated data that are wider than they are long. The debiased
    one is about 0 there, and can be negative.

    >>> x = np.random.default_rng(0).normal(size=(20, 5))
    >>> round(cka(x, 3 * x[:, ::-1]), 6)
    1.0
    """
    pair = _centred_pair(x, y)
    for matrix in pair:  # CKA ignores scale, and its fourth powers could overflow or vanish
        matrix /= max(matrix.max(), -matrix.min())
    first, second = (matrix @ matrix.T for matrix in pair)
    return float(gram_alignment(first, second, debiased=debiased))


def _whiten(
    given: np.ndarray, centred: Matrix, name: str
) -> tuple[Matrix, Float[np.ndarray, "width rank"]]:
    """An orthonormal basis of the columns' span, and the weights that give it."""
    require_measurable(np.ptp(centred, axis=0), f"A column of {name}")
    norms = np.linalg.norm(centred, axis=0)
    norms[norms == 0] = np.inf  # the columns' units must not decide the rank
    left, singular, right = np.linalg.svd(centred / norms, full_matrices=False)
    kept = above_rounding(singular, right, rounding_of(given) / norms, len(centred))
    kept[: numerical_rank(singular)] = True
    return left[:, kept], right[kept].T / singular[kept] / norms[:, None]


def cca(x: ArrayLike, y: ArrayLike) -> CCAResult:
    """Canonical correlations: the cosines of the angles between the spans of centred x and y.

    >>> x = np.random.default_rng(0).normal(size=(20, 2))
    >>> cca(x, x @ [[1, 2], [3, 4]]).correlations.round(6).tolist()
    [1.0, 1.0]
    """
    given_x, given_y = as_numpy(x, "x"), as_numpy(y, "y")
    x, y = _centred_pair(given_x, given_y)
    if x.shape[1] + y.shape[1] >= len(x):
        raise InputError(
            f"With {len(x)} rows and widths {x.shape[1]} and {y.shape[1]}, CCA finds a correlation "
            "of 1 in any data. Project onto fewer dimensions first, with pca or centroid_pca."
        )
    x_span, x_weights = _whiten(given_x, x, "x")
    y_span, y_weights = _whiten(given_y, y, "y")
    left, correlations, right = np.linalg.svd(x_span.T @ y_span, full_matrices=False)
    both = np.vstack([x_weights @ left, y_weights @ right.T]) * np.sqrt(len(x))
    both = fix_signs(both.T).T
    return CCAResult(correlations.clip(0, 1), both[: x.shape[1]], both[x.shape[1] :])
