"""What the method needs of a model. Our decoders and Hugging Face models both provide it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

from stats.edits import Edit, Site
from stats.inputs import Inputs, Scores, Search
from stats.subspace import Basis


class Model(Protocol):
    """`FrozenDecoder` in JAX, or `HookedModel` in PyTorch."""

    def read(
        self, inputs: Inputs, sites: Sequence[Site]
    ) -> dict[Site, Float[np.ndarray, "mark width"]]:
        """The activations at the marked positions."""

    def run(self, inputs: Inputs, edits: Sequence[Edit]) -> Scores:
        """How the answers fare under each edit by itself."""

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """For each rank, the subspace whose swap makes the answers likeliest."""


class Differentiable(Model, Protocol):
    """A model that also takes foils, and gives the gradient of its answers' scores."""

    def gradients(
        self, inputs: Inputs, sites: Sequence[Site]
    ) -> dict[Site, Float[np.ndarray, "mark width"]]:
        """With respect to the marked activations of each site."""

    def gradients_under(
        self, inputs: Inputs, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit mark width"]:
        """The same after each edit, at its site."""


class Models(Protocol):
    """A model and its control. Asking for one may unload the other, so hold only one at a time."""

    def trained(self) -> Model: ...

    def untrained(self) -> Model:
        """The same architecture with random weights."""
