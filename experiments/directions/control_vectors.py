"""llama.cpp's control vectors. It adds the tensor `direction.N` to the output of block N, which is
our layer N, and has no place for one at block 0."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from jaxtyping import Float

from experiments.directions.vectors import Rows, Vectors, as_rows
from stats.errors import InputError

_ARCHITECTURE = "controlvector"
_MOST_BYTES = 2**26  # hundreds of layers of the widest model


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package reads on past the end, and for ever if a list's length is damaged."""
        values = super()._get(offset, dtype, count, override_order)
        if len(values) < count:
            raise ValueError("it ends too early")
        return values


def _open(path: Path) -> gguf.GGUFReader:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError("it is too large for a control vector. Is it a model?")
    return _Reader(path)


def read_control_vector(path: Path) -> Vectors:
    rows: dict[int | None, Rows] = {}
    for tensor in _open(path).tensors:
        if not (named := re.fullmatch(r"direction\.([1-9]\d{0,5})", tensor.name)):
            raise InputError(
                f"it holds the tensor {tensor.name[:60]!r}, and a control vector has only "
                "direction.N, with N from 1."
            )
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32 or tensor.data.ndim != 1:
            raise InputError(f"{tensor.name} is not one float32 vector, as llama.cpp needs.")
        rows[int(named[1])] = as_rows(tensor.data, tensor.name)
    if not rows:
        raise InputError("it holds no vector.")
    return Vectors(rows, "block")


def author_of(path: Path) -> str | None:
    field = _open(path).get_field(gguf.Keys.General.AUTHOR)
    return field.contents() if field else None


def write_control_vector(
    path: Path, vectors: Mapping[int, Float[np.ndarray, " width"]], model_type: str, author: str
) -> None:
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    writer.add_author(author)
    writer.add_string(f"{_ARCHITECTURE}.model_hint", model_type)  # repeng needs one
    writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(vectors))
    for layer, vector in vectors.items():
        writer.add_tensor(f"direction.{layer}", vector.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
