"""Mode: write the commonest item of the input. A task of Zhou et al."""

from collections import Counter

import numpy as np

from jax_rasp.rasp import (
    BOS,
    EOS,
    argmax,
    full,
    index_select,
    mask,
    maximum,
    named,
    num_prev,
    where,
)
from jax_rasp.sequences import Seq

TOKENS = {"item": range(20)}


def sample(rng: np.random.Generator, size: int) -> list[int]:
    inputs = rng.choice(rng.choice(20, 5, replace=False), size).tolist()
    ranked = Counter(inputs).most_common()
    leaders = [item for item, count in ranked if count == ranked[0][1]]
    if len(leaders) > 1:  # a tie has no answer, so one leader takes a place from another
        winner, loser = rng.permutation(leaders)[:2].tolist()
        inputs[rng.choice([at for at, item in enumerate(inputs) if item == loser])] = winner
    return inputs


def answer(inputs: list[int]) -> list[int]:
    return [Counter(inputs).most_common(1)[0][0]]


def program(x: Seq) -> Seq:
    tally = mask(num_prev(x, x), x >= 0)
    named("top_count", maximum(tally))
    leader = named("leader", index_select(x, argmax(tally)))
    return where(x == BOS, leader, full(x, EOS))
