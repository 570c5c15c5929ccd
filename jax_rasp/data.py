"""Training batches and test sets that share no sequence.

A sequence is held out or not by a hash of its content. The split so holds for an endless stream,
and for a task like count, whose few distinct sequences are each drawn many times.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jax_rasp.settings import Settings
from jax_rasp.tasks.task import BOS, EOS, Rows, Task
from stats.errors import InputError

_CHUNK_SEQUENCES = 32_768
_MAX_DRAWS = 64
_TRAIN_STREAM, _TEST_STREAM, _SPLIT_STREAM = range(3)


class Batch(NamedTuple):
    """Model ids for next-token prediction. `scored` marks the output and its EOS."""

    inputs: Int[np.ndarray, "batch seq"]
    targets: Int[np.ndarray, "batch seq"]
    scored: Bool[np.ndarray, "batch seq"]
    positions: Int[np.ndarray, "batch seq"]


def token_ids(tokens: Rows, vocab_size: int) -> Rows:
    """Items keep their numbers; the negative markers wrap to the last two ids."""
    return tokens % vocab_size


def pad(rows: Rows, length: int) -> Rows:
    return np.pad(rows, ((0, 0), (0, length - rows.shape[1])), constant_values=EOS)


def as_batch(rows: Rows, vocab_size: int) -> Batch:
    """Whole sequences, padded with EOS, as a batch whose positions start at 0."""
    inputs = rows[:, :-1]
    scored = ((inputs == BOS).cumsum(axis=1) == 2) & ((inputs == EOS).cumsum(axis=1) == 1)
    positions = np.broadcast_to(np.arange(inputs.shape[1], dtype=np.int32), inputs.shape)
    ids = token_ids(rows, vocab_size)
    return Batch(ids[:, :-1], ids[:, 1:], scored, positions)


def is_held_out(rows: Rows, settings: Settings) -> Bool[np.ndarray, " batch"]:
    rng = np.random.default_rng([settings.seed, _SPLIT_STREAM])
    weights = rng.integers(2**64, size=rows.shape[1], dtype=np.uint64)
    hashes = (rows - EOS).astype(np.uint64) @ weights
    # SplitMix64's finaliser: without it, neighbouring sequences would fall in a regular pattern.
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes / 2.0**64 < settings.holdout


def lengths_up_to(task: Task, settings: Settings, longest: int) -> range:
    possible = task.lengths(settings.items)
    if longest < possible.start:
        raise InputError(
            f"The shortest {task.name} sequence has {possible.start} tokens, "
            f"so train_length and test_length cannot be {longest}."
        )
    if longest >= possible[-1] + possible.step:
        raise InputError(
            f"With vocab_size {settings.vocab_size}, {task.name} sequences reach {possible[-1]} "
            f"tokens, not {longest}. Raise vocab_size, or lower train_length and test_length."
        )
    return range(possible.start, longest + 1, possible.step)


def _training_rows(
    task: Task, settings: Settings, rng: np.random.Generator, count: int, length: int
) -> Rows:
    rows = np.empty((0, length), dtype=np.int32)
    for _ in range(_MAX_DRAWS):
        wanted = int((count - len(rows)) / (1 - settings.holdout)) + 32
        drawn = task.sample(rng, wanted, length, settings.items)
        rows = np.vstack([rows, drawn[~is_held_out(drawn, settings)]])
        if len(rows) >= count:
            return rows[:count]
    raise InputError(
        f"Almost every {task.name} sequence of {length} tokens is held out. "
        "Lower holdout, or raise vocab_size."
    )


def _training_chunk(task: Task, settings: Settings, index: int, size: int) -> Batch:
    rng = np.random.default_rng([settings.seed, _TRAIN_STREAM, index])
    lengths = rng.choice(lengths_up_to(task, settings, settings.train_length), size=size)
    rows = np.full((size, settings.train_length), EOS, dtype=np.int32)
    for length, count in zip(*np.unique(lengths, return_counts=True), strict=True):
        rows[lengths == length, :length] = _training_rows(task, settings, rng, count, length)
    batch = as_batch(rows, settings.vocab_size)
    room = settings.positions if settings.wrap_offsets else settings.positions - lengths + 1
    offsets = rng.integers(room, size=size, dtype=np.int32)
    return batch._replace(positions=(batch.positions + offsets[:, None]) % settings.positions)


def training_batches(task: Task, settings: Settings, first_step: int = 0) -> Iterator[Batch]:
    """The batch of every step from `first_step` on; a step's batch is the same from any start.

    Sequences are drawn in large chunks, the next one in a thread while this one is trained on.
    """
    steps_per_chunk = max(1, _CHUNK_SEQUENCES // settings.batch_size)
    size = steps_per_chunk * settings.batch_size
    with ThreadPoolExecutor(max_workers=1) as sampler:
        upcoming = sampler.submit(
            _training_chunk, task, settings, first_step // steps_per_chunk, size
        )
        for step in range(first_step, settings.steps):
            index, place = divmod(step, steps_per_chunk)
            if place == 0 or step == first_step:
                chunk = upcoming.result()
                upcoming = sampler.submit(_training_chunk, task, settings, index + 1, size)
            rows = slice(place * settings.batch_size, (place + 1) * settings.batch_size)
            yield Batch(*(array[rows] for array in chunk))


def unseen_rows(task: Task, settings: Settings, length: int) -> Rows:
    """Up to `test_samples` distinct sequences of one length that training never draws."""
    rng = np.random.default_rng([settings.seed, _TEST_STREAM, length])
    found: dict[bytes, np.ndarray] = {}
    for _ in range(_MAX_DRAWS):
        drawn = task.sample(rng, 16 * settings.test_samples, length, settings.items)
        if length <= settings.train_length:
            drawn = drawn[is_held_out(drawn, settings)]
        known = len(found)
        found.update((row.tobytes(), row) for row in drawn)
        if len(found) >= settings.test_samples or 0 < known == len(found):
            break
    rows = list(found.values())[: settings.test_samples]
    return np.array(rows, dtype=np.int32).reshape(-1, length)
