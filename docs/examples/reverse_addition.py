"""Add two numbers, writing the last digit first. A task of Zhou et al.

An index hint stands before each digit and names its column, and both numbers get a leading zero.
With the hints a, b and c, 54 + 37 is `a 0 b 5 c 4 + a 0 b 3 c 7`, and its sum `c 1 b 9 a 0`.
"""

import numpy as np

from jax_rasp.rasp import (
    BOS,
    EOS,
    NULL,
    cumsum,
    equals,
    full,
    indices,
    kqv,
    mask,
    maximum,
    named,
    shift_right,
    where,
)
from jax_rasp.sequences import Seq

PLUS = 10
HINTS = range(11, 31)
TOKENS = {"digit": range(10), "plus": PLUS, "hint": HINTS}
MAX_SIZE = len(HINTS) - 1
SETTINGS = {"train_length": 41, "test_length": 83}  # five digits, and twelve


def sample(rng: np.random.Generator, size: int) -> list[int]:
    hints = rng.integers(HINTS.start, HINTS.stop - size) + np.arange(size + 1)
    first, second = (
        np.column_stack([hints, [0, *rng.integers(10, size=size)]]).ravel().tolist()
        for _ in range(2)
    )
    return [*first, PLUS, *second]


def answer(inputs: list[int]) -> list[int]:
    first, second = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 + 1 :]
    total = sum(int("".join(map(str, number[1::2]))) for number in (first, second))
    columns = enumerate(reversed(first[::2]))
    return [token for place, hint in columns for token in (hint, total // 10**place % 10)]


def program(x: Seq) -> Seq:
    before = shift_right(x, 1)
    part = cumsum((x == PLUS) | (x == BOS))  # 1 and 2 are the numbers, and 3 is the sum

    def digit(of_part: int, hint: Seq) -> Seq:
        return kqv(mask(before, part == of_part, NULL), hint, x, equals)

    column = maximum(mask(indices(x), x > PLUS))
    hint = kqv(indices(x), column, x, equals)
    both = named("column_sum", digit(1, hint) + digit(2, hint))
    # The column to the right overflowed if its written digit is less than its two inputs.
    carry = named("carry", digit(3, hint + 1) < digit(1, hint + 1) + digit(2, hint + 1))
    leftmost = kqv(indices(x), full(x, 1), x, equals)
    next_hint = where(hint == leftmost, full(x, EOS), hint - 1)
    return where(x == BOS, hint, where(x > PLUS, (both + carry) % 10, next_hint))
