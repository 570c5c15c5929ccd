"""Exact match by length.

Greedy decoding reproduces an output exactly when every teacher-forced argmax is right, so one
forward pass replaces generation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jax_rasp.data import Batch, as_batch, lengths_up_to, pad, unseen_rows
from jax_rasp.model import Decoder, Edit
from jax_rasp.settings import Settings
from jax_rasp.tasks.task import EOS, Rows, Task
from jax_rasp.train import decoder_builder

# Sequences are padded to a few shapes, since each shape is compiled.
_LENGTH_STEP = 32
_ROWS_PER_CALL = 16


@dataclass(frozen=True)
class LengthScore:
    length: int
    correct: int
    n: int

    @property
    def exact_match(self) -> float:
        return self.correct / self.n

    @property
    def standard_error(self) -> float:
        return (self.exact_match * (1 - self.exact_match) / self.n) ** 0.5


def matches(model: Decoder, batch: Batch, edit: Edit | None = None) -> Bool[Array, " batch"]:
    """Whether the model writes each sequence's whole output, EOS included."""
    logits = model(jnp.asarray(batch.inputs), jnp.asarray(batch.positions), edit=edit).logits
    return jnp.all(logits.argmax(axis=-1) == batch.targets, axis=-1, where=batch.scored)


def _count_correct(match: Callable[[Batch], Array], rows: Rows, settings: Settings) -> int:
    count, length = rows.shape
    padded = pad(rows, min(length + -length % _LENGTH_STEP, settings.positions))
    padded = np.pad(padded, ((0, -count % _ROWS_PER_CALL), (0, 0)), constant_values=EOS)
    calls = np.split(padded, len(padded) // _ROWS_PER_CALL)
    results = [match(as_batch(call, settings.vocab_size)) for call in calls]
    return int(np.concatenate(results)[:count].sum())


def exact_match_by_length(task: Task, settings: Settings, params: PyTree) -> Iterator[LengthScore]:
    """Score unseen sequences of every length up to `test_length`. A length may have none."""
    build = decoder_builder(settings)
    compiled = jax.jit(lambda params, batch: matches(build(params), batch))
    match = partial(compiled, jax.device_put(params))
    for length in lengths_up_to(task, settings, settings.test_length):
        rows = unseen_rows(task, settings, length)
        correct = _count_correct(match, rows, settings) if len(rows) else 0
        yield LengthScore(length, correct, len(rows))
