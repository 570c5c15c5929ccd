"""Exact match by length.

Greedy decoding reproduces an output exactly when every teacher-forced argmax is right, so one
forward pass replaces generation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jax_rasp.decoder.model import Decoder, Edit
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.tasks.data import Batch, fixed_batches, lengths_up_to, unseen_rows
from jax_rasp.tasks.task import Task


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


def all_right(logits: Float[Array, "batch seq vocab"], batch: Batch) -> Bool[Array, " batch"]:
    return jnp.all(logits.argmax(axis=-1) == batch.targets, axis=-1, where=batch.scored)


def matches(model: Decoder, batch: Batch, edit: Edit | None = None) -> Bool[Array, " batch"]:
    """Whether the model writes each sequence's whole output, EOS included."""
    logits = model(jnp.asarray(batch.inputs), jnp.asarray(batch.positions), edit=edit).logits
    return all_right(logits, batch)


def exact_match_by_length(task: Task, settings: Settings, params: PyTree) -> Iterator[LengthScore]:
    """Score unseen sequences of every length up to `test_length`. A length may have none."""
    build = decoder_builder(settings)
    compiled = jax.jit(lambda params, batch: matches(build(params), batch))
    match = partial(compiled, jax.device_put(params))
    for length in lengths_up_to(task, settings, settings.test_length):
        rows = unseen_rows(task, settings, length)
        results = [(match(batch), len(own)) for own, batch in fixed_batches(rows, settings)]
        correct = sum(int(np.asarray(right)[:count].sum()) for right, count in results)
        yield LengthScore(length, correct, len(rows))
