"""The edits of one site in one call of a model, stacked so that they travel and act together."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from llm_bridge.forward.state import to_device
from stats.edits import Edit, Intervention, Site, edits_of


class Stack(NamedTuple):
    """The fields of several edits, on the device. One that none of them has is None."""

    read: Float[Tensor, "edit k width"] | None
    """A lower rank is padded with rows of zeros."""
    write: Float[Tensor, "edit k width"] | None
    toward: Float[Tensor, "edit mark width"] | None
    shift: Float[Tensor, "edit mark width"] | None
    replaces: Bool[Tensor, "edit 1 1"] | None
    at: Bool[Tensor, "edit mark 1"] | None


def _stacked(arrays: Sequence[Any], rows: int, device: torch.device) -> Tensor | None:
    """Each array has up to `rows` rows, or one vector for all of them."""
    given = [array for array in arrays if array is not None]
    if not given:
        return None
    if all(getattr(array, "requires_grad", False) for array in arrays):
        return torch.stack(given)
    stack = np.zeros((len(arrays), rows, given[0].shape[-1]), np.float32)
    for padded, array in zip(stack, arrays, strict=True):
        if array is not None:
            padded[: len(array) if array.ndim == 2 else rows] = np.asarray(array)
    return to_device(torch.from_numpy(stack), device)


def stack_edits(edits: Sequence[Edit], marks: int, device: torch.device) -> Stack:
    def flags(values: Sequence[Any]) -> Tensor:
        return to_device(torch.from_numpy(np.array(values)), device).view(len(edits), -1, 1)

    rank = max((len(edit.read) for edit in edits if edit.read is not None), default=0)
    read = write = _stacked([edit.read for edit in edits], rank, device)
    if any(edit.write is not edit.read for edit in edits):
        write = _stacked([edit.write for edit in edits], rank, device)
    replaces = [edit.read is None and edit.toward is not None for edit in edits]
    at = [np.ones(marks, bool) if edit.at is None else edit.at for edit in edits]
    return Stack(
        read,
        write,
        toward=_stacked([edit.toward for edit in edits], marks, device),
        shift=_stacked([edit.shift for edit in edits], marks, device),
        replaces=flags(replaces) if any(replaces) else None,
        at=None if np.all(at) else flags(at),
    )


def apply_edits(x: Float[Tensor, "edit mark width"], stack: Stack) -> Tensor:
    """x + (toward − x) readᵀ write + shift, in float32. A stack of one edit serves any rows."""
    # A layer may lie on another device than the model's input.
    read, write, toward, shift, replaces, at = (
        None if values is None else values.to(x.device) for values in stack
    )
    changed = x = x.float()
    if toward is not None and read is not None and write is not None:
        changed = x + (toward - x) @ read.mT @ write
    if toward is not None and replaces is not None:
        changed = torch.where(replaces, toward, changed)
    if shift is not None:
        changed = changed + shift
    return changed if at is None else torch.where(at, changed, x)


def edits_by_site(interventions: Sequence[Intervention]) -> Iterator[tuple[Site, dict[int, Edit]]]:
    """The edits of each site, by their intervention's number. Where an intervention has several
    at one site, that site comes several times."""
    found: dict[Site, dict[int, list[Edit]]] = {}
    for number, intervention in enumerate(interventions):
        for edit in edits_of(intervention):
            if not edit.does_nothing:
                found.setdefault(edit.site, {}).setdefault(number, []).append(edit)
    for site, by_number in found.items():
        for edits in zip_longest(*by_number.values()):
            yield site, {at: edit for at, edit in zip(by_number, edits, strict=True) if edit}
