"""Exact match on fixed texts, after erasures."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Bool

from experiments.method.controls import Erasure
from experiments.method.examples import Trials, all_correct
from experiments.method.model import Model
from stats.edits import Edit, Site

Key = TypeVar("Key")
Correct = Bool[np.ndarray, "draw text"]


def score_erasures(
    model: Model, trials: Trials, layer: int, groups: Mapping[Key, Sequence[Erasure]]
) -> dict[Key, Correct]:
    """Whether each text's whole answer is right, after each erasure by itself."""
    erasures = [erasure for group in groups.values() for erasure in group]
    correct = np.empty((len(erasures), len(trials.lengths)), dtype=bool)
    for place in {erasure.place for erasure in erasures}:
        inputs = trials.inputs[place]
        chosen = [at for at, erasure in enumerate(erasures) if erasure.place == place]
        scores = model.run(inputs, [Edit.erase(Site(layer), erasures[at].eraser) for at in chosen])
        correct[chosen] = all_correct(scores, inputs.text_of_answer, len(inputs))
    ends = np.cumsum([len(group) for group in groups.values()])
    return dict(zip(groups, np.split(correct, ends[:-1]), strict=True))
