"""The grid of L2 strengths, and the intervals of accuracies."""

import numpy as np
import pytest

from experiments.method.checks import Check, by_unit, run_check
from experiments.method.examples import FIT, Examples
from experiments.method.probe import probe
from experiments.method.verdicts import RISING


def fine_steps():
    """Layer 0 tells 30 values apart along one line, which takes large weights. Layer 1 is noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(30, size=1200)
    x = rng.normal(size=(1200, 2, 3))
    x[:, 0, 0] = labels / 100
    return x, Examples(labels, np.arange(1200), np.full(1200, FIT))


def test_the_grid_grows_for_the_layer_whose_best_strength_is_at_its_edge():
    x, examples = fine_steps()
    probes, labels = probe(x, examples), examples.labels
    line, noise = probes.sweeps
    fixed = probe(x, examples, widen=False).details(0)["validation_accuracy"]
    assert line.strengths.min() < 1e-5 == noise.strengths.min()
    assert line.validation_accuracy.max() > fixed + 0.3
    assert (line.predict(x[:, :1])[0, 0] == labels).mean() > fixed + 0.3
    assert probes.details(1)["grid_edge"] != RISING


def test_a_grid_that_cannot_grow_says_that_it_is_still_rising(monkeypatch):
    monkeypatch.setattr("experiments.method.probe._WEAKER", ())
    assert probe(*fine_steps()).details(0)["grid_edge"] == RISING


@pytest.mark.parametrize("seed", range(5))
def test_a_difference_of_shares_stays_in_its_range_with_units_of_any_size(seed):
    rng = np.random.default_rng(seed)
    units = np.repeat(np.arange(6), [1, 1, 2, 3, 20, 60])
    ours, theirs = rng.random(len(units)) < 0.97, rng.random(len(units)) < 0.03
    evidence = {"ours": by_unit(ours * 1.0, units), "theirs": by_unit(theirs * 1.0, units)}
    found = run_check(Check("", "ours", "theirs"), evidence, resamples=500, seed=seed)
    assert found.margin == pytest.approx(ours.mean() - theirs.mean())
    assert -1 <= found.low <= found.margin <= found.high <= 1 + 1e-12
