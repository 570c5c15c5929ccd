"""The batches that a decoder is trained on, each sequence at a random position."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jax_rasp.decoder.settings import DecoderSettings
from jax_rasp.tasks.data import TRAIN_STREAM, is_scored, token_ids, training_rows
from jax_rasp.tasks.task import BOS, Rows, Task, lengths_of

_CHUNK_SEQUENCES = 32_768


class Batch(NamedTuple):
    """Model ids for next-token prediction. `scored` marks the output and its EOS."""

    inputs: Int[np.ndarray, "batch seq"]
    targets: Int[np.ndarray, "batch seq"]
    scored: Bool[np.ndarray, "batch seq"]
    positions: Int[np.ndarray, "batch seq"]


def as_batch(rows: Rows, vocab_size: int) -> Batch:
    """Whole sequences, padded with EOS, as a batch whose positions start at 0."""
    scored = is_scored(rows[:, :-1])
    positions = np.broadcast_to(np.arange(scored.shape[1], dtype=np.int32), scored.shape)
    ids = token_ids(rows, vocab_size)
    return Batch(ids[:, :-1], ids[:, 1:], scored, positions)


def _training_chunk(task: Task, settings: DecoderSettings, index: int, size: int) -> Batch:
    rng = np.random.default_rng([settings.seed, TRAIN_STREAM, index])
    rows = training_rows(task, settings.data, rng, size)
    lengths = lengths_of(rows)
    batch = as_batch(rows, settings.data.vocab_size)
    room = (
        settings.decoder.positions
        if settings.training.wrap_offsets
        else settings.decoder.positions - lengths + 1
    )
    offsets = rng.integers(room, size=size, dtype=np.int32)
    gaps = rng.integers(settings.decoder.positions, size=size, dtype=np.int32)
    gaps *= rng.random(size) < settings.training.position_gaps
    is_output = (rows[:, :-1] == BOS).cumsum(axis=1) == 2
    positions = batch.positions + offsets[:, None] + gaps[:, None] * is_output
    return batch._replace(positions=positions % settings.decoder.positions)


def training_batches(task: Task, settings: DecoderSettings, first_step: int = 0) -> Iterator[Batch]:
    """The batch of every step from `first_step` on; a step's batch is the same from any start.

    Sequences are drawn in large chunks, the next one in a thread while this one is trained on.
    """
    steps_per_chunk = max(1, _CHUNK_SEQUENCES // settings.training.batch_size)
    size = steps_per_chunk * settings.training.batch_size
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
            rows = slice(
                place * settings.training.batch_size, (place + 1) * settings.training.batch_size
            )
            yield Batch(*(array[rows] for array in chunk))
