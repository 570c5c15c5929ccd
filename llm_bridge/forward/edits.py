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


def _stacked_on_device(
    arrays: Sequence[Any], needed: Bool[np.ndarray, "edit row"], width: int, device: torch.device
) -> Float[Tensor, "edit row width"]:
    """Only the needed vectors travel, and the device repeats them and fills in zeros. The host
    would take longer over that than a GPU over the pass."""
    vectors, places, count = [np.zeros((1, width))], np.zeros(needed.shape, np.int64), 1
    for array, is_needed, own in zip(arrays, needed, places, strict=True):
        if array is None:
            continue
        if array.ndim == 1:
            vectors.append(np.asarray(array)[None])
            own[:] = count
        else:
            rows = np.flatnonzero(is_needed[: len(array)])
            vectors.append(np.asarray(array if len(rows) == len(array) else array[rows]))
            own[rows] = count + np.arange(len(rows))
        count += len(vectors[-1])
    table = torch.from_numpy(np.concatenate(vectors, dtype=np.float32))
    return to_device(table, device)[to_device(torch.from_numpy(places), device)]


def _stacked(
    arrays: Sequence[Any], needed: Bool[np.ndarray, "edit row"], device: torch.device
) -> Float[Tensor, "edit row width"] | None:
    """Each array has its first rows, or one vector for all of them."""
    given = [array for array in arrays if array is not None]
    if not given:
        return None
    if all(getattr(array, "requires_grad", False) for array in arrays):
        return torch.stack(given)
    if device.type != "cpu":
        return _stacked_on_device(arrays, needed, given[0].shape[-1], device)
    stack = np.zeros((*needed.shape, given[0].shape[-1]), np.float32)
    for padded, array in zip(stack, arrays, strict=True):
        if array is not None:
            padded[: len(array) if array.ndim == 2 else None] = np.asarray(array)
    return torch.from_numpy(stack)


def stack_edits(edits: Sequence[Edit], marks: int, device: torch.device) -> Stack:
    def flags(values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), device).view(len(edits), -1, 1)

    rank = max((len(edit.read) for edit in edits if edit.read is not None), default=0)
    every = np.ones((len(edits), rank), bool)
    read = write = _stacked([edit.read for edit in edits], every, device)
    if any(edit.write is not edit.read for edit in edits):
        write = _stacked([edit.write for edit in edits], every, device)
    replaces = np.array([edit.read is None and edit.toward is not None for edit in edits])
    at = np.array([np.ones(marks, bool) if edit.at is None else edit.at for edit in edits])
    return Stack(
        read,
        write,
        toward=_stacked([edit.toward for edit in edits], at, device),
        shift=_stacked([edit.shift for edit in edits], at, device),
        replaces=flags(replaces) if replaces.any() else None,
        at=None if at.all() else flags(at),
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
