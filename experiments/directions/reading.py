"""Vectors from a user's file or arrays. Nothing is unpickled."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from experiments.directions.control_vectors import read_control_vector
from experiments.directions.vectors import Vectors, as_rows, layers_of, require_rows
from stats.checks import as_numpy
from stats.errors import InputError

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".joblib")


@contextmanager
def using_file(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is told as a fault of this file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror or error}.") from error
    except JSONDecodeError as error:
        raise InputError(f"Cannot use {path}: it is no valid JSON ({error}).") from error
    except Exception as error:  # each library fails in its own way
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"Cannot use {path}: it is damaged or a pickle ({cause}).") from error


def _read_npy(path: Path) -> Vectors:
    return Vectors({None: as_rows(np.lib.format.open_memmap(path, mode="r"), "it")})


def _read_safetensors(path: Path) -> Vectors:
    with safe_open(path, "pt") as file:  # NumPy has no bfloat16
        keys, part = layers_of(file.offset_keys())
        for key in keys.values():
            require_rows(tuple(file.get_slice(key).get_shape()), key)
        rows = {layer: as_rows(as_numpy(file.get_tensor(key)), key) for layer, key in keys.items()}
        return Vectors(rows, part or (file.metadata() or {}).get("part"))


_READERS: dict[str, Callable[[Path], Vectors]] = {
    ".npy": _read_npy,
    ".safetensors": _read_safetensors,
    ".gguf": read_control_vector,
}


def read_vectors(path: Path) -> Vectors:
    with using_file(path):
        path.stat()
        if (ending := path.suffix.lower()) in _PICKLES:
            raise InputError(
                "it is a pickle, which could run any code as it loads. Save the vector with "
                "numpy.save or safetensors."
            )
        if ending not in _READERS:
            raise InputError(f"a direction's file ends in one of {', '.join(_READERS)}.")
        return _READERS[ending](path)


def vectors_of(given: Any) -> Vectors:
    """Of one array or tensor, or of a dictionary that has one for each layer."""
    try:
        if not isinstance(given, Mapping):
            return Vectors({None: as_rows(as_numpy(given, "it"), "it")})
        keys, part = layers_of(list(given))
        names = {layer: f"its entry {key}" for layer, key in keys.items()}
        arrays = {layer: as_numpy(given[key], names[layer]) for layer, key in keys.items()}
        return Vectors({layer: as_rows(arrays[layer], names[layer]) for layer in keys}, part)
    except InputError as error:
        raise InputError(f"Cannot use the direction: {error}") from error
