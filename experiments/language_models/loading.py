"""How a user wants a language model loaded, and which of its layers. It needs no PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stats.errors import InputError, require_choice

DEFAULT_MODEL = "openai-community/gpt2"
DTYPES = ("auto", "float32", "bfloat16", "float16")
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")

Layers = str | int | Sequence[int]
"""`all`, a comma list, one layer or several."""


@dataclass(frozen=True, kw_only=True)
class Loading:
    device: str = "auto"
    dtype: str = "auto"
    gpu_dtype: str = "auto"
    """What `dtype="auto"` means on a GPU."""
    device_map: str | None = None

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        if self.device_map is not None:
            require_choice("device map", self.device_map, DEVICE_MAPS)


def with_revision(models: Sequence[str], revision: str | None) -> list[str]:
    if not revision:
        return list(models)
    if len(models) > 1 or "@" in models[0]:
        raise InputError("--revision is for one model. Otherwise, write each as NAME@REVISION.")
    return [f"{models[0]}@{revision}"]


def evenly_spaced(depth: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, depth - 1, count).round().astype(int)).tolist()


def means_all(layers: Layers | None) -> bool:
    return isinstance(layers, str) and layers.strip() == "all"


def numbers_below(given: str | int | Sequence[int], limit: int) -> list[int] | None:
    """Of a comma list, one number or several. None unless all are whole and in range."""
    items = given.split(",") if isinstance(given, str) else np.ravel(given).tolist()
    parts = [str(item).strip() for item in items]
    are_valid = parts and all(part.isdecimal() and int(part) < limit for part in parts)
    return list(dict.fromkeys(map(int, parts))) if are_valid else None


def choose_layers(layers: Layers | None, depth: int, default: Sequence[int]) -> list[int]:
    """The layers that were asked for, in rising order."""
    if layers is None:
        return list(default)
    if means_all(layers):
        return list(range(depth))
    if not (chosen := numbers_below(layers, depth)):
        raise InputError(
            f"--layers takes all, or a comma list from 0 to {depth - 1}, not {layers!r}."
        )
    return sorted(chosen)
