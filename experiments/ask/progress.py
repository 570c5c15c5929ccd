"""What `ask` shows while it works."""

from collections.abc import Mapping

import numpy as np

from experiments.ask.method.shifts import Shifts
from experiments.ask.question import Question
from experiments.console import note
from experiments.tables.positions import POOLED


def position_costs(question: Question) -> dict[str, float]:
    """Of a stage that edits there: the tokens of a text that each edit runs again."""
    lengths = np.array([len(ids) for ids in question.prompts])
    return {
        name: (lengths - (0 if name in POOLED else np.concatenate(tokens))).mean()
        for name, tokens in question.positions.items()
    }


def show_first_map(part: str, by_position: Mapping[str, Shifts]) -> None:
    layers = [site.layer for site in next(iter(by_position.values())).sites]
    width = max(map(len, [*by_position, "layer"]))
    note(f"The effect of a shift ({part}), before any test. 1 reverses the answer.")
    note(f"  {'layer':{width}}" + "".join(f"{layer:6}" for layer in layers))
    for position, shifts in by_position.items():
        effects = "".join(f"{shifts.effect(site):z6.2f}" for site in shifts.sites)
        note(f"  {position:{width}}{effects}")
