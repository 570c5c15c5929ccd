"""Can the variable be read at each site, in groups that the probe has not seen?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from experiments.method.examples import LONGER, TEST, Examples
from experiments.method.regression import Regressions
from experiments.method.verdicts import RISING
from jax_rasp.probe import ProbeSweep, probe_sweep
from jax_rasp.probes.axes import Activations
from jax_rasp.runtime.guest import spans_hosts
from stats.subspace import Basis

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


def _grid_edge(sweep: ProbeSweep) -> str:
    """For one layer: `rising` if the best strength is at an edge of the grid and clearly beats its
    neighbour, `level` if it is there and does not, and otherwise nothing."""
    accuracy, best = sweep.validation_accuracy[0].mean(axis=0), sweep.chosen[0]
    if 0 < best < len(accuracy) - 1:
        return ""
    gain = accuracy[best] - accuracy[1 if best == 0 else best - 1]
    examples = (~sweep.fitted_rows).sum()
    return RISING if gain >= max(_LEAST_GAIN, _FEWEST_GAINED / examples) else "level"


def _rises_at(sweep: ProbeSweep, edge: int) -> bool:
    rises = np.array(sweep.chosen[0] == edge and _grid_edge(sweep) == RISING)
    if spans_hosts():  # those that decided differently would wait for each other for ever
        from jax_rasp.runtime.hosts import from_first_host

        return bool(from_first_host(rises))
    return bool(rises)


def _widened(sweep: ProbeSweep, fit_more: partial[ProbeSweep]) -> ProbeSweep:
    """The grid of L2 strengths grows while its edge does best."""
    for strength in _STRONGER:
        if _rises_at(sweep, 0):
            sweep = _joined(fit_more(strengths=[strength]), sweep)
    for strength in _WEAKER:
        if _rises_at(sweep, len(sweep.strengths) - 1):
            sweep = _joined(sweep, fit_more(strengths=[strength]))
    return sweep


class Probes(Protocol):
    """One for each site."""

    scores: Float[np.ndarray, "site split test_row"]
    longer_scores: Float[np.ndarray, "site split longer_row"]

    def details(self, site: int) -> dict[str, Any]:
        """Of the fit at its chosen strength."""

    def basis(self, site: int) -> Basis:
        """The directions that it reads."""

    @property
    def best(self) -> int:
        """The site that did best without the test rows, the first on a tie."""


@dataclass
class Classifiers:
    sweeps: Sequence[ProbeSweep]
    """Of one site each."""
    scores: Float[np.ndarray, "site split test_row"]
    longer_scores: Float[np.ndarray, "site split longer_row"]

    def details(self, site: int) -> dict[str, Any]:
        sweep = self.sweeps[site]
        (best,) = sweep.chosen
        return {
            "validation_accuracy": sweep.validation_accuracy[0, :, best].mean(),
            "strength": sweep.strengths[best],
            "converged": sweep.converged[0, :, best].all(),
            "grid_edge": _grid_edge(sweep),
        }

    def basis(self, site: int) -> Basis:
        return self.sweeps[site].basis(0)

    @property
    def best(self) -> int:
        sites = range(len(self.sweeps))
        return max(sites, key=lambda site: self.details(site)["validation_accuracy"])


def probe(x: Activations, examples: Examples, *, splits: int = 1, widen: bool = True) -> Probes:
    """A probe for each site of `x`. Each of the `splits` validates on other groups of the learning
    rows. With `widen`, each site's grid of penalties grows by itself. An ordered variable
    validates on other values instead, so it needs neither."""
    if examples.ordered:
        return Regressions(list(x.swapaxes(0, 1)), examples)
    known, seeds = examples.learning_rows, range(examples.seed, examples.seed + splits)
    learned, labels, groups = x[known], examples.labels[known], examples.groups[known]
    together, sweeps = fit_probes(learned, labels, groups, seeds=seeds), []
    for site in range(x.shape[1]):
        fit_more = partial(fit_probes, learned[:, site : site + 1], labels, groups, seeds=seeds)
        sweep = _one_layer(together, site)
        sweeps.append(_widened(sweep, fit_more) if widen else sweep)

    def scores(split: int) -> Float[np.ndarray, "site split row"]:
        rows = examples.rows(split)
        if not len(rows):
            return np.empty((len(sweeps), splits, 0))
        predicted = [sweep.predict(x[rows, at : at + 1])[0] for at, sweep in enumerate(sweeps)]
        return examples.variable.score(np.stack(predicted), examples.labels[rows])

    return Classifiers(sweeps, scores(TEST), scores(LONGER))
