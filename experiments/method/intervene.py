"""Run a study's swaps and erasures, each beside its controls."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from experiments.method.metrics import Metric
from experiments.method.model import BySite, Model
from stats.edits import CLEAN, Edit, Intervention, Site
from stats.inputs import Inputs

Key = TypeVar("Key")
Conditions = Mapping[Key, Intervention | list[Intervention]]
"""A list holds the draws of one condition, such as those of a random control."""


def intervene(model: Model, metric: Metric, conditions: Conditions[Key]) -> dict[Key, np.ndarray]:
    """The metric under each condition, with a leading axis for one that has draws. They all run in
    one call, so that they share the layers below their edits and their trips to the device."""
    draws = [each if isinstance(each, list) else [each] for each in conditions.values()]
    values = metric(model, [intervention for each in draws for intervention in each])
    by_condition = np.split(values, np.cumsum(list(map(len, draws)))[:-1])
    return {
        key: found if isinstance(condition, list) else found[0]
        for (key, condition), found in zip(conditions.items(), by_condition, strict=True)
    }


def unedited(model: Model, metric: Metric) -> np.ndarray:
    return metric(model, [CLEAN])[0]


def gradients(model: Model, inputs: Inputs, sites: Sequence[Site]) -> BySite:
    """Of the answers' scores, at the marks of every site, from one backward pass."""
    (found,) = model.grad(inputs, [tuple(map(Edit, sites))])
    return dict(zip(sites, found, strict=True))
