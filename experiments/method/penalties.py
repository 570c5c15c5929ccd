"""A probe for each layer, whose grid of L2 strengths grows while its edge does best."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Int

from experiments.method.verdicts import RISING
from jax_rasp.probe import Activations, ProbeSweep, probe_sweep
from jax_rasp.runtime.devices import spans_hosts
from jax_rasp.runtime.hosts import from_first_host

STRENGTHS = (1e-2, 1e-3, 1e-5)
_STRONGER, _WEAKER = (1e-1, 1e0), (1e-7, 1e-9)
_LEAST_GAIN, _FEWEST_GAINED = 0.005, 5  # a share of the validation examples, and a count of them
_BY_STRENGTH = ("weights", "biases", "converged", "validation_accuracy")

# The residual stream has no special axes, and scaling them apart would tilt the subspace found.
fit_probes = partial(probe_sweep, strengths=STRENGTHS, standardise=False)


def _one_layer(sweep: ProbeSweep, layer: int) -> ProbeSweep:
    arrays = {name: getattr(sweep, name)[layer : layer + 1] for name in (*_BY_STRENGTH, "scales")}
    return replace(sweep, **arrays)


def _joined(stronger: ProbeSweep, weaker: ProbeSweep) -> ProbeSweep:
    arrays = {
        name: np.concatenate([getattr(stronger, name), getattr(weaker, name)], axis=2)
        for name in _BY_STRENGTH
    }
    return replace(stronger, strengths=np.r_[stronger.strengths, weaker.strengths], **arrays)


def grid_edge(sweep: ProbeSweep) -> str:
    """For one layer: `rising` if the best strength is at an edge of the grid and clearly beats its
    neighbour, `level` if it is there and does not, and otherwise nothing."""
    accuracy, best = sweep.validation_accuracy[0].mean(axis=0), sweep.chosen[0]
    if 0 < best < len(accuracy) - 1:
        return ""
    gain = accuracy[best] - accuracy[1 if best == 0 else best - 1]
    examples = (~sweep.fitted_rows).sum()
    return RISING if gain >= max(_LEAST_GAIN, _FEWEST_GAINED / examples) else "level"


def _rises_at(sweep: ProbeSweep, edge: int) -> bool:
    rises = np.array(sweep.chosen[0] == edge and grid_edge(sweep) == RISING)
    # Hosts that decided differently would wait for each other for ever.
    return bool(from_first_host(rises) if spans_hosts() else rises)


def fit_each_layer(
    x: Activations,
    labels: Int[np.ndarray, " row"],
    units: Int[np.ndarray, " row"],
    seeds: Sequence[int],
) -> list[ProbeSweep]:
    """Sweeps of one layer each, since each layer's grid grows by itself."""
    first, found = fit_probes(x, labels, units, seeds=seeds), []
    for layer in range(x.shape[1]):
        fit_more = partial(fit_probes, x[:, layer : layer + 1], labels, units, seeds=seeds)
        sweep = _one_layer(first, layer)
        for strength in _STRONGER:
            if _rises_at(sweep, 0):
                sweep = _joined(fit_more(strengths=[strength]), sweep)
        for strength in _WEAKER:
            if _rises_at(sweep, len(sweep.strengths) - 1):
                sweep = _joined(sweep, fit_more(strengths=[strength]))
        found.append(sweep)
    return found
