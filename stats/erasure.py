"""Replace or remove the part of an activation that lies in a subspace."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stats.checks import (
    Labels,
    Matrix,
    as_floats,
    as_matrix,
    as_numpy,
    as_vectors,
    encode_classes,
    one_hot,
    require_measurable,
    whole_number,
)
from stats.errors import InputError
from stats.spectrum import (
    FINEST,
    Axes,
    Singular,
    above_rounding,
    axes_by_gram,
    centre,
    refined,
    rounding_of,
)

_ORTHONORMAL = 0.02  # a basis that was rounded to bfloat16 is this close
_SURELY_SIGNAL = 1e-5  # of the largest spread: far above float32's rounding


def edited(
    x: Float[np.ndarray, "*row width"],
    read: Float[np.ndarray, "k width"],
    write: Float[np.ndarray, "k width"],
    toward: Float[np.ndarray, "*#row width"],
) -> Float[np.ndarray, "*row width"]:
    """x + (toward − x) readᵀ write. Every swap and erasure is a case of it."""
    return x + (toward - x) @ read.T @ write


def require_orthonormal(basis: Float[np.ndarray, "k width"]) -> None:
    if len(basis) and np.abs(np.linalg.eigvalsh(basis @ basis.T) - 1).max() > _ORTHONORMAL:
        raise InputError(
            "The rows of basis must be orthonormal. np.linalg.qr(basis.T)[0].T makes them so."
        )


def _moved(
    x: ArrayLike, toward: ArrayLike, basis: ArrayLike, x_name: str, toward_name: str
) -> Float[np.ndarray, "*row width"]:
    basis = as_matrix(basis, "basis")
    gram, width = basis @ basis.T, basis.shape[1]
    read = basis
    if np.abs(gram - np.eye(len(basis))).max() > 1e-12:
        require_orthonormal(basis)
        read = np.linalg.solve(gram, basis)  # so that a rounded basis still projects exactly
    x, toward = as_vectors(x, x_name, width), as_floats(toward, toward_name)
    toward = as_vectors(np.full(width, toward) if toward.ndim == 0 else toward, toward_name, width)
    try:
        np.broadcast_shapes(x.shape, toward.shape)
    except ValueError as error:
        raise InputError(
            f"{toward_name} must be one vector, or one for each of {x_name}'s: "
            f"{toward.shape} does not fit {x.shape}."
        ) from error
    return edited(x, read, basis, toward)


def patch(
    target: ArrayLike, source: ArrayLike, basis: ArrayLike
) -> Float[np.ndarray, "*row width"]:
    """`target` with its part in the subspace taken from `source`: t + BᵀB(s − t).

    >>> patch([1, 2, 3], [7, 8, 9], [[0, 1, 0]]).tolist()
    [1.0, 8.0, 3.0]
    """
    return _moved(target, source, basis, "target", "source")


def ablate(
    x: ArrayLike, basis: ArrayLike, mean: ArrayLike = 0.0
) -> Float[np.ndarray, "*row width"]:
    """`x` with its part in the subspace set to zero, or to that of `mean`.

    >>> ablate([1, 2, 3], [[0, 1, 0]]).tolist()
    [1.0, 0.0, 3.0]
    """
    return _moved(x, mean, basis, "x", "mean")


@dataclass(frozen=True)
class Eraser:
    """The map x − writeᵀ read (x − mean). With read = write, it is an orthogonal projection."""

    read: Float[np.ndarray, "k width"]
    write: Float[np.ndarray, "k width"]
    mean: Float[np.ndarray, " width"]

    @classmethod
    def along(cls, basis: Float[np.ndarray, "k width"], mean: np.ndarray | None = None) -> "Eraser":
        """Sets the part in an orthonormal basis to that of `mean`, or else to zero."""
        return cls(basis, basis, np.zeros(basis.shape[1]) if mean is None else mean)

    @property
    def rank(self) -> int:
        return len(self.read)

    def top(self, k: int) -> "Eraser":
        """Erases only the first `k` directions, or all of them if there are fewer."""
        k = whole_number(k, "k", 0)
        return Eraser(self.read[:k], self.write[:k], self.mean)

    def erase(self, x: ArrayLike) -> Float[np.ndarray, "*row width"]:
        return edited(as_vectors(x, "x", len(self.mean)), self.read, self.write, self.mean)


def _axes_to_whiten(given: np.ndarray, centred: Matrix) -> tuple[Singular, Axes]:
    """The principal axes, but for those of mere rounding, which whitening would make a signal."""
    rows, spreads = len(centred), np.ptp(centred, axis=0)
    require_measurable(spreads.max(), "x")
    most = min(rows - 1, int(np.count_nonzero(spreads)))
    singular, axes = refined(centred, *axes_by_gram(centred), most)
    singular, axes = singular[:most], axes[:most]
    kept = singular > _SURELY_SIGNAL * singular[0]
    is_faint = (spreads > 0) & (np.linalg.norm(centred, axis=0) < 10 * FINEST * singular[0])
    if kept.all() and not is_faint.any():
        return singular, axes
    rounding = rounding_of(given)
    is_lost = is_faint & (spreads > rounding)
    if is_lost.any():
        raise InputError(
            f"Column {is_lost.argmax()} of x varies too little beside column {spreads.argmax()} "
            "to be erased. Put the columns on one scale, or leave that one out."
        )
    kept |= above_rounding(singular, axes, rounding, rows)
    return singular[kept], axes[kept]


def leace(x: ArrayLike, labels: Labels) -> Eraser:
    """The least change to `x` that gives all labels one mean, so that no linear probe can beat a
    constant (Belrose et al., "LEACE: Perfect linear concept erasure in closed form").

    Directions come by falling canonical correlation with the labels.

    >>> x = [[0, 1], [0, -1], [2, 1], [2, -1]]
    >>> leace(x, ["a", "a", "b", "b"]).erase(x).round(6).tolist()
    [[1.0, 1.0], [1.0, -1.0], [1.0, 1.0], [1.0, -1.0]]
    """
    given = as_numpy(x, "x")
    return eraser_of(given, one_hot(encode_classes(labels, len(as_matrix(given)))))


def eraser_of(given: np.ndarray, features: Float[np.ndarray, "row feature"]) -> Eraser:
    """LEACE for any features of the rows: no linear function of x then correlates with them."""
    centred, mean = centre(as_matrix(given))
    if not centred.any():
        return Eraser(centred[:0], centred[:0], mean)
    singular, axes = _axes_to_whiten(given, centred)
    spread = singular[:, None] / np.sqrt(len(centred) - 1)
    # Centred labels leave no room for rounding to add a direction to the labels − 1 that exist.
    sizes = np.sqrt((features**2).sum(axis=0) * len(centred))
    contrasts = (features - features.mean(axis=0)) / sizes
    cross = contrasts.T @ (centred @ (axes / spread).T)
    _, correlations, directions = np.linalg.svd(cross, full_matrices=False)
    directions = directions[correlations > 1e-8]
    return Eraser(directions @ (axes / spread), directions @ (axes * spread), mean)
