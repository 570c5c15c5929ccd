"""The kinds of variable that a model may hold."""

from typing import Protocol

import numpy as np
from jaxtyping import Float, Shaped

from stats.checks import encode, one_hot


class Variable(Protocol):
    def encode(self, labels: Shaped[np.ndarray, " row"]) -> Float[np.ndarray, "row feature"]:
        """What subspaces and erasers are fitted to."""

    def score(
        self, predicted: Shaped[np.ndarray, "*draw row"], labels: Shaped[np.ndarray, " row"]
    ) -> Float[np.ndarray, "*draw row"]:
        """How good each prediction is. A perfect one gets 1."""


class Category:
    """Labels without an order."""

    def encode(self, labels: Shaped[np.ndarray, " row"]) -> Float[np.ndarray, "row feature"]:
        return one_hot(encode(labels, len(labels)))

    def score(
        self, predicted: Shaped[np.ndarray, "*draw row"], labels: Shaped[np.ndarray, " row"]
    ) -> Float[np.ndarray, "*draw row"]:
        return (predicted == labels).astype(float)


CATEGORY = Category()
