"""An edit's *effect* is the drop in the margin over twice the clean margin, so 1 is a reversal."""

import numpy as np
from jaxtyping import Float

from experiments.ask.method.design import TEST, Design, Rows
from experiments.method.checks import Measure, by_unit
from stats.edits import Edit, Site

LEAST_EFFECT = 0.1

Values = Float[np.ndarray, " chosen"]


def random_change(
    site: Site, swapped: Float[np.ndarray, "chosen k"], width: int, rows: Rows, design: Design
) -> Edit:
    """As long as each row of `swapped`. Each row gets another direction, so that no one lucky draw
    decides the control."""
    rng = np.random.default_rng([design.seed, site.layer, site.head or 0, rows[0]])
    noise, sizes = rng.normal(size=(len(rows), width)), np.linalg.norm(swapped, axis=1)[:, None]
    return Edit.steer(site, noise * sizes / np.linalg.norm(noise, axis=1, keepdims=True))


def by_group(values: Values, rows: Rows, design: Design) -> Measure:
    return Measure(by_unit(values, design.groups[rows]).values, null=0.0)


def effect_of(drops: Values, clean: Values, design: Design) -> Measure:
    """A ratio of means, as values by group that have its mean and, to first order, its spread."""
    scale = 2 * clean.mean()
    effect = drops.mean() / scale
    return by_group(effect + (drops - effect * 2 * clean) / scale, design.swappable(TEST), design)


def effect_columns(drops: Values, clean: Values, design: Design) -> dict[str, float]:
    interval = design.interval(effect_of(drops, clean, design))
    return {"value": interval.estimate, "low": interval.low, "high": interval.high}
