"""What a study needs of a supplied direction, and the kinds that are plain vectors."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath

from experiments.ask.method.targets import DRAWS, Supplied
from experiments.ask.question import StudyTable
from experiments.directions.vectors import Vectors, span_of
from experiments.language_models.loading import Layers, choose_layers, means_all
from experiments.language_models.source import Source
from experiments.method.controls import random_bases
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from experiments.report.wording import layer_list
from experiments.run_folder.files import digest
from stats.edits import Site
from stats.errors import InputError
from stats.subspace import Basis

_FEWEST_LIKE_LAYERS = 6  # rows. Fewer are taken for a basis, whatever the model's depth.


def with_random_controls(basis: Basis, site: Site, seed: int) -> Supplied:
    rank, width = basis.shape
    return Supplied(basis, partial(random_bases, rank, width, DRAWS, [seed, site.layer]))


class Direction(ABC):
    name: str
    part: str | None = None
    """None if it does not say."""
    layers: Sequence[int] = ()
    """Empty if it does not say."""
    positions: Sequence[str] = ()
    """The only ones to study, if it has its own."""
    width: int
    digest: str
    model: str | None = None
    """The one that it was made on, if it says."""
    remarks: Sequence[str] = ()

    @property
    def stem(self) -> str:
        """For the name of a run folder."""
        return re.sub(r"^the |\.(npy|safetensors|gguf)$", "", self.name)

    def chosen_layers(self, asked: Layers | None, depth: int) -> list[int]:
        if not self.layers and asked is None:
            raise InputError(f"{self.name} does not say which layer it is of. Give --layers.")
        if max(self.layers, default=0) >= depth:
            raise InputError(
                f"{self.name} reaches layer {max(self.layers)}, and the model's last is "
                f"{depth - 1}. Is it of another model?"
            )
        chosen = choose_layers(
            None if self.layers and means_all(asked) else asked, depth, self.layers
        )
        if self.layers and (lacking := set(chosen) - set(self.layers)):
            raise InputError(
                f"{self.name} has no direction at layer {min(lacking)}. Its layers are "
                f"{layer_list(self.layers)}, where 0 is the first block's output."
            )
        return chosen

    def check(self, table: StudyTable, source: Source) -> list[str]:
        """Refuses what it cannot be tested on, and gives what a reader must know."""
        if self.width != source.width:
            raise InputError(
                f"{self.name} has the width {self.width}, and the model has {source.width}. Is it "
                "of another model?"
            )
        self.examples_of(table)
        remarks = [*self.remarks, *self.remarks_on(table)]
        if self.model and PurePath(self.model).name != PurePath(source.name).name:
            remarks.append(f"{self.name} was made on {self.model}, and is tested on {source.name}.")
        return remarks

    def examples_of(self, table: StudyTable) -> PairedExamples:
        return table.design

    def remarks_on(self, table: StudyTable) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def at(self, position: str, x: BySite, table: StudyTable) -> dict[Site, Supplied]:
        """For those of the sites that it has."""


class Plain(Direction):
    """Vectors or bases. Their lengths and signs do not matter."""

    def __init__(self, name: str, vectors: Vectors) -> None:
        self.name, self.part = name, vectors.part
        self._rows = {layer: rows for layer, rows in vectors.rows.items() if rows.any()}
        if not self._rows:
            raise InputError(f"{name} is all zeros, and so has no direction.")
        if zeros := [layer or 0 for layer in vectors.rows if layer not in self._rows]:
            self.remarks = [f"{name} is all zeros at the layers {layer_list(zeros)}."]
        self.width, *others = sorted({rows.shape[1] for rows in self._rows.values()})
        if others:
            raise InputError(f"{name} has vectors of the widths {self.width} and {others[0]}.")
        self.layers = sorted(layer for layer in self._rows if layer is not None)
        hashes = [hashlib.sha256(rows.tobytes()).hexdigest() for rows in self._rows.values()]
        self.digest = digest(list(self._rows), hashes)

    def chosen_layers(self, asked: Layers | None, depth: int) -> list[int]:
        count = len(self._rows.get(None, ()))
        if count >= _FEWEST_LIKE_LAYERS and abs(count - depth) <= 1:
            raise InputError(
                f"The {count} rows of {self.name} could be a basis, or one vector for each layer. "
                "Give a .safetensors file or a dictionary, with a key for each layer."
            )
        return super().chosen_layers(asked, depth)

    def at(self, position: str, x: BySite, table: StudyTable) -> dict[Site, Supplied]:
        rows = {site: self._rows[site.layer if self.layers else None] for site in x}
        return {at: with_random_controls(span_of(rows[at]), at, table.design.seed) for at in x}
