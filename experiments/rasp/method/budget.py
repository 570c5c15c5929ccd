"""How many subspaces are tried. Each costs a pass of the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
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
