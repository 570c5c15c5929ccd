"""The subspace whose swap lowers the margin most, as distributed alignment search seeks it.

To first order, a swap along v changes the margin by vᵀ E[g dᵀ] v, where g is the margin's gradient
and d is the source less the base. So the best v is an eigenvector, and one backward pass finds it
for every site at once. It lies between g and d, and so has an effect even at a site that plays no
part in the task. That is why it never earns a verdict.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.linalg import eigh, polar, qr
from threadpoolctl import threadpool_limits

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import LEAST_EFFECT
from experiments.method.examples import FIT, VALIDATION, Rows
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from stats.edits import Edit, Site
from stats.subspace import Basis

_MOST_PAIRS = 256
_KRYLOV_STEPS = 24
_PAIRS_A_STEP = 16
_FIRST_ANGLE = 0.4  # in radians
_MOMENTUM = 0.5
_FAR_FROM_LINEAR = 0.25  # the first-order prediction's error, as a share of it
_GAIN_TO_KEEP = 1.02
_GAIN_TO_GO_ON = 1.1  # the second lot of steps costs twice the first
_REFINING_STEPS = (4, 8)

ByPair = Float[np.ndarray, "pair width"]


def _krylov_span(gradients: ByPair, differences: ByPair) -> Float[np.ndarray, "width step"]:
    """Repeated products with the symmetrised Σ g dᵀ soon span its most extreme eigenvectors."""
    start = np.random.default_rng(0).standard_normal((gradients.shape[1], 1), np.float32)
    span = start / np.linalg.norm(start)
    for _ in range(_KRYLOV_STEPS):
        last = span[:, -1:]
        product = gradients.T @ (differences @ last) + differences.T @ (gradients @ last)
        span = qr(np.hstack([span, product]), mode="economic")[0]
    return span


def steepest_subspace(gradients: ByPair, differences: ByPair, rank: int) -> Basis:
    """The eigenvectors of the symmetrised Σ g dᵀ that have the lowest eigenvalues. They are sought
    in a span that is far smaller than a layer."""
    if rank == 1:
        span = _krylov_span(gradients, differences)
    else:  # the later eigenvalues lie too close together for so few steps
        span = qr(np.vstack([gradients, differences]).T, mode="economic")[0]
    products = (gradients @ span).T @ (differences @ span)
    highest = min(rank, len(products)) - 1
    return eigh(products + products.T, subset_by_index=(0, highest))[1].T @ span.T


def swap_gradient(
    basis: Basis, gradients: ByPair, differences: ByPair
) -> Float[np.ndarray, "k width"]:
    """Of the summed margins at x + d Bᵀ B with respect to B, given their gradients there.

    The part that would only mix B's rows is left out.
    """
    slope = basis @ differences.T @ gradients + basis @ gradients.T @ differences
    return slope - slope @ basis.T @ basis


def _with_unit_rows(matrix: Float[np.ndarray, "k width"]) -> Float[np.ndarray, "k width"]:
    """Scaled as a whole, so that the rows' mean squared length is 1. Zeros stay zeros."""
    return matrix * len(matrix) ** 0.5 / (np.linalg.norm(matrix) or 1)


def search_rows(examples: PairedExamples) -> Rows:
    """The rows of the fit that subspaces are learned from."""
    return np.random.default_rng(examples.seed).permutation(examples.swappable(FIT))[:_MOST_PAIRS]


