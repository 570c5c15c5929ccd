"""The erasures of one variable at one layer, and the random ones that they are held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from experiments.method.verdicts import near_width
from stats.erasure import Eraser, edited, leace
from stats.subspace import Basis, random_basis, variance_matched_bases

# These keep the mean and touch only the marked positions, where they were fitted.
CONTROLLED = ("centred", "leace")


@dataclass(frozen=True)
class Effort:
    """How many subspaces are tried. Each costs a pass of the model."""

    rank_step: int = 2
    """A subspace is also cut to the powers of this."""
    cut_draws: int = 10
    """The random erasures beside each cut one."""
    pairs_a_step: int = 32
    """In the search for a subspace to swap."""


class Erasure(NamedTuple):
    eraser: Eraser
    everywhere: bool = False
    """Whether it applies to a whole text, or only to its marked positions."""


def swept_ranks(whole: int, step: int = 2) -> list[int]:
    """The powers of `step` below a subspace's rank, and that rank."""
    return sorted({min(step**power, whole) for power in range(whole.bit_length() + 1)} - {0})


def papers_projection(basis: Basis) -> Erasure:
    return Erasure(Eraser(basis, basis, np.zeros(basis.shape[1])), everywhere=True)


def random_bases(rank: int, width: int, count: int, seed: Sequence[int]) -> list[Basis]:
    rng = np.random.default_rng([*seed, rank])
    return [random_basis(rank, width, seed=rng) for _ in range(count)]


class Erasers:
    """One variable at one layer, from the activations that its probe was fitted on."""

    def __init__(
        self,
        x: Float[np.ndarray, "row width"],
        labels: np.ndarray,
        probe: Basis,
        seed: int,
        rank_step: int = 2,
    ) -> None:
        self.width, self._seed, self._rank_step = x.shape[1], seed, rank_step
        self._mean = x.mean(axis=0, dtype=np.float64)
        # Few rows with the covariance of x, up to scale: matching variance needs no more.
        triangle = np.asarray(np.linalg.qr(x - self._mean, mode="r"))
        self._spread = np.vstack([triangle, -triangle])
        self._shuffled = cache(
            lambda *draw: leace(x, np.random.default_rng([seed, *draw]).permutation(labels))
        )
        self._whole = {
            "probe": papers_projection(probe),
            "centred": self._mean_kept(probe),
            "leace": Erasure(leace(x, labels)),
        }

    def _mean_kept(self, basis: Basis) -> Erasure:
        return Erasure(Eraser(basis, basis, self._mean))

    def rank(self, method: str) -> int:
        return self._whole[method].eraser.rank

    def ranks(self, method: str) -> list[int]:
        return swept_ranks(self.rank(method), self._rank_step)

    def erasure(self, method: str, rank: int) -> Erasure:
        whole = self._whole[method]
        return whole._replace(eraser=whole.eraser.top(rank))

    def candidates(self) -> list[tuple[str, int]]:
        """The erasures that could tell use from damage: those that leave enough of the layer."""
        ranks = [(method, rank) for method in CONTROLLED for rank in self.ranks(method)]
        return [(method, rank) for method, rank in ranks if not near_width(rank, self.width)]

    def variance_matched(self, erasure: Erasure, count: int, stream: int) -> list[Erasure]:
        """Random subspaces that hold as much variance as the one that `erasure` writes in.

        LEACE changes the activations less than removing that subspace would, so the match errs
        on the harsh side. Where there is room, the draws avoid that subspace: if it held the most
        variance, every match would be the subspace itself.
        """
        written = np.linalg.qr(erasure.eraser.write.T)[0].T
        rng = np.random.default_rng([self._seed, stream])
        outside = len(written) <= self.width / 4
        bases = variance_matched_bases(self._spread, written, count, seed=rng, outside=outside)
        return [self._mean_kept(basis) for basis in bases]

    def random(self, method: str, rank: int, count: int, stream: int) -> list[Erasure]:
        """Erasures of the same kind and rank that know nothing of the variable.

        LEACE projects obliquely, which can do far more harm than any orthogonal projection. So its
        control is LEACE itself, under shuffled labels.
        """
        if method == "leace":
            return [Erasure(self._shuffled(stream, draw).top(rank)) for draw in range(count)]
        bases = random_bases(rank, self.width, count, [self._seed, stream])
        return [self._mean_kept(basis) for basis in bases]

    def variance_removed(self, erasure: Erasure) -> float:
        """The variance of the change, as a share of the layer's."""
        eraser = erasure.eraser
        change = (
            edited(self._spread, eraser.read, eraser.write, np.zeros(self.width)) - self._spread
        )
        return float((change**2).sum() / max((self._spread**2).sum(), 1e-300))
