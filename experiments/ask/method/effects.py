"""An edit's *effect* is the drop in the margin over twice the clean margin, so 1 is a reversal."""

import numpy as np
from jaxtyping import Float

from experiments.method.checks import Measure
from experiments.method.controls import as_large_as
from experiments.method.examples import TEST, Rows
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site

LEAST_EFFECT = 0.1

Values = Float[np.ndarray, " chosen"]


def random_change(
    site: Site,
    swapped: Float[np.ndarray, "chosen k"],
    width: int,
    rows: Rows,
    examples: PairedExamples,
) -> Edit:
    """As long as each row of `swapped`. Each row gets another direction, so that no one lucky draw
    decides the control."""
    rng = np.random.default_rng([examples.seed, site.layer, site.head or 0, rows[0]])
    return as_large_as(site, swapped, rng.normal(size=(len(rows), width)))


def effect_of(drops: Values, clean: Values, examples: PairedExamples, split: int = TEST) -> Measure:
    """A ratio of means, as values by group that have its mean and, to first order, its spread."""
    scale = 2 * clean.mean()
    effect = drops.mean() / scale
    return examples.mean_over(
        effect + (drops - effect * 2 * clean) / scale, examples.swappable(split)
    )


def effect_columns(
    drops: Values, clean: Values, examples: PairedExamples, split: int = TEST
) -> dict[str, float]:
    interval = examples.interval(effect_of(drops, clean, examples, split))
    return {"value": interval.estimate, "low": interval.low, "high": interval.high}
