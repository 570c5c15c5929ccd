"""Training and test sets that share no sequence.

A sequence is held out or not by a hash of its content. The split so holds for an endless stream,
and for a task like count, whose few distinct sequences are each drawn many times.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from jaxtyping import Bool

from jax_rasp.tasks.config import DataConfig
from jax_rasp.tasks.task import BOS, EOS, Rows, Task, padded
from stats.errors import InputError

_MAX_DRAWS = 64
TRAIN_STREAM, _TEST_STREAM, _SPLIT_STREAM, _PROBE_STREAM = range(4)


def token_ids(tokens: Rows, vocab_size: int) -> Rows:
    """Items keep their numbers; the negative markers wrap to the last two ids."""
    return tokens % vocab_size


def is_scored(rows: Rows) -> Bool[np.ndarray, "batch seq"]:
    """The output positions: those whose next token is part of the output, or its EOS."""
    return ((rows == BOS).cumsum(axis=1) == 2) & ((rows == EOS).cumsum(axis=1) == 1)


def is_held_out(rows: Rows, data: DataConfig) -> Bool[np.ndarray, " batch"]:
    rng = np.random.default_rng([data.seed, _SPLIT_STREAM])
    weights = rng.integers(2**64, size=rows.shape[1], dtype=np.uint64)
    hashes = (rows - EOS).astype(np.uint64) @ weights
    # SplitMix64's finaliser: without it, neighbouring sequences would fall in a regular pattern.
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes / 2.0**64 < data.holdout


def lengths_up_to(task: Task, data: DataConfig, longest: int) -> Sequence[int]:
    possible = task.lengths(data.items)
    if longest < possible[0]:
        raise InputError(
            f"The shortest {task.name} sequence has {possible[0]} tokens, "
            f"so train_length and test_length cannot be {longest}."
        )
    # Only a range ends where the vocabulary does. A list ends where its sampler does.
    if isinstance(possible, range) and longest >= possible[-1] + possible.step:
        raise InputError(
            f"With vocab_size {data.vocab_size}, {task.name} sequences reach {possible[-1]} "
            f"tokens, not {longest}. Raise vocab_size, or lower train_length and test_length."
        )
    return possible[: bisect_right(possible, longest)]


def _not_held_out(draw: Callable[[int], Rows], count: int, data: DataConfig, what: str) -> Rows:
    parts, missing = [], count
    for _ in range(_MAX_DRAWS):
        drawn = draw(int(missing / (1 - data.holdout)) + 32)
        parts.append(drawn[~is_held_out(drawn, data)])
        missing -= len(parts[-1])
        if missing <= 0:
            return np.vstack(parts)[:count]
    raise InputError(f"Almost every {what} is held out. Lower holdout, or raise vocab_size.")


def training_rows(task: Task, data: DataConfig, rng: np.random.Generator, size: int) -> Rows:
    """Sequences that are not held out, drawn with replacement and padded with EOS."""
    longest = data.train_length
    if mixed := task.sample_mixed:
        what = f"{task.name} sequence"
        return _not_held_out(lambda count: mixed(rng, count, longest), size, data, what)
    lengths = rng.choice(lengths_up_to(task, data, longest), size=size)
    rows = np.full((size, longest), EOS, dtype=np.int32)

    def draw(length: int, count: int) -> Rows:
        return task.sample(rng, count, length, data.items)

    for length, count in zip(*np.unique(lengths, return_counts=True), strict=True):
        what = f"{task.name} sequence of {length} tokens"
        rows[lengths == length, :length] = _not_held_out(partial(draw, length), count, data, what)
    return rows


def unseen_rows(task: Task, data: DataConfig, length: int) -> Rows:
    """Up to `test_samples` distinct sequences of one length that training never draws."""
    rng = np.random.default_rng([data.seed, _TEST_STREAM, length])
    found: dict[bytes, np.ndarray] = {}
    for _ in range(_MAX_DRAWS):
        drawn = task.sample(rng, 16 * data.test_samples, length, data.items)
        if length <= data.train_length:
            drawn = drawn[is_held_out(drawn, data)]
        known = len(found)
        found.update((row.tobytes(), row) for row in drawn)
        if len(found) >= data.test_samples or 0 < known == len(found):
            break
    rows = list(found.values())[: data.test_samples]
    return np.array(rows, dtype=np.int32).reshape(-1, length)


def unseen_set(task: Task, data: DataConfig, parts: Mapping[int, slice]) -> Rows:
    """For each length, a part of its unseen sequences. All are padded to the longest."""
    found = (unseen_rows(task, data, length)[part] for length, part in parts.items())
    return padded((row for rows in found for row in rows), max(parts))


def fitting_rows(task: Task, data: DataConfig, draws: int) -> Rows:
    """Distinct sequences like those of training, to fit probes on. None of them is held out."""
    rng = np.random.default_rng([data.seed, _PROBE_STREAM])
    return np.unique(training_rows(task, data, rng, draws), axis=0)
