"""A program's intermediates as labels for the output positions of some sequences."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jax_rasp.language.program import Program
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.task import Rows
from jax_rasp.tasks.tracing import trace_rows
from stats.errors import InputError
from stats.lookup import LOOKUPS, lookup

Column = Int[np.ndarray, " token"]

MAX_CLASSES = 1000


@dataclass(frozen=True)
class OutputTokens:
    """One entry for each output position, row by row."""

    sequence: Column
    keys: dict[str, Column]
    """What is known of a position without the model: one column for each of `LOOKUPS`."""
    labels: dict[str, Column]

    def take(self, tokens: np.ndarray) -> "OutputTokens":
        return OutputTokens(
            self.sequence[tokens],
            {name: column[tokens] for name, column in self.keys.items()},
            {name: column[tokens] for name, column in self.labels.items()},
        )


def label_outputs(program: Program, rows: Rows) -> OutputTokens:
    scored, labels = is_scored(rows), {}
    for name, values in trace_rows(program, rows).intermediates.items():
        labels[name] = values[scored]
        if len(np.unique(labels[name])) > MAX_CLASSES:
            raise InputError(
                f"The intermediate {name!r} takes more than {MAX_CLASSES} values, too many for a "
                "probe's classes. Name a coarser value instead."
            )
    columns = (rows, scored.cumsum(axis=1) - 1, np.roll(rows, -1, axis=1))
    keys = {name: column[scored] for name, column in zip(LOOKUPS, columns, strict=True)}
    return OutputTokens(scored.nonzero()[0], keys, labels)


def baseline_guesses(name: str, fit: OutputTokens, test: OutputTokens) -> dict[str, Column]:
    """Guesses of an intermediate that need no model: the majority class, and each lookup."""
    labels = fit.labels[name]
    majority = lookup(np.zeros_like(labels), labels, np.zeros_like(test.sequence))
    return {"majority": majority} | {
        key: lookup(fit.keys[key], labels, test.keys[key]) for key in LOOKUPS
    }
