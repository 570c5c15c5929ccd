"""A subspace that a study found, ready to steer a model along, to erase from it, or to export."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from experiments.directions.writing import write_subspace, write_vector
from stats.checks import real_number
from stats.edits import Edit, Site
from stats.errors import InputError, require_choice
from stats.subspace import Basis

MOST_STRENGTH = 1000


def _editing(model: Any, edit: Edit) -> AbstractContextManager[None]:
    if hasattr(type(model), "editing"):  # a wrapped module, or one of our decoders
        return model.editing(edit)
    from llm_bridge.forward.generation import editing  # a result opens without PyTorch

    return editing(model, edit)


@dataclass(frozen=True)
class FoundSubspace:
    site: Site
    basis: Basis
    """Orthonormal rows. With two labels it is one row, which points from the mean of the first in
    sorted order to that of the second."""
    means: dict[str, Float[np.ndarray, " width"]]
    """Each label's mean activation, over the rows of the fit."""
    model_type: str = field(default="unknown", kw_only=True)
    """Such as gpt2. A control vector names it."""

    def _gap(self, toward: str) -> Float[np.ndarray, " width"]:
        require_choice("label", toward, self.means)
        others = [mean for label, mean in self.means.items() if label != toward]
        return self.means[toward] - np.mean(others, axis=0)

    def direction(self, toward: str | float) -> Float[np.ndarray, " width"]:
        """The part in the subspace of the gap from the other labels' means to that of `toward`."""
        gap = self._gap(str(toward))
        if not self.basis.any():
            raise InputError(f"The labels have the same mean at {self.site}. Choose another layer.")
        return gap @ self.basis.T @ self.basis

    def steer(
        self, model: Any, toward: str | float, strength: float = 1
    ) -> AbstractContextManager[None]:
        """Inside, `strength` times the direction is added at every position of the site."""
        strength = real_number(strength, "strength", -MOST_STRENGTH, MOST_STRENGTH)
        return _editing(model, Edit.steer(self.site, strength * self.direction(toward)))

    def erase(self, model: Any) -> AbstractContextManager[None]:
        """Inside, the subspace holds the mean of the labels' means at every position."""
        centre = np.mean(list(self.means.values()), axis=0)
        return _editing(model, Edit.swap(self.site, centre, self.basis))

    def save(self, path: str | PathLike[str], toward: str | float | None = None) -> None:
        """Write the vector that `steer` adds at strength 1, as a .gguf control vector or in a
        .safetensors file. Without `toward`, the second takes the basis and the means."""
        if toward is None:
            write_subspace(Path(path), self.site, self.basis, self.means)
        else:
            vector = self.direction(toward)
            write_vector(Path(path), self.site, vector, str(toward), self.model_type)
