"""Activations that another tool made, as the first stages of a run folder."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors

from experiments.console import note
from experiments.fars.design import Activations, Design
from experiments.fars.settings import Settings
from experiments.fars.stages import array_stages
from experiments.fars.stages.constant_layers import constant_layers
from experiments.fars.stages.layer_keys import NAME, activation_keys
from experiments.language_models.memory import require_memory
from experiments.method.findings import Findings
from experiments.report.wording import listed
from experiments.run_folder.files import file_hash
from experiments.run_folder.folder import RunFolder, Stage
from experiments.study import Study
from llm_bridge.stimuli.stimulus import digest
from stats.errors import InputError, require_choice

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Stored(NamedTuple):
    arrays: dict[str, np.ndarray]
    """One array, or one for each layer in order."""
    keys: list[str]
    """All that the file has."""


def _require_room(size: int) -> None:
    require_memory(4 * size, "it", "Save fewer layers.")


def _read_npy(path: Path) -> _Stored:
    array = np.lib.format.open_memmap(path, mode="r")  # checks the length, and never unpickles
    return _Stored({NAME: array}, [NAME])


def _read_npz(path: Path) -> _Stored:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        keys, arrays = activation_keys(entries), {}
        _require_room(sum(entries[key].file_size for key in keys))
        for key in keys:
            with archive.open(entries[key]) as file:
                arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    return _Stored(arrays, list(entries))


def _tensor_values(tensor: dict[str, Any]) -> np.ndarray:
    require_choice("type", tensor["dtype"], _SAFETENSORS_TYPES)
    values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # the upper half of a float32, which NumPy lacks a type for
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(tensor["shape"])


def _read_safetensors(path: Path) -> _Stored:
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    arrays = {key: _tensor_values(tensors[key]) for key in activation_keys(tensors)}
    return _Stored(arrays, list(tensors))


_READERS: dict[str, Callable[[Path], _Stored]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
}


def _stacked(stored: _Stored, rows: int) -> tuple[np.ndarray, str]:
    """One `[row, width]` array a layer as one array, and how they were read."""
    keys = list(stored.arrays)
    needed = (rows, *stored.arrays[keys[0]].shape[-1:])
    for key, array in stored.arrays.items():
        if array.ndim != 2 or array.shape != needed:
            raise InputError(
                f"{key} has the shape {array.shape}, and {rows} stimuli need [{rows}, width] in "
                "each layer, all of one width."
            )
    reading = (
        f"read its {len(keys)} arrays from {keys[0]} to {keys[-1]} as layers 0 to {len(keys) - 1}"
    )
    if unused := sorted(set(stored.keys) - set(keys)):
        reading += f", and left out {listed(unused)}"
    return np.stack(list(stored.arrays.values()), axis=1), reading


def _rows_first(stored: _Stored, rows: int) -> tuple[np.ndarray, str | None]:
    """As `[row, layer, width]`, and how it was read if that needs saying."""
    if len(stored.arrays) > 1:
        return _stacked(stored, rows)
    (array,) = stored.arrays.values()
    if array.ndim == 2 and len(array) == rows:
        return array[:, None], None
    if array.ndim != 3 or rows not in array.shape[:2]:
        raise InputError(
            f"its shape is {array.shape}, and {rows} stimuli need [{rows}, layer, width] or "
            f"[layer, {rows}, width]."
        )
    if len(array) != rows:
        return array.swapaxes(0, 1), f"read its shape {array.shape} as [layer, row, width]"
    if array.shape[1] == rows:
        raise InputError(
            f"either of the first axes of its shape {array.shape} could be the rows. Save one "
            "array for each layer, as layer_0, layer_1 and so on."
        )
    return array, None


def _checked(array: np.ndarray) -> Activations:
    if array.size == 0:
        raise InputError("it holds no values.")
    with np.errstate(over="ignore"):
        array = np.asarray(array, dtype=np.float32, order="C")
    is_zero = ~array.any(axis=2)
    for faulty, fault in (
        (~np.isfinite(array).all(axis=2), "is not finite in float32"),
        # A whole layer of zeros is a constant one, which the analysis leaves out.
        (is_zero & ~is_zero.all(axis=0), "is all zeros, as padding would be"),
    ):
        if faulty.any():
            row, layer = np.argwhere(faulty)[0]
            raise InputError(f"row {row}, layer {layer} {fault}.")
    return array


def read_activations(path: Path, rows: int) -> Activations:
    """From `[row, layer, width]`, `[layer, row, width]`, or `[row, width]` for each layer."""
    try:
        require_choice("kind of file", path.suffix.lower(), _READERS)
        _require_room(path.stat().st_size)
        stored = _READERS[path.suffix.lower()](path)
        for array in stored.arrays.values():
            if array.dtype.kind not in "fiu":
                raise InputError(f"it holds {array.dtype}, not real numbers. Save it as float32.")
        array, reading = _rows_first(stored, rows)
        activations = _checked(array)
        if reading:
            note(f"{path}: {reading}.")
        return activations
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"Cannot use {path}: there is no such file.") from error
    except Exception as error:  # a broken file fails in NumPy, zip, zlib or safetensors
        raise InputError(f"Cannot use {path}: it is damaged or holds objects ({error}).") from error


class UserArrays:
    """Reads and checks the files when it is made, so before any folder is touched."""

    def __init__(self, trained: Path, untrained: Path | None, design: Design) -> None:
        self.name, self._design = trained.stem, design
        self._paths = {"trained": trained} | ({"untrained": untrained} if untrained else {})
        rows = len(design.stimuli)
        self._arrays = {name: read_activations(path, rows) for name, path in self._paths.items()}
        self.shape = self._arrays["trained"].shape
        if untrained and (other := self._arrays["untrained"].shape) != self.shape:
            raise InputError(f"{untrained} has the shape {other}, but {trained} has {self.shape}.")
        for name, array in self._arrays.items():
            if len(constant := constant_layers(array, design)) == self.shape[1]:
                raise InputError(
                    f"Cannot use {self._paths[name]}: every layer is constant. "
                    f"Layer 0 is {constant[0]}."
                )

    def _findings(self, name: str) -> Findings:
        tables = {"stimuli": pd.DataFrame(self._design.stimuli)} if name == "trained" else {}
        details = {"shape": list(self.shape)}
        return Findings(tables, arrays={NAME: self._arrays[name]}, details=details)

    def store(self, run: RunFolder, settings: Settings) -> dict[str, Activations]:
        """Returns them by name, mapped from the folder, so that workers need no copy of them."""
        for name, path in self._paths.items():
            inputs = {"activations": file_hash(path)}
            stage = partial(Stage, title=f"import of {path.name}", arrays=array_stages.ARRAYS[name])
            if name == "trained":
                inputs["stimuli"] = digest(self._design.stimuli)
                source = {"model": self.name, "source": "arrays"}
                stored = stage(name="extract", settings=source, inputs=inputs, tables=["stimuli"])
            else:
                stored = stage(name="untrained", inputs=inputs, needs=["extract"])
            Study(run, {"model": self.name}).ensure(stored, partial(self._findings, name))
            file = run.path / array_stages.ARRAYS[name]  # a header, and then the values
            start = file.stat().st_size - self._arrays[name].nbytes
            self._arrays[name] = np.asarray(np.memmap(file, np.float32, "r", start, self.shape))
        array_stages.ensure_bases(run, self._arrays["trained"], settings)
        return self._arrays
