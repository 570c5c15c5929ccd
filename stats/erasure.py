"""Replace or remove the part of an activation that lies in a subspace."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import Labels, as_matrix, encode, one_hot
from stats.errors import InputError
from stats.subspace import numerical_rank, pca


def edited(
    x: Float[np.ndarray, "*row width"],
    read: Float[np.ndarray, "k width"],
    write: Float[np.ndarray, "k width"],
    toward: Float[np.ndarray, "*#row width"],
) -> Float[np.ndarray, "*row width"]:
    """x + (toward − x) readᵀ write. Every swap and erasure is a case of it."""
    return x + (toward - x) @ read.T @ write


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
    return edited(target, basis, basis, np.asarray(source))


def ablate(
    x: ArrayLike, basis: ArrayLike, mean: ArrayLike = 0.0
) -> Float[np.ndarray, "*row width"]:
    """`x` with its part in the subspace set to zero, or to that of `mean`.

    >>> ablate([1, 2, 3], [[0, 1, 0]]).tolist()
    [1.0, 0.0, 3.0]
    """
    return patch(x, mean, basis)


@dataclass(frozen=True)
class Eraser:
    """The map x − writeᵀ read (x − mean). With read = write, it is an orthogonal projection."""

    read: Float[np.ndarray, "k width"]
    write: Float[np.ndarray, "k width"]
    mean: Float[np.ndarray, " width"]

    @property
    def rank(self) -> int:
        return len(self.read)

    def top(self, k: int) -> "Eraser":
        """Erases only the first `k` directions."""
        return Eraser(self.read[:k], self.write[:k], self.mean)

    def erase(self, x: ArrayLike) -> Float[np.ndarray, "*row width"]:
        return edited(np.asarray(x, dtype=np.float64), self.read, self.write, self.mean)


def leace(x: ArrayLike, labels: Labels) -> Eraser:
    """The least change to `x` that gives all labels one mean, so that no linear probe can beat a
    constant (Belrose et al., "LEACE: Perfect linear concept erasure in closed form").

    Directions come by falling canonical correlation with the labels.

    >>> x = [[0, 1], [0, -1], [2, 1], [2, -1]]
    >>> leace(x, ["a", "a", "b", "b"]).erase(x).round(6).tolist()
    [[1.0, 1.0], [1.0, -1.0], [1.0, 1.0], [1.0, -1.0]]
    """
    x = as_matrix(x)
    members = one_hot(encode(labels, len(x)))
    if not np.ptp(x, axis=0).any():
        return Eraser(x[:0], x[:0], x[0])
    axes = pca(x)
    # Whitening would blow float32's rounding noise up to the size of a signal.
    kept = numerical_rank(np.sqrt(axes.variance), precision=1e-5)
    basis, spread = axes.basis[:kept], np.sqrt(axes.variance[:kept, None])
    whitened = (x - axes.mean) @ (basis / spread).T
    cross = (members / np.sqrt(members.sum(axis=0) * len(x))).T @ whitened
    _, correlations, directions = np.linalg.svd(cross, full_matrices=False)
    directions = directions[correlations > 1e-8]
    return Eraser(directions @ (basis / spread), directions @ (basis * spread), axes.mean)
