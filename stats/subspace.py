"""Linear subspaces: fitted to labels, fitted to variance, or drawn at random."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.linalg import null_space
from scipy.optimize import brentq

from stats.checks import (
    Labels,
    Matrix,
    as_matrix,
    as_vectors,
    encode,
    generator,
    group_means,
    require_measurable,
    whole_number,
)
from stats.errors import InputError
from stats.spectrum import axes_by_gram, centre, numerical_rank, refined

Basis = Float[np.ndarray, "k width"]  # orthonormal rows

_MAX_TILT = 12.0
_MEAN_ROUNDING = 1e-14  # of a mean, as a share of the values that it is taken over


@dataclass(frozen=True)
class Components:
    """Principal directions through a mean, in order of falling variance."""

    basis: Basis
    mean: Float[np.ndarray, " width"]
    variance: Float[np.ndarray, " k"]
    """Of the fitted points, along each direction."""
    explained: Float[np.ndarray, " k"]
    """The same, as a share of their whole variance."""

    def project(self, x: ArrayLike) -> Float[np.ndarray, "*row k"]:
        """Coordinates of `x` in the basis, measured from the mean."""
        return (as_vectors(x, "x", len(self.mean)) - self.mean) @ self.basis.T


def fix_signs(basis: Basis) -> Basis:
    """Make each row's largest entry positive, so that no result depends on the LAPACK in use."""
    largest = np.abs(basis).round(12).argmax(axis=1)
    return basis * np.sign(basis[np.arange(len(basis)), largest])[:, None]


def _principal_axes(
    points: Matrix, k: int | None, what: str, noise: float = 0, most: int | None = None
) -> Components:
    """A direction whose singular value is not above `noise` does not count toward the rank."""
    centred, mean = centre(points)
    require_measurable(np.maximum(centred.max(), -centred.min()), "x")
    k = None if k is None else whole_number(k, "k", 1)
    singular, axes = axes_by_gram(centred, k or most)
    rank = min(numerical_rank(singular), int((singular > noise).sum()), len(points) - 1)
    if rank == 0:
        raise InputError(f"The {len(points)} {what} are all the same, so they span no subspace.")
    k = min(rank, most or rank) if k is None else k
    if k > rank:
        raise InputError(f"k must be from 1 to {rank}, the rank of the {len(points)} {what}.")
    singular, axes = refined(centred, singular, axes, k)
    squares = singular**2
    variance, explained = squares[:k] / (len(points) - 1), squares[:k] / squares.sum()
    return Components(fix_signs(axes[:k]), mean, variance, explained)


def pca(x: ArrayLike, k: int | None = None) -> Components:
    """The `k` directions of most variance; by default, all with over 10⁻⁷ of the first's spread."""
    return _principal_axes(as_matrix(x), k, "rows")


def leading_axes(x: ArrayLike, most: int) -> Basis:
    """`pca(x).basis[:most]`, without the work of the other directions."""
    return _principal_axes(as_matrix(x), None, "rows", most=most).basis


def centroid_pca(x: ArrayLike, labels: Labels, k: int | None = None) -> Components:
    """The top `k` principal directions of the labels' mean vectors (Yuan and Su's FARS).

    Each label weighs the same, whatever its number of rows. `k` is at most labels − 1.

    >>> x = [[0, 5], [0, -5], [2, 5], [2, -5]]
    >>> fit = centroid_pca(x, ["a", "a", "b", "b"], 1)
    >>> fit.basis.round().tolist(), fit.mean.tolist()
    ([[1.0, 0.0]], [1.0, 0.0])
    """
    x = as_matrix(x)
    # A large offset would round each centroid in its own way. Taking it off costs a copy.
    has_offset = np.abs(x[0]).max() > 100 * np.abs(x[-1] - x[0]).max()
    origin, shifted = (x[0], x - x[0]) if has_offset else (0, x)
    centroids = group_means(shifted, encode(labels, len(x)))
    noise = _MEAN_ROUNDING * float(np.linalg.norm(shifted))
    fit = _principal_axes(centroids, k, "centroids", noise)
    return replace(fit, mean=origin + fit.mean)


def _orthonormal(rows: Float[np.ndarray, "k width"]) -> Basis:
    return fix_signs(np.linalg.qr(rows.T)[0].T)


def random_basis(k: int, width: int, *, seed: int | np.random.Generator = 0) -> Basis:
    """A subspace drawn uniformly among those of `k` dimensions."""
    width = whole_number(width, "width", 1)
    k = whole_number(k, "k", 1)
    if k > width:
        raise InputError(f"k must be from 1 to the width, {width}, not {k}.")
    return _orthonormal(generator(seed).normal(size=(k, width)))


def variance_matched_bases(
    x: ArrayLike,
    basis: Basis,
    count: int,
    *,
    rows: Bool[np.ndarray, " row"] | slice = slice(None),
    seed: int | np.random.Generator = 0,
    outside: bool = False,
    target: float | None = None,
) -> Float[np.ndarray, "count k width"]:
    """Random subspaces of the rank of `basis` that hold as much of `x[rows]`, about x's mean.

    Uniform directions are tilted by a power of the covariance of `x`, and the power is solved for.
    When `basis` holds nearly the most or the least that any can, the nearest match is returned.
    That is then `basis` itself, unless `outside` keeps the draws orthogonal to it.
    `target` is another mean squared length to hold, in place of that in `basis`.
    """
    x = as_matrix(x)
    rng = np.random.default_rng(seed)
    if target is None:
        target = float((((x[rows] - x.mean(axis=0)) @ basis.T) ** 2).sum(axis=1).mean())
    if not outside:
        return _tilted_bases(x, rows, len(basis), target, count, rng)
    rest = null_space(basis).T
    return _tilted_bases(x @ rest.T, rows, len(basis), target, count, rng) @ rest


def _tilted_bases(
    x: Matrix, rows: np.ndarray | slice, k: int, target: float, count: int, rng: np.random.Generator
) -> Float[np.ndarray, "count k width"]:
    width = x.shape[1]
    if not np.ptp(x, axis=0).any():  # every subspace holds the same: nothing
        return np.stack([random_basis(k, width, seed=rng) for _ in range(count)])
    axes = pca(x)
    deviations = axes.project(x[rows])
    # Directions of less variance than this are hardly tilted, toward or away.
    floor = np.clip(target / k, 1e-9 * axes.variance[0], axes.variance.sum() / width)

    def draw() -> Basis:
        uniform = random_basis(k, width, seed=rng)
        along = uniform @ axes.basis.T
        # The rows lie along the axes, so the search needs only the shape of what is outside them.
        outside = np.linalg.qr((uniform - along @ axes.basis).T, mode="r")

        def stretch(power: float) -> Float[np.ndarray, " axis"]:
            factors = (1 + axes.variance / floor) ** power
            # Past this ratio the weaker directions are lost to rounding.
            return np.minimum(factors, 1e8 * np.sort(factors)[-k:][0])

        def tilted(power: float) -> Basis:
            return _orthonormal(uniform + (along * (stretch(power) - 1)) @ axes.basis)

        def excess(power: float) -> float:
            columns = np.linalg.qr(np.vstack([(along * stretch(power)).T, outside]))[0]
            held = deviations @ columns[: len(axes.basis)]
            return float((held**2).sum() / len(deviations)) - target

        bound = _MAX_TILT if excess(0) < 0 else -_MAX_TILT
        reachable = excess(bound) * bound > 0
        return tilted(brentq(excess, 0, bound, xtol=1e-4) if reachable else bound)

    return np.stack([draw() for _ in range(count)])
