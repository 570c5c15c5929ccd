"""Whether the model can do the task at all, which any test of use presupposes."""

import numpy as np
import pandas as pd

from experiments.method.checks import by_unit
from experiments.method.findings import Findings
from experiments.method.maps.choices import Choices
from experiments.method.maps.design import TEST, Design
from experiments.method.model import Differentiable
from stats.edits import Edit, Site


def measure_behaviour(model: Differentiable, choices: Choices, design: Design) -> Findings:
    """The table `behaviour`. Nothing is fitted, so it is over all the rows that have a foil.

    The model can do the task if the intervals of its accuracy and of its mean margin rule out a
    coin. A model that always gives one of two answers cannot.
    """
    rows = np.flatnonzero([len(foil) > 0 for foil in choices.foils])
    (margins,) = choices.margins(model, rows, [Edit(Site(0))])
    accuracy = design.interval(by_unit((margins > 0).astype(float), design.groups[rows]))
    margin = design.interval(by_unit(margins, design.groups[rows]))
    on_test = margins[np.isin(rows, design.swappable(TEST))]
    row = {
        "accuracy": accuracy.estimate,
        "logit_difference": margin.estimate,
        "n": len(rows),
        "low": max(accuracy.low, 0),
        "high": min(accuracy.high, 1),
        "can_do_task": accuracy.low > 0.5 and margin.low > 0 and on_test.sum() > 0,
    }
    return Findings({"behaviour": pd.DataFrame([row])})
