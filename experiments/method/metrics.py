"""What is measured of a model's output."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.method.model import Model
from stats.edits import Intervention
from stats.inputs import Inputs

Interventions = Sequence[Intervention]
Metric = Callable[[Model, Interventions], np.ndarray]
"""It has its texts, and gives a row for each intervention from one call of the model."""


def all_correct(inputs: Inputs, outcomes: Int[np.ndarray, " answer"] | None = None) -> Metric:
    """Whether all the answer tokens of each text, or of each outcome, are right. Greedy decoding
    would then write them, so one pass stands in for generation."""
    owners = inputs.text_of_answer if outcomes is None else outcomes

    def measure(model: Model, each: Interventions) -> Bool[np.ndarray, "intervention owner"]:
        correct = model.run(inputs, each).correct
        return np.stack([np.bincount(owners, ~right) == 0 for right in correct])

    return measure


def log_probability(inputs: Inputs) -> Metric:
    """Of each text's whole answer. With foils, less that of its foil."""

    def measure(model: Model, each: Interventions) -> Float[np.ndarray, "intervention text"]:
        by_token = model.run(inputs, each).log_probability
        return np.add.reduceat(by_token, inputs.answer_starts[:-1], axis=1)

    return measure
