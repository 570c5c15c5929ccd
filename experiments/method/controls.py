"""The random changes that a swap or an erasure is held against."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from stats.checks import Matrix
from stats.edits import Edit, Site
from stats.erasure import Eraser, edited, eraser_of
from stats.subspace import Basis, random_basis, variance_matched_bases
from stats.variables import Variable

RANDOM_DRAWS = 5  # of the random subspaces beside a swap


def random_bases(rank: int, width: int, count: int, seed: Sequence[int]) -> list[Basis]:
    rng = np.random.default_rng(seed)
    return [random_basis(rank, width, seed=rng) for _ in range(count)]


def fitted_to_noise(x: Matrix, rank: int, count: int, seed: int) -> list[Basis]:
    """The subspaces of random labels. They lean toward whatever varies most among the rows."""
    labels = np.random.default_rng(seed).normal(size=(count, rank, len(x)))
    return [np.linalg.qr(gaps.T)[0].T for gaps in labels @ (x - x.mean(axis=0))]


def as_large_as(site: Site, change: Matrix, directions: Float[np.ndarray, "row width"]) -> Edit:
    """Moves each row along its direction, by as much as its `change` would."""
    sizes, lengths = (np.linalg.norm(each, axis=1, keepdims=True) for each in (change, directions))
    return Edit.steer(site, directions * sizes / np.maximum(lengths, 1e-30))


class Erasers:
    """Erasers that keep the mean of some activations."""

    def __init__(self, x: Float[np.ndarray, "row width"], variable: Variable, seed: int) -> None:
        self._x, self._variable, self._seed, self.width = x, variable, seed, x.shape[1]
        self._mean = x.mean(axis=0, dtype=np.float64)
        # Few rows with the covariance of x, up to scale: matching variance needs no more.
        triangle = np.asarray(np.linalg.qr(x - self._mean, mode="r"))
        self._spread = np.vstack([triangle, -triangle])

    def mean_kept(self, basis: Basis) -> Eraser:
        return Eraser.along(basis, self._mean)

    def leace(self, labels: np.ndarray) -> Eraser:
        return eraser_of(self._x, self._variable.encode(labels))

    def reordered(self, labels: np.ndarray, draw: int) -> Eraser:
        """LEACE for a shuffled order of an ordered variable's values. What that shares with the
        true order is taken out, since a chance correlation would let it erase a line whole."""
        order = np.random.default_rng([self._seed, draw]).permutation(labels.max() + 1)
        true = np.c_[self._variable.encode(labels), self._variable.targets(labels)]
        shuffled = self._variable.encode(order[labels])[:, 1:]  # the first feature is constant
        return eraser_of(self._x, shuffled - true @ np.linalg.lstsq(true, shuffled)[0])

    def _squared_change(self, eraser: Eraser) -> float:
        """Its mean over the rows that stand for the activations."""
        x = self._spread
        change = edited(x, eraser.read, eraser.write, np.zeros(self.width)) - x
        return float((change**2).sum() / len(x))

    def variance_matched(self, eraser: Eraser, count: int, stream: int) -> list[Eraser]:
        """Random subspaces whose erasure changes the activations as much as `eraser` does.

        Where there is room, the draws avoid the subspace that it writes in: if that held the most
        variance, every match would be the subspace itself.
        """
        written = np.linalg.qr(eraser.write.T)[0].T
        bases = variance_matched_bases(
            self._spread,
            written,
            count,
            seed=np.random.default_rng([self._seed, stream]),
            outside=len(written) <= self.width / 4,
            target=self._squared_change(eraser),
        )
        return [self.mean_kept(basis) for basis in bases]

    def variance_removed(self, eraser: Eraser) -> float:
        """The variance of the change, as a share of the layer's."""
        total = (self._spread**2).sum() / len(self._spread)
        return self._squared_change(eraser) / max(float(total), 1e-300)
