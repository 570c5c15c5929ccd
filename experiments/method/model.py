"""What the engine needs of a model. Our decoders and Hugging Face models both provide it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

from stats.edits import CLEAN, Intervention, Site
from stats.inputs import Inputs, Scores, Search
from stats.subspace import Basis

BySite = dict[Site, Float[np.ndarray, "row width"]]


class Model(Protocol):
    """`FrozenDecoder` in JAX, or `HookedModel` in PyTorch."""

    depth: int

    def read(self, inputs: Inputs, sites: Sequence[Site], *, under: Intervention = CLEAN) -> BySite:
        """The activations at the marked positions, after the edits of `under` there and below."""

    def run(self, inputs: Inputs, interventions: Sequence[Intervention]) -> Scores:
        """How the answers fare under each intervention. The logits stay on the device."""

    def grad(
        self, inputs: Inputs, interventions: Sequence[Intervention]
    ) -> list[list[Float[np.ndarray, "mark width"]]]:
        """For each intervention and each of its edits, the gradient of the answers' scores with
        respect to its `shift`, at each mark."""

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """For each rank, the subspace whose swap makes the answers likeliest."""


class Models(Protocol):
    """A model and its control. Asking for one may unload the other, so hold only one at a time."""

    def trained(self) -> Model: ...

    def untrained(self) -> Model:
        """The same architecture with random weights."""
