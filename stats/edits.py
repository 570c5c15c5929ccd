"""Where in a model, and what change. Plain NumPy, so that both frameworks take the same edit."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from stats.checks import as_numpy, require_finite, whole_number
from stats.erasure import Eraser, edited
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

    Without `read` and `write`, all of x becomes `toward`. `Edit(site)` changes nothing. The fields
    are kept as they are given, so that a model can put tensors in them and take their gradients.
    """

    site: Site
    read: Float[np.ndarray, "k width"] | None = None
    write: Float[np.ndarray, "k width"] | None = None
    toward: Vectors | None = None
    shift: Vectors | None = None
    at: Bool[np.ndarray, " mark"] | None = None
    """The marked positions that it changes, if not all."""

    @classmethod
    def erase(cls, site: Site, eraser: Eraser) -> "Edit":
        """Set what the eraser reads to its mean."""
        return cls(site, eraser.read, eraser.write, eraser.mean)

    @classmethod
    def swap(cls, site: Site, source: Vectors, basis: Basis | None = None) -> "Edit":
        """Take the part in `basis`, or else the whole vector, from `source`."""
        basis = None if basis is None else as_numpy(basis, "basis")
        return cls(site, basis, basis, as_numpy(source, "source"))

    @classmethod
    def steer(cls, site: Site, shift: Vectors) -> "Edit":
        """Add `shift`."""
        return cls(site, shift=as_numpy(shift, "shift"))

    def only_at(self, at: Bool[np.ndarray, " mark"]) -> "Edit":
        return replace(self, at=at)

    @property
    def does_nothing(self) -> bool:
        is_empty = self.toward is None and self.shift is None
        return is_empty or (self.at is not None and not self.at.any())

    def at_marks(self, marks: Int[np.ndarray, " chosen"]) -> "Edit":
        """The same edit for texts that have only some of the marked positions."""

        def chosen(vectors: Vectors | None) -> Vectors | None:
            return vectors if vectors is None or vectors.ndim == 1 else vectors[marks]

        at = None if self.at is None else self.at[marks]
        return replace(self, toward=chosen(self.toward), shift=chosen(self.shift), at=at)

    def apply(self, x: Float[np.ndarray, "mark width"]) -> Float[np.ndarray, "mark width"]:
        """What the edit makes of activations that are already known."""
        changed = x
        if self.toward is not None and self.read is not None and self.write is not None:
            changed = edited(x, self.read, self.write, self.toward)
        elif self.toward is not None:
            changed = np.broadcast_to(self.toward, x.shape)
        if self.shift is not None:
            changed = changed + self.shift
        return changed if self.at is None else np.where(self.at[:, None], changed, x)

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
        if self.at is not None and (self.at.shape, self.at.dtype) != ((marks,), bool):
            raise InputError(f"An edit of {self.site} needs at to hold {marks} booleans.")
        for name in ("read", "write", "toward", "shift"):
            values = getattr(self, name)
            if values is not None and not getattr(values, "requires_grad", False):
                require_finite(as_numpy(values), f"In an edit of {self.site}, {name}")


Intervention = Edit | tuple[Edit, ...]
"""One edit, or several that act in one pass. Those at one site act in their order."""
CLEAN: Intervention = ()


def edits_of(intervention: Intervention) -> tuple[Edit, ...]:
    return (intervention,) if isinstance(intervention, Edit) else intervention


def at_marks(intervention: Intervention, marks: Int[np.ndarray, " chosen"]) -> tuple[Edit, ...]:
    return tuple(edit.at_marks(marks) for edit in edits_of(intervention))


def change_of(
    intervention: Intervention, x: Float[np.ndarray, "mark width"]
) -> Float[np.ndarray, "mark width"]:
    """What an intervention at one site adds to the activations there."""
    changed = x
    for edit in edits_of(intervention):
        changed = edit.apply(changed)
    return changed - x
