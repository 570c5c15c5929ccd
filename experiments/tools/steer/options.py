"""What a user asks of `steer`. docs/reference.md has each option."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from experiments.directions.writing import is_gguf, require_exportable
from experiments.language_models.loading import Loading
from experiments.language_models.steering import MOST_STRENGTH
from stats.checks import real_number
from stats.edits import Site
from stats.errors import InputError

STRENGTHS = (-4.0, -2.0, -1.0, 1.0, 2.0, 4.0)


@dataclass(frozen=True, kw_only=True)
class SteerOptions:
    toward: str
    prompts: Sequence[str]
    layer: int | None
    at: str | None
    strengths: Sequence[float]
    max_new_tokens: int
    temperature: float
    model: str | None
    seed: int
    device: str
    dtype: str
    device_map: str | None
    export: Path | None = None

    def __post_init__(self) -> None:
        for strength in self.strengths:
            real_number(strength, "--strength", -MOST_STRENGTH, MOST_STRENGTH)
        real_number(self.temperature, "--temperature", 0, 100)
        if not all(self.prompts):
            raise InputError("A --prompt is empty. Give the model a text to continue.")
        if any(re.search("[\0\ud800-\udfff]", prompt) for prompt in self.prompts):
            raise InputError("A --prompt holds a null, or bytes that are not UTF-8. Remove them.")
        if self.export:
            require_exportable(self.export, None if self.layer is None else Site(self.layer))

    @property
    def lowest_layer(self) -> int:
        """A control vector cannot act at layer 0."""
        return int(bool(self.export and is_gguf(self.export)))

    @property
    def doses(self) -> list[float]:
        """The strengths in rising order. 0 is always one, since it is the plain model."""
        return sorted({0.0, *(self.strengths or STRENGTHS)})

    @property
    def loading(self) -> Loading:
        return Loading(device=self.device, dtype=self.dtype, device_map=self.device_map)
