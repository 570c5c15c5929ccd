"""Write the nesting depth after each bracket: `( ( ) (` gives `1 2 1 2`.

Three programs solve this task, and they part ways on sequences that no task ever shows.
"""

import numpy as np

from jax_rasp.rasp import BOS, EOS, cumsum, full, index_select, mask, named, where
from jax_rasp.sequences import Seq

MAX_SIZE = 19
OPEN, CLOSE = MAX_SIZE + 1, MAX_SIZE + 2
TOKENS = {"depth": range(MAX_SIZE + 1), "open": OPEN, "close": CLOSE}
SETTINGS = {"depth": 2, "steps": 1500, "train_length": 24, "test_length": 36, "positions": 48}


def sample(rng: np.random.Generator, size: int) -> list[int]:
    brackets: list[int] = []
    for opens in rng.random(size) < 0.55:
        is_balanced = 2 * brackets.count(OPEN) == len(brackets)
        brackets.append(OPEN if opens or is_balanced else CLOSE)
    return brackets


def answer(inputs: list[int]) -> list[int]:
    return np.cumsum(np.where(np.equal(inputs, OPEN), 1, -1)).tolist()


def _from_prompt(x: Seq, values: Seq) -> Seq:
    """What `values` has at the bracket whose depth is to be written next."""
    return index_select(values, cumsum(cumsum(x == BOS) > 1))


def _or_end(x: Seq, depth: Seq) -> Seq:
    return where(_from_prompt(x, x) == EOS, full(x, EOS), depth)


def counting(x: Seq) -> Seq:
    """Count the brackets of the prompt. It never reads its own output."""
    opened = named("opened", _from_prompt(x, cumsum(x == OPEN)))
    closed = named("closed", _from_prompt(x, cumsum(x == CLOSE)))
    return _or_end(x, opened - closed)


def recurrent(x: Seq) -> Seq:
    """Move the depth that was just written up or down, as the next bracket says."""
    opens = named("opens", _from_prompt(x, x) == OPEN)
    return _or_end(x, mask(x, x != BOS) + 2 * opens - 1)


def comparing(x: Seq) -> Seq:
    """Move the depth that was just written by one, toward the count of the prompt."""
    target = named("target", _from_prompt(x, cumsum(x == OPEN) - cumsum(x == CLOSE)))
    written = mask(x, x != BOS)
    return _or_end(x, where(target > written, written + 1, written - 1))


PROGRAMS = {"counting": counting, "recurrent": recurrent, "comparing": comparing}
