"""The subspace whose swap lowers the margin most, as distributed alignment search seeks it.

To first order, a swap along v changes the margin by vᵀ E[g dᵀ] v, where g is the margin's gradient
and d is the source less the base. So the best v is an eigenvector, and one backward pass finds it
for every site at once. It lies between g and d, and so has an effect even at a site that plays no
part in the task. That is why it never earns a verdict.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy.linalg import eigh, polar, qr

from experiments.method.maps.choices import Choices
from experiments.method.maps.design import FIT, BySite, Design, Rows
from experiments.method.model import Differentiable
from stats.edits import Edit, Site
from stats.subspace import Basis

_MOST_PAIRS = 256
_PAIRS_A_STEP = 16
_FIRST_ANGLE = 0.4  # in radians
_MOMENTUM = 0.5

Pairs = Float[np.ndarray, "pair width"]


def steepest_subspace(gradients: Pairs, differences: Pairs, rank: int) -> Basis:
    """The eigenvectors of the symmetrised Σ g dᵀ that have the lowest eigenvalues."""
    span = qr(np.vstack([gradients, differences]).T, mode="economic")[0]  # far smaller than a layer
    products = (gradients @ span).T @ (differences @ span)
    highest = min(rank, len(products)) - 1
    return eigh(products + products.T, subset_by_index=(0, highest))[1].T @ span.T


def swap_gradient(
    basis: Basis, gradients: Pairs, differences: Pairs
) -> Float[np.ndarray, "k width"]:
    """Of the summed margins at x + d Bᵀ B with respect to B, given their gradients there.

    The part that would only mix B's rows is left out.
    """
    slope = basis @ differences.T @ gradients + basis @ gradients.T @ differences
    return slope - slope @ basis.T @ basis


def _with_unit_rows(matrix: Float[np.ndarray, "k width"]) -> Float[np.ndarray, "k width"]:
    """Scaled as a whole, so that the rows' mean squared length is 1. Zeros stay zeros."""
    return matrix * len(matrix) ** 0.5 / (np.linalg.norm(matrix) or 1)


class LearnedSubspaces:
    """One for each site at one position, from the pairs of the fit."""

    def __init__(
        self, model: Differentiable, choices: Choices, x: BySite, design: Design, rank: int
    ) -> None:
        self._model, self._choices, self._x, self._design = model, choices, x, design
        self._rank, self._rng = rank, np.random.default_rng(design.seed)
        self._rows = self._rng.permutation(design.swappable(FIT))[:_MOST_PAIRS]
        self._gradients = choices.gradients(model, self._rows, list(x))

    def _differences(self, site: Site, rows: Rows) -> Pairs:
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
