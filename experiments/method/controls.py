"""The erasures of one variable at one layer, and the random ones that they are held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from experiments.method.examples import EVERYWHERE
from stats.erasure import Eraser, edited, leace
from stats.subspace import Basis, random_basis, variance_matched_bases


@dataclass(frozen=True)
class Effort:
    """How many subspaces are tried. Each costs a pass of the model."""

    rank_step: int = 2
    """A subspace is also cut to the powers of this."""
    cut_draws: int = 10
    """The random erasures beside each cut one."""
    pairs_a_step: int = 32
    """In the search for a subspace to swap."""

    def ranks(self, whole: int) -> list[int]:
        """The powers of `rank_step` below a subspace's rank, and that rank."""
        powers = range(whole.bit_length() + 1)
        return sorted({whole, *(min(self.rank_step**power, whole) for power in powers)} - {0})


class Erasure(NamedTuple):
    eraser: Eraser
    place: str
    """The positions to which it applies."""

    def top(self, rank: int) -> "Erasure":
        return self._replace(eraser=self.eraser.top(rank))


def papers_projection(basis: Basis) -> Erasure:
    return Erasure(Eraser(basis, basis, np.zeros(basis.shape[1])), EVERYWHERE)


def random_bases(rank: int, width: int, count: int, seed: Sequence[int]) -> list[Basis]:
    rng = np.random.default_rng([*seed, rank])
    return [random_basis(rank, width, seed=rng) for _ in range(count)]


class Erasers:
    """Erasures that keep the mean of some activations, at the `place` where those were read."""

    def __init__(self, x: Float[np.ndarray, "row width"], place: str, seed: int) -> None:
        self._x, self._place, self._seed, self.width = x, place, seed, x.shape[1]
        self._mean = x.mean(axis=0, dtype=np.float64)
        # Few rows with the covariance of x, up to scale: matching variance needs no more.
        triangle = np.asarray(np.linalg.qr(x - self._mean, mode="r"))
        self._spread = np.vstack([triangle, -triangle])

    def mean_kept(self, basis: Basis) -> Erasure:
        return Erasure(Eraser(basis, basis, self._mean), self._place)

    def leace(self, labels: np.ndarray) -> Erasure:
        return Erasure(leace(self._x, labels), self._place)

    def _squared_change(self, erasure: Erasure) -> float:
        """Its mean over the rows that stand for the activations."""
        eraser, x = erasure.eraser, self._spread
        change = edited(x, eraser.read, eraser.write, np.zeros(self.width)) - x
        return float((change**2).sum() / len(x))

    def variance_matched(self, erasure: Erasure, count: int, stream: int) -> list[Erasure]:
        """Random subspaces whose erasure changes the activations as much as `erasure` does.

        Where there is room, the draws avoid the subspace that it writes in: if that held the most
        variance, every match would be the subspace itself.
        """
        written = np.linalg.qr(erasure.eraser.write.T)[0].T
        bases = variance_matched_bases(
            self._spread,
            written,
            count,
            seed=np.random.default_rng([self._seed, stream]),
            outside=len(written) <= self.width / 4,
            target=self._squared_change(erasure),
        )
        return [self.mean_kept(basis) for basis in bases]

    def variance_removed(self, erasure: Erasure) -> float:
        """The variance of the change, as a share of the layer's."""
        total = (self._spread**2).sum() / len(self._spread)
        return self._squared_change(erasure) / max(float(total), 1e-300)
