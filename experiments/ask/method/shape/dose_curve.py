"""Add some amount to a number or a circle, and see how far the answer follows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from experiments.ask.method.shifts import Shifts
from experiments.ask.method.site_checks import site_columns
from experiments.method.checks import by_unit
from experiments.method.examples import TEST, Rows
from experiments.method.intervene import intervene, unedited
from stats.checks import group_means
from stats.edits import CLEAN, Edit, Intervention
from stats.variables import Ordered

_STEPS = 4  # to either side
_KNOWN_TEXTS, _SHIFTED_TEXTS = 256, 48
_MOST_OPTIONS, _MOST_BEGINNINGS = 256, 4  # each beginning of an answer costs a pass

Tokens = tuple[int, ...]


def _doses(variable: Ordered) -> Float[np.ndarray, " dose"]:
    """Round steps, up to a third of the way round a circle or along a line."""
    counts = np.arange(-_STEPS, _STEPS + 1)
    if variable.period:
        steps = min(len(variable.values), 3 * _STEPS)
        return counts[np.abs(counts) <= steps / 3] * variable.period / steps
    low, high = np.quantile(variable.values, [0.05, 0.95])
    step = max((high - low) / (3 * _STEPS), np.diff(variable.values).min())
    return counts * float(f"{step:.1g}")


def _cheap(options: Sequence[Tokens]) -> list[Tokens]:
    beginnings = dict(Counter(ids[:-1] for ids in options).most_common(_MOST_BEGINNINGS))
    kept = [ids for ids in options if ids[:-1] in beginnings]
    return kept[:: -(-len(kept) // _MOST_OPTIONS)]


def dose_table(shifts: Shifts) -> pd.DataFrame:
    """At the site of the verdict. The model's output counts as the value whose own texts spread
    their probability over the table's answers most like it does. So the answers may be words or
    sets, and a model that is wrong in a steady way still shows how far it moved."""
    examples, model, choices = shifts.examples, shifts.place.model, shifts.choices
    variable, site, options = examples.ordered, shifts.best(), _cheap(choices.options)
    if not (variable and site):
        return pd.DataFrame()
    rng = np.random.default_rng(examples.seed)

    def some(rows: Rows, count: int) -> Rows:
        return np.sort(rng.permutation(rows)[:count])

    known = some(examples.learning_rows, _KNOWN_TEXTS)
    labels, codes = np.unique(examples.labels[known], return_inverse=True)
    clean = unedited(model, choices.of_options(known, options))
    profiles = np.sqrt(group_means(softmax(clean, axis=1), codes))

    rows, means = some(examples.swappable(TEST), _SHIFTED_TEXTS), shifts.subspaces[site].means
    numbers, own = examples.numbers[rows], variable.shares(examples.numbers[rows])
    conditions: dict[float, Intervention] = {
        dose: Edit.steer(site, (variable.shares(numbers + dose) - own) @ means) if dose else CLEAN
        for dose in _doses(variable)
    }
    outputs = {
        dose: variable.values[labels[(np.sqrt(softmax(found, axis=1)) @ profiles.T).argmax(axis=1)]]
        for dose, found in intervene(model, choices.of_options(rows, options), conditions).items()
    }
    table = []
    for dose, output in outputs.items():
        wanted = numbers + dose
        is_inside = wanted.clip(numbers.min(), numbers.max()) == wanted
        if (kept := is_inside | bool(variable.period)).any():
            moves = variable.steps(outputs[0], output)[kept]
            found = examples.interval(by_unit(moves, examples.groups[rows[kept]]))
            table.append((dose, found.estimate, found.low, found.high))
    return pd.DataFrame(table, columns=["added", "value", "low", "high"]).assign(
        **site_columns(site)
    )
