"""Where in a model, and what change. Plain NumPy, so that both frameworks take the same edit."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from stats.checks import as_numpy, require_finite, whole_number
from stats.erasure import Eraser
from stats.errors import InputError, require_choice
from stats.subspace import Basis

EMBEDDING = -1  # the layer number of the first block's input; 0 is the first block's output
PARTS = ("block", "attention", "mlp", "head")

Vectors = Float[np.ndarray, "*mark width"]
"""One vector for all marked positions, or one for each."""


@dataclass(frozen=True)
class Site:
    """A place in a transformer, at every position.

    `block` is the residual stream after a layer. `attention` and `mlp` are what those parts of the
    layer write. `head` is one head's output, before the projection that mixes the heads.

    >>> str(Site(8, "head", 6)), str(Site(EMBEDDING))
    ('head 6 of layer 8', 'the embedding')
    """

    layer: int
    part: str = "block"
    head: int | None = None

    def __post_init__(self) -> None:
        require_choice("part", self.part, PARTS)
        lowest = EMBEDDING if self.part == "block" else 0
        object.__setattr__(self, "layer", whole_number(self.layer, "A layer", lowest))
        if self.part == "head":
            object.__setattr__(self, "head", whole_number(self.head, "A head", 0))
        elif self.head is not None:
            raise InputError(f"Only the part head takes a head's number, and not {self.part}.")

    def __str__(self) -> str:
        if self.layer == EMBEDDING:
            return "the embedding"
        part = f"head {self.head}" if self.part == "head" else f"the {self.part}"
        return f"{part} of layer {self.layer}"

    @property
    def last_untouched_layer(self) -> int:
        """The highest block that computes the same whatever is changed here."""
        return self.layer if self.part == "block" else self.layer - 1


@dataclass(frozen=True, eq=False)
class Edit:
    """At a site's marked positions, x becomes x + (toward − x) readᵀ write + shift.

    Without `read` and `write`, all of x becomes `toward`. `Edit(site)` changes nothing, and so
    gives the clean output beside other edits. The fields are kept as they are given, so that a
    model can put tensors in them and take their gradients.
    """

    site: Site
    read: Float[np.ndarray, "k width"] | None = None
    write: Float[np.ndarray, "k width"] | None = None
    toward: Vectors | None = None
    shift: Vectors | None = None

    @classmethod
    def erase(cls, site: Site, eraser: Eraser) -> "Edit":
        """Set what the eraser reads to its mean."""
        return cls(site, eraser.read, eraser.write, eraser.mean)

    @classmethod
    def swap(cls, site: Site, source: Vectors, basis: Basis | None = None) -> "Edit":
        """Take the part in `basis`, or else the whole vector, from `source`.

        Tensors become arrays, except for a basis that requires gradients: a search is training it.
        """
        if basis is not None and not getattr(basis, "requires_grad", False):
            basis = as_numpy(basis, "basis")
        return cls(site, basis, basis, as_numpy(source, "source"))

    @classmethod
    def steer(cls, site: Site, shift: Vectors) -> "Edit":
        """Add `shift`."""
        return cls(site, shift=as_numpy(shift, "shift"))

    def at_marks(self, marks: Int[np.ndarray, " chosen"]) -> "Edit":
        """The same edit for some of the marked positions."""

        def chosen(vectors: Vectors | None) -> Vectors | None:
            return vectors if vectors is None or vectors.ndim == 1 else vectors[marks]

        return replace(self, toward=chosen(self.toward), shift=chosen(self.shift))

    def require_fit(self, marks: int, width: int) -> None:
        """Refuse arrays that are not finite, or do not fit the site's width and the marks."""
        for name, vectors in (("toward", self.toward), ("shift", self.shift)):
            if vectors is not None and vectors.shape not in ((width,), (marks, width)):
                raise InputError(
                    f"An edit of {self.site} needs {name} shaped [{width}] or [{marks}, {width}], "
                    f"not {list(vectors.shape)}."
                )
        for name, matrix in (("read", self.read), ("write", self.write)):
            if matrix is not None and matrix.shape[1:] != (width,):
                raise InputError(
                    f"An edit of {self.site} needs {name} shaped [k, {width}], "
                    f"not {list(matrix.shape)}."
                )
        for name in ("read", "write", "toward", "shift"):
            values = getattr(self, name)
            if values is not None:
                require_finite(as_numpy(values), f"In an edit of {self.site}, {name}")
