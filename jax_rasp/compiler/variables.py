"""What a compiled program keeps in the residual stream, and the sublayers that write it."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True, eq=False)
class Variable:
    """It has one coordinate for each of its values, and all but one of them are zero.

    The exception is what a head averages for a mean or a count, which is one real coordinate.
    """

    values: np.ndarray
    start: int
    """The index of its value at position 0, which always holds BOS."""
    source: "Head | Steps | None" = None
    """None for the tokens and the positions."""

    def __len__(self) -> int:
        return len(self.values)


class Linear:
    """Some features, each a linear function of the coordinates of some variables."""

    def __init__(self, features: int) -> None:
        self.weights: dict[Variable, Float[np.ndarray, "value feature"]] = {}
        self.bias = np.zeros(features)

    def __len__(self) -> int:
        return len(self.bias)

    def of(self, variable: Variable) -> Float[np.ndarray, "value feature"]:
        """The weights on one variable, to add to."""
        if variable not in self.weights:
            self.weights[variable] = np.zeros((len(variable), len(self)))
        return self.weights[variable]


@dataclass(frozen=True, eq=False)
class Head:
    """Writes the mean of `values` under the softmax of queries · keys."""

    queries: Linear
    keys: Linear
    values: Linear

    @property
    def inputs(self) -> list[Variable]:
        return [*self.queries.weights, *self.keys.weights, *self.values.weights]


@dataclass(frozen=True, eq=False)
class Steps:
    """Part of an MLP. It writes `base`, and adds a row of `changes` for each test that holds."""

    tests: Linear
    """Each is at least 1/2 where it holds, and at most −1/2 elsewhere."""
    changes: Float[np.ndarray, "test value"]
    base: Float[np.ndarray, " value"]
    just_in_time: bool = False
    """Whether it runs right before its only reader, and not as early as it can."""

    @property
    def inputs(self) -> list[Variable]:
        return list(self.tests.weights)
