"""Our directions, in files for other tools."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors import numpy as safetensors
from safetensors import safe_open

from experiments.directions import control_vectors
from experiments.directions.reading import using_file
from experiments.run_folder.files import atomic
from stats.edits import Site
from stats.errors import InputError
from stats.subspace import Basis

_AUTHOR = "subspan"


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _is_ours(path: Path) -> bool:
    try:
        with using_file(path):
            if is_gguf(path):
                return control_vectors.author_of(path) == _AUTHOR
            with safe_open(path, "np") as file:
                return (file.metadata() or {}).get("author") == _AUTHOR
    except InputError:
        return False


def require_exportable(path: Path, site: Site | None) -> None:
    """`site` is None while it is still to be chosen."""
    if path.suffix.lower() not in (".gguf", ".safetensors"):
        raise InputError(f"Cannot export to {path}: its name must end in .gguf or .safetensors.")
    if path.exists() and not _is_ours(path):  # a model's weights have these endings too
        raise InputError(f"{path} exists, and subspan did not export it. Choose another name.")
    if site and is_gguf(path) and (site.part != "block" or site.layer < 1):
        raise InputError(
            f"GGUF cannot express {site}: llama.cpp adds a vector only to a block's output, from "
            "layer 1 on. Choose such a site, or export to .safetensors."
        )


def _write(path: Path, site: Site, arrays: Mapping[str, np.ndarray], **about: str) -> None:
    about |= {"author": _AUTHOR, "part": site.part}
    if site.head is not None:
        about["head"] = str(site.head)
    tensors = {key: np.ascontiguousarray(array, np.float32) for key, array in arrays.items()}
    with atomic(path) as partial:
        partial.write_bytes(safetensors.save(tensors, about))


def write_vector(
    path: Path, site: Site, vector: Float[np.ndarray, " width"], toward: str, model_type: str
) -> None:
    require_exportable(path, site)
    if is_gguf(path):
        with atomic(path) as partial:
            control_vectors.write_control_vector(partial, {site.layer: vector}, model_type, _AUTHOR)
    else:
        _write(path, site, {f"direction.{site.layer}": vector}, toward=toward)


def write_subspace(
    path: Path, site: Site, basis: Basis, means: Mapping[str, Float[np.ndarray, " width"]]
) -> None:
    """All that an erasure needs."""
    if is_gguf(path):
        raise InputError(
            "GGUF cannot express a subspace or its erasure, since llama.cpp only adds a vector. "
            "Give toward, or export to .safetensors."
        )
    require_exportable(path, site)
    arrays = {f"{site.layer}/basis": basis, f"{site.layer}/means": np.stack(list(means.values()))}
    _write(path, site, arrays, labels=json.dumps(list(means)))
