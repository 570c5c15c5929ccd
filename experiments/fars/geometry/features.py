"""A model's activations, and the same rows in no more coordinates than there are rows."""

from itertools import product
from typing import NamedTuple

import numpy as np

from experiments.fars.design import Activations, RowMask
from experiments.workers import each
from stats.checks import Matrix
from stats.spectrum import GRAM_ACCURATE

_WORTH_ROTATING = 1.5  # columns a row


def _in_row_space(activations: Activations, layer: int) -> Matrix:
    """The rows in an orthonormal basis of their span. Equal rows stay exactly equal."""
    x = activations[:, layer]
    distinct: dict[bytes, int] = {}
    firsts = [distinct.setdefault(row.tobytes(), at) for at, row in enumerate(x)]
    kept, copies = np.unique(firsts, return_inverse=True)
    rows, found = x[kept].astype(np.float64), np.zeros((len(x), len(x)))
    try:  # several times as fast as QR, but it squares the ratio of a row to what is new in it
        triangle = np.linalg.cholesky(rows @ rows.T)
        is_accurate = (triangle.diagonal() > GRAM_ACCURATE * np.linalg.norm(triangle, axis=1)).all()
    except np.linalg.LinAlgError:
        is_accurate = False
    if not is_accurate:
        triangle = np.asarray(np.linalg.qr(rows.T, mode="r")).T
    found[:, : len(kept)] = triangle[copies]
    return found


class Features(NamedTuple):
    """Give a worker the whole of it: joblib then shares each array once, and not every slice."""

    neurons: Activations
    """As the model has them: for what depends on the axes, such as standardising and entropy, and
    for random subspaces, most of which lie outside the rows' span."""
    rotated: Activations
    """With the same lengths and angles: for distances, centroids and principal directions."""

    @classmethod
    def of(cls, activations: Activations) -> "Features":
        rows, depth, width = activations.shape
        if width <= _WORTH_ROTATING * rows:
            return cls(activations, activations)
        layers = each(_in_row_space, product([activations], range(depth)))
        return cls(activations, np.stack(layers).swapaxes(0, 1))

    @property
    def depth(self) -> int:
        return self.neurons.shape[1]

    def at(self, layer: int) -> tuple[Matrix, Matrix]:
        """Its neurons, and its rotated rows in float64."""
        return self.neurons[:, layer], self.rotated[:, layer].astype(np.float64)

    def only(self, rows: RowMask) -> "Features":
        return self if rows.all() else Features(self.neurons[rows], self.rotated[rows])
