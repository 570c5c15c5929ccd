"""Activations that another tool made, as the first stages of a run folder."""

import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors

from experiments.fars import array_stages
from experiments.fars.design import Activations, Design
from experiments.fars.settings import Settings
from experiments.resources.memory import require_memory
from experiments.run_folder.files import file_hash, write_arrays
from experiments.run_folder.folder import RunFolder, Stage
from llm_bridge.stimuli.stimulus import digest
from stats.errors import InputError, require_choice

_NAME = "activations"
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def _only_name(names: Iterable[str]) -> str:
    names = list(names)
    if _NAME in names or len(names) == 1:
        return _NAME if _NAME in names else names[0]
    listed = f"{', '.join(names):.100}" or "none"
    raise InputError(f"it must hold one array, or one named {_NAME}. It holds: {listed}.")


def _require_room(size: int) -> None:
    require_memory(4 * size, "it", "Save fewer layers.")


def _read_npy(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, mode="r")  # checks the length, and never unpickles


def _read_npz(path: Path) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        entry = entries[_only_name(entries)]
        _require_room(entry.file_size)
        with archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _read_safetensors(path: Path) -> np.ndarray:
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    tensor = tensors[_only_name(tensors)]
    require_choice("type", tensor["dtype"], _SAFETENSORS_TYPES)
    values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # the upper half of a float32, which NumPy lacks a type for
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(tensor["shape"])


_READERS: dict[str, Callable[[Path], np.ndarray]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
}


def _checked(array: np.ndarray, rows: int) -> Activations:
    if array.dtype.kind not in "fiu":
        raise InputError(f"it holds {array.dtype}, not real numbers. Save it as float32.")
    array = array[:, None] if array.ndim == 2 else array
    if array.ndim != 3 or array.size == 0 or len(array) != rows:
        hint = " Swap its first two axes." if array.ndim == 3 and array.shape[1] == rows else ""
        raise InputError(
            f"its shape is {array.shape}, and {rows} stimuli need [{rows}, layer, width].{hint}"
        )
    with np.errstate(over="ignore"):
        array = np.array(array, dtype=np.float32)
    for faulty, fault in (
        (~np.isfinite(array).all(axis=2), "is not finite in float32"),
        (~array.any(axis=2), "is all zeros, as padding would be"),
    ):
        if faulty.any():
            row, layer = np.argwhere(faulty)[0]
            raise InputError(f"row {row}, layer {layer} {fault}.")
    if len(same := np.flatnonzero(~np.ptp(array, axis=0).any(axis=1))):
        raise InputError(f"layer {same[0]} is the same for every row. Leave that layer out.")
    return array


def read_activations(path: Path, rows: int) -> Activations:
    """`[row, layer, width]`, or `[row, width]` for one layer."""
    try:
        require_choice("kind of file", path.suffix.lower(), _READERS)
        _require_room(path.stat().st_size)
        return _checked(_READERS[path.suffix.lower()](path), rows)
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

    def _store(self, run: RunFolder, name: str) -> dict[str, list[int]]:
        write_arrays(run.path / array_stages.ARRAYS[name], {_NAME: self._arrays[name]})
        if name == "trained":
            run.write_table("stimuli", pd.DataFrame(self._design.stimuli).assign(model=self.name))
        return {"shape": list(self.shape)}

    def store(self, run: RunFolder, settings: Settings) -> None:
        hashes = {name: file_hash(path) for name, path in self._paths.items()}
        first = Stage(
            name="extract",
            settings={"model": self.name, "source": "arrays"},
            seed=0,
            inputs={"activations": hashes["trained"], "stimuli": digest(self._design.stimuli)},
            outputs=[array_stages.ARRAYS["trained"], "tables/stimuli.csv"],
        )
        run.ensure(first, partial(self._store, run, "trained"))
        if "untrained" in hashes:
            second = Stage(
                name="untrained",
                settings={},
                seed=0,
                inputs={"activations": hashes["untrained"]},
                needs=["extract"],
                outputs=[array_stages.ARRAYS["untrained"]],
            )
            run.ensure(second, partial(self._store, run, "untrained"))
        self._arrays.clear()
        array_stages.ensure_bases(run, settings)
