"""Parity with a scratchpad. A task of Zhou et al.

An index hint stands before each bit. The output starts at EVEN, then names the hint of each 1 and
the parity so far, so its last token is the answer: `a 1 b 0 c 1` gives `EVEN a ODD c EVEN`.
"""

import numpy as np

from jax_rasp.rasp import BOS, EOS, NULL, full, gt, kqv, mask, named, shift_right, where
from jax_rasp.sequences import Seq

EVEN, ODD = 2, 3
HINTS = range(4, 44)
TOKENS = {"bit": range(2), "even": EVEN, "odd": ODD, "hint": HINTS}
MAX_SIZE = len(HINTS)


def sample(rng: np.random.Generator, size: int) -> list[int]:
    hints = rng.integers(HINTS.start, HINTS.stop - size + 1) + np.arange(size)
    return np.column_stack([hints, rng.integers(2, size=size)]).ravel().tolist()


def answer(inputs: list[int]) -> list[int]:
    output = [EVEN]
    for hint, bit in zip(inputs[::2], inputs[1::2], strict=True):
        if bit:
            output += [hint, ODD if output[-1] == EVEN else EVEN]
    return output


def program(x: Seq) -> Seq:
    before = shift_right(x, 1)
    is_hint = x > ODD
    place = named("place", where(is_hint, x, before))
    ones = mask(before, x == 1, NULL)
    next_one = named("next_one", kqv(ones, place, ones, gt, default=EOS, reduction="min"))
    is_odd = named("is_odd", where(is_hint, before == EVEN, x == ODD))
    return where(x == BOS, full(x, EVEN), where(is_hint, EVEN + is_odd, next_one))
