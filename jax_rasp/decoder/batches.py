"""The batches that a decoder is trained on, each sequence at a random position."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
    batch, count = as_batch(rows, settings.data.vocab_size), settings.decoder.positions
    room = count if settings.training.wrap_offsets else count - lengths_of(rows) + 1
    offsets = rng.integers(room, size=size, dtype=np.int32)
    gaps = rng.integers(count, size=size, dtype=np.int32)
    gaps *= rng.random(size) < settings.training.position_gaps
    is_output = (rows[:, :-1] == BOS).cumsum(axis=1) == 2
    positions = batch.positions + offsets[:, None] + gaps[:, None] * is_output
    return batch._replace(positions=positions % count)


def training_batches(task: Task, settings: DecoderSettings, first_step: int = 0) -> Iterator[Batch]:
    """The batch of every step from `first_step` on; a step's batch is the same from any start.

    Sequences are drawn in large chunks, the next one in a thread while this one is trained on.
    """
    size = settings.training.batch_size
    steps_per_chunk = max(1, _CHUNK_SEQUENCES // size)
    draw = partial(_training_chunk, task, settings, size=steps_per_chunk * size)
    with ThreadPoolExecutor(max_workers=1) as sampler:
        upcoming = sampler.submit(draw, first_step // steps_per_chunk)
        for step in range(first_step, settings.steps):
            index, place = divmod(step, steps_per_chunk)
            if place == 0 or step == first_step:
                chunk = upcoming.result()
                if (index + 1) * steps_per_chunk < settings.steps:
                    upcoming = sampler.submit(draw, index + 1)
            yield Batch(*(array[place * size : (place + 1) * size] for array in chunk))