class LearnedSubspaces:
    """One for each site at one position. `gradients` are those of the `search_rows` there."""

    def __init__(
        self,
        model: Model,
        choices: Choices,
        x: BySite,
        gradients: BySite,
        examples: PairedExamples,
        rank: int,
    ) -> None:
        self._model, self._choices, self._x, self._design = model, choices, x, examples
        self._rank, self._rows, self._gradients = rank, search_rows(examples), gradients
        self._rng = np.random.default_rng(examples.seed)
        self._rng.permutation(examples.swappable(FIT))  # the batches take the draws after the rows'

    def _differences(self, site: Site, rows: Rows) -> ByPair:
        return self._x[site][self._design.sources[rows]] - self._x[site][rows]

    def closed_form(self, site: Site) -> Basis:
        differences = self._differences(site, self._rows)
        return steepest_subspace(self._gradients[site], differences, self._rank)

    def predicted_drop(self, site: Site, basis: Basis) -> float:
        """To first order, the mean fall of the margin when `basis` is swapped."""
        swapped = self._differences(site, self._rows) @ basis.T
        return float(-(self._gradients[site] @ basis.T * swapped).sum(axis=1).mean())

    def refined(self, start: Mapping[Site, Basis], steps: int) -> dict[Site, Basis]:
        """Where the response is far from linear, the gradient at the base misleads. So each basis
        follows the gradient of the swapped margin itself, on a few pairs at a time.

        A step turns the basis by a set angle, since the gradient's size differs widely by site.
        """
        bases = dict(start)
        momenta = {site: np.zeros_like(basis) for site, basis in bases.items()}
        for step in range(steps):
            rows = self._rng.permutation(self._rows)[:_PAIRS_A_STEP]
            sources = self._design.sources[rows]
            edits = [Edit.swap(site, self._x[site][sources], bases[site]) for site in bases]
            found = self._choices.gradients_under(self._model, rows, edits)
            angle = _FIRST_ANGLE * (1 - step / steps)
            for site, gradients in zip(start, found, strict=True):
                slope = swap_gradient(bases[site], gradients, self._differences(site, rows))
                momenta[site] = _MOMENTUM * momenta[site] + _with_unit_rows(slope)
                turned = bases[site] - angle * _with_unit_rows(momenta[site])
                # The nearest orthonormal rows. QR could flip their signs against the momentum.
                bases[site] = polar(turned)[0]
        return bases

    def _drops(self, bases: Mapping[Site, Basis]) -> tuple[float, dict[Site, float]]:
        """On validation pairs, the mean clean margin and its mean drop at each site."""
        rows = self._design.swappable(VALIDATION)
        sources = self._design.sources[rows]
        edits = {site: Edit.swap(site, self._x[site][sources], at) for site, at in bases.items()}
        clean, drops = self._choices.drops(self._model, rows, edits)
        return clean.mean(), {site: found.mean() for site, found in drops.items()}

    def learn(self, *, refine: bool) -> dict[Site, Basis]:
        """A refined subspace replaces the closed form only if it gains on validation pairs."""
        with threadpool_limits(1, "blas"):  # threads slow down factorisations this small
            learned = {site: self.closed_form(site) for site in self._x}
        if not refine:
            return learned
        clean, drops = self._drops(learned)
        hopeful = {}  # each site's best drop so far
        for site, basis in learned.items():
            predicted, found = self.predicted_drop(site, basis), drops[site]
            matters = max(predicted, found) >= LEAST_EFFECT * 2 * clean
            if matters and abs(found - predicted) > _FAR_FROM_LINEAR * predicted:
                hopeful[site] = found
        for steps in _REFINING_STEPS:
            if not hopeful:
                break
            refined = self.refined({site: learned[site] for site in hopeful}, steps)
            for site, after in self._drops(refined)[1].items():
                before = hopeful.pop(site)
                if after > _GAIN_TO_KEEP * before:
                    learned[site] = refined[site]
                    if after > _GAIN_TO_GO_ON * before:
                        hopeful[site] = after
        return learned


def overreaching(sites: pd.DataFrame) -> pd.DataFrame:
    """The sites where a learned subspace clearly does more than the whole vector, which does
    little. The most striking come first."""
    keys = ["position", "part", "layer", "head"]
    learned, whole = (sites[sites["measure"] == name] for name in ("learned", "whole"))
    both = learned.merge(whole[[*keys, "value", "high"]], on=keys, suffixes=("", "_whole"))
    clearly_more = both["low"] > both["high_whole"]
    far_more = both["value"] >= (2 * both["value_whole"]).clip(lower=LEAST_EFFECT)
    both = both[clearly_more & far_more]
    return both.iloc[(both["value_whole"] - both["value"]).argsort()]
