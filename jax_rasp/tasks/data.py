"""Training batches and test sets that share no sequence.

A sequence is held out or not by a hash of its content. The split so holds for an endless stream,
and for a task like count, whose few distinct sequences are each drawn many times.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jax_rasp.decoder.settings import Settings
from jax_rasp.tasks.task import BOS, EOS, Rows, Task, lengths_of, padded
from stats.errors import InputError

_CHUNK_SEQUENCES = 32_768
_MAX_DRAWS = 64
_TRAIN_STREAM, _TEST_STREAM, _SPLIT_STREAM, _PROBE_STREAM = range(4)
# Sequences are scored in a few shapes, since each shape is compiled.
_LENGTH_STEP = 32
_ROWS_PER_CALL = 16


class Batch(NamedTuple):
    """Model ids for next-token prediction. `scored` marks the output and its EOS."""

    inputs: Int[np.ndarray, "batch seq"]
    targets: Int[np.ndarray, "batch seq"]
    scored: Bool[np.ndarray, "batch seq"]
    positions: Int[np.ndarray, "batch seq"]


def token_ids(tokens: Rows, vocab_size: int) -> Rows:
    """Items keep their numbers; the negative markers wrap to the last two ids."""
    return tokens % vocab_size


def is_scored(rows: Rows) -> Bool[np.ndarray, "batch seq"]:
    """The output positions: those whose next token is part of the output, or its EOS."""
    return ((rows == BOS).cumsum(axis=1) == 2) & ((rows == EOS).cumsum(axis=1) == 1)


def as_batch(rows: Rows, vocab_size: int) -> Batch:
    """Whole sequences, padded with EOS, as a batch whose positions start at 0."""
    scored = is_scored(rows[:, :-1])
    positions = np.broadcast_to(np.arange(scored.shape[1], dtype=np.int32), scored.shape)
    ids = token_ids(rows, vocab_size)
    return Batch(ids[:, :-1], ids[:, 1:], scored, positions)


def fixed_batches(rows: Rows, settings: Settings) -> Iterator[tuple[np.ndarray, Batch]]:
    """Padded rows of any lengths, regrouped into batches of a few shapes.

    Each batch comes with the numbers of the rows that it starts with. The rest is filler.
    """
    lengths = lengths_of(rows)
    widths = np.minimum(lengths + -lengths % _LENGTH_STEP, settings.positions)
    for width in np.unique(widths):
        members = np.flatnonzero(widths == width)
        for start in range(0, len(members), _ROWS_PER_CALL):
            numbers = members[start : start + _ROWS_PER_CALL]
            call = np.full((_ROWS_PER_CALL, width), EOS, dtype=np.int32)
            call[: len(numbers), : rows.shape[1]] = rows[numbers, :width]
            yield numbers, as_batch(call, settings.vocab_size)


def is_held_out(rows: Rows, settings: Settings) -> Bool[np.ndarray, " batch"]:
    rng = np.random.default_rng([settings.seed, _SPLIT_STREAM])
    weights = rng.integers(2**64, size=rows.shape[1], dtype=np.uint64)
    hashes = (rows - EOS).astype(np.uint64) @ weights
    # SplitMix64's finaliser: without it, neighbouring sequences would fall in a regular pattern.
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes / 2.0**64 < settings.holdout


def lengths_up_to(task: Task, settings: Settings, longest: int) -> Sequence[int]:
    possible = task.lengths(settings.items)
    if longest < possible[0]:
        raise InputError(
            f"The shortest {task.name} sequence has {possible[0]} tokens, "
            f"so train_length and test_length cannot be {longest}."
        )
    # Only a range ends where the vocabulary does. A list ends where its sampler does.
    if isinstance(possible, range) and longest >= possible[-1] + possible.step:
        raise InputError(
            f"With vocab_size {settings.vocab_size}, {task.name} sequences reach {possible[-1]} "
            f"tokens, not {longest}. Raise vocab_size, or lower train_length and test_length."
        )
    return possible[: bisect_right(possible, longest)]


def _not_held_out(draw: Callable[[int], Rows], count: int, settings: Settings, what: str) -> Rows:
    parts, missing = [], count
    for _ in range(_MAX_DRAWS):
        drawn = draw(int(missing / (1 - settings.holdout)) + 32)
        parts.append(drawn[~is_held_out(drawn, settings)])
        missing -= len(parts[-1])
        if missing <= 0:
            return np.vstack(parts)[:count]
    raise InputError(f"Almost every {what} is held out. Lower holdout, or raise vocab_size.")


def _training_rows(task: Task, settings: Settings, rng: np.random.Generator, size: int) -> Rows:
    longest = settings.train_length
    if mixed := task.sample_mixed:
        what = f"{task.name} sequence"
        return _not_held_out(lambda count: mixed(rng, count, longest), size, settings, what)
    lengths = rng.choice(lengths_up_to(task, settings, longest), size=size)
    rows = np.full((size, longest), EOS, dtype=np.int32)

    def draw(length: int, count: int) -> Rows:
        return task.sample(rng, count, length, settings.items)

    for length, count in zip(*np.unique(lengths, return_counts=True), strict=True):
        what = f"{task.name} sequence of {length} tokens"
        rows[lengths == length, :length] = _not_held_out(
            partial(draw, length), count, settings, what
        )
    return rows


def _training_chunk(task: Task, settings: Settings, index: int, size: int) -> Batch:
    rng = np.random.default_rng([settings.seed, _TRAIN_STREAM, index])
    rows = _training_rows(task, settings, rng, size)
    lengths = lengths_of(rows)
    batch = as_batch(rows, settings.vocab_size)
    room = settings.positions if settings.wrap_offsets else settings.positions - lengths + 1
    offsets = rng.integers(room, size=size, dtype=np.int32)
    gaps = rng.integers(settings.positions, size=size, dtype=np.int32)
    gaps *= rng.random(size) < settings.position_gaps
    is_output = (rows[:, :-1] == BOS).cumsum(axis=1) == 2
    positions = batch.positions + offsets[:, None] + gaps[:, None] * is_output
    return batch._replace(positions=positions % settings.positions)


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
                if (index + 1) * steps_per_chunk < settings.steps:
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


def unseen_set(task: Task, settings: Settings, parts: Mapping[int, slice]) -> Rows:
    """For each length, a part of its unseen sequences. All are padded to the longest."""
    found = (unseen_rows(task, settings, length)[part] for length, part in parts.items())
    return padded((row for rows in found for row in rows), max(parts))


def fitting_rows(task: Task, settings: Settings) -> Rows:
    """Distinct sequences like those of training, to fit probes on. None of them is held out."""
    rng = np.random.default_rng([settings.seed, _PROBE_STREAM])
    return np.unique(_training_rows(task, settings, rng, settings.probe_tokens), axis=0)
