"""A vector or a basis for each of some layers, and the keys that name a layer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import orth

from stats.checks import finite
from stats.edits import Site
from stats.errors import InputError
from stats.subspace import Basis

MOST_ROWS = 256
_ANOTHER_DIRECTION = 1e-5  # float32 rounding leaves rows that repeat each other this far apart
_LAYER = re.compile(
    r"(?:(?:model\.|transformer\.|gpt_neox\.)*(?:direction|layers?|blocks?|h)[._]?)?(\d{1,6})(?:/basis)?"
)
_HOOK = re.compile(r"blocks\.(\d{1,6})\.hook_(resid_pre|resid_post|attn_out|mlp_out)")
_HOOKED_PARTS = {"attn_out": "attention", "mlp_out": "mlp"}

Rows = Float[np.ndarray, "k width"]


class Vectors(NamedTuple):
    rows: Mapping[int | None, Rows]
    """By layer. An array that names no layer stands alone, under None."""
    part: str | None = None
    """If the file says which."""


def hooked_site(hook: str) -> Site | None:
    """Of TransformerLens's name for a hook. A block's input is the output of the one below it.

    >>> str(hooked_site("blocks.6.hook_resid_pre")), str(hooked_site("blocks.6.hook_mlp_out"))
    ('the block of layer 5', 'the mlp of layer 6')
    """
    if not (found := _HOOK.fullmatch(hook)):
        return None
    layer = int(found[1]) - (found[2] == "resid_pre")
    if layer < 0:
        raise InputError(f"{hook} is the embedding, and only the layers' outputs are studied.")
    return Site(layer, _HOOKED_PARTS.get(found[2], "block"))


def require_rows(shape: tuple[int, ...], name: str) -> None:
    """It needs only the shape, so a large array is refused before it is read."""
    axes = [size for size in shape if size != 1]
    if len(axes) not in (1, 2) or not all(axes):
        raise InputError(f"{name} has the shape {shape}. Give [width], or a basis [k, width].")
    if len(axes) == 2 and axes[0] > min(MOST_ROWS, axes[1]):
        raise InputError(
            f"{name} has the shape {shape}. A basis is [k, width], with one direction in each of "
            f"at most {MOST_ROWS} rows. Transpose it, or give fewer."
        )


def as_rows(values: np.ndarray, name: str) -> Rows:
    require_rows(values.shape, name)
    return finite(np.atleast_2d(values.squeeze()), name, "row", "column")


def layers_of(keys: list[Any]) -> tuple[dict[int | None, Any], str | None]:
    """The key of each layer, and the part if the keys name one."""
    found: dict[int | None, Any] = {}
    # A probe has its bias beside its weights, and a saved subspace its labels' means.
    keys, parts = [key for key in keys if key != "bias" and "/means" not in str(key)], set()
    for key in keys:
        layer: int | None = None
        if site := hooked_site(str(key)):
            layer = site.layer
            parts.add(site.part)
        elif named := _LAYER.fullmatch(str(key)):
            layer = int(named[1])
        elif len(keys) > 1 or re.search(r"\d", str(key)):
            raise InputError(
                f"the key {str(key)[:60]!r} names no layer. Write such keys as 6, layers.6 or "
                "blocks.6.hook_resid_post, where 0 is the first block's output."
            )
        if found.setdefault(layer, key) != key:
            raise InputError(f"both {found[layer]} and {key} are of layer {layer}. Keep one.")
    if not found or len(parts) > 1:
        raise InputError("it holds vectors of several parts." if found else "it holds no vector.")
    return found, parts.pop() if parts else None


def span_of(rows: Rows) -> Basis:
    """A short row counts as much as a long one, and a row of zeros not at all."""
    rows = rows[rows.any(axis=1)]
    rows = rows / np.abs(rows).max(axis=1, keepdims=True)
    return orth(rows.T, _ANOTHER_DIRECTION).T
