"""The subspace whose swap lowers the margin most, as distributed alignment search seeks it.

To first order, a swap along v changes the margin by vᵀ E[g dᵀ] v, where g is the margin's gradient
and d is the source less the base. So the best v is an eigenvector, and one backward pass finds it
for every site at once. It lies between g and d, and so has an effect even at a site that plays no
part in the task. That is why it never earns a verdict.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy.linalg import eigh, qr

from experiments.method.maps.choices import Choices
from experiments.method.maps.design import FIT, BySite, Design, Rows
from experiments.method.model import Differentiable
from stats.edits import Edit, Site
from stats.subspace import Basis

_MOST_PAIRS = 256
_PAIRS_A_ROUND = 32

Pairs = Float[np.ndarray, "pair width"]


def steepest_subspace(gradients: Pairs, differences: Pairs, rank: int) -> Basis:
    """The eigenvectors of the symmetrised Σ g dᵀ that have the lowest eigenvalues."""
    span = qr(np.vstack([gradients, differences]).T, mode="economic")[0]  # far smaller than a layer
    products = (gradients @ span).T @ (differences @ span)
    highest = min(rank, len(products)) - 1
    return eigh(products + products.T, subset_by_index=(0, highest))[1].T @ span.T


class LearnedSubspaces:
    """One for each site at one position, from the pairs of the fit."""

    def __init__(
        self, model: Differentiable, choices: Choices, x: BySite, design: Design, rank: int
    ) -> None:
        self._model, self._choices, self._x, self._design = model, choices, x, design
        self._rank, self._rng = rank, np.random.default_rng(design.seed)
        self._rows = self._rng.permutation(design.swappable(FIT))[:_MOST_PAIRS]
        self._gradients = choices.gradients(model, self._rows, list(x))
        self._along_the_swap: dict[Site, list[tuple[Rows, Pairs]]] = {site: [] for site in x}

    def _differences(self, site: Site, rows: Rows) -> Pairs:
        return self._x[site][self._design.sources[rows]] - self._x[site][rows]

    def closed_form(self, site: Site) -> Basis:
        differences = self._differences(site, self._rows)
        return steepest_subspace(self._gradients[site], differences, self._rank)

    def predicted_drop(self, site: Site, basis: Basis) -> float:
        """To first order, the mean fall of the margin when `basis` is swapped."""
        swapped = self._differences(site, self._rows) @ basis.T
        return float(-(self._gradients[site] @ basis.T * swapped).sum(axis=1).mean())

    def refined(self, start: Mapping[Site, Basis], rounds: int) -> dict[Site, Basis]:
        """Where the response is far from linear, the gradient at the base misleads. So it is taken
        again at a random point along the swap, on a few pairs at a time, and averaged with
        those of earlier rounds."""
        bases = dict(start)
        for _ in range(rounds):
            rows = self._rng.permutation(self._rows)[:_PAIRS_A_ROUND]
            shares = self._rng.random((len(rows), 1))
            edits = [
                Edit.swap(site, self._x[site][rows] + shares * self._differences(site, rows), basis)
                for site, basis in bases.items()
            ]
            found = self._choices.gradients_under(self._model, rows, edits)
            for site, gradient in zip(start, found, strict=True):
                self._along_the_swap[site].append((rows, gradient))
                seen, gradients = map(np.concatenate, zip(*self._along_the_swap[site], strict=True))
                bases[site] = steepest_subspace(
                    gradients, self._differences(site, seen), self._rank
                )
        return bases
