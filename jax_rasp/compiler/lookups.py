"""An MLP as a lookup table, with one test for each box of inputs that gives one result."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from jaxtyping import Int

from jax_rasp.compiler.variables import Linear, Steps, Variable

Codes = Int[np.ndarray, "..."]
"""An axis for each input variable. An entry is the index of the result's value."""
Box = tuple[dict[int, list[int]], int]
"""The indices that it spans along some of the axes, and its result."""


def _equal_slices(codes: Codes, axis: int) -> list[list[int]]:
    groups: dict[bytes, list[int]] = {}
    for index, part in enumerate(np.moveaxis(codes, axis, 0)):
        groups.setdefault(part.tobytes(), []).append(index)
    return list(groups.values())


def _split(codes: Codes, sides: dict[int, list[int]], skipped: int) -> Iterator[Box]:
    if codes.min() == codes.max():
        if codes.min() != skipped:
            yield sides, int(codes.min())
        return
    slices = {axis: _equal_slices(codes, axis) for axis in range(codes.ndim)}
    varying = [axis for axis in slices if len(slices[axis]) > 1]
    axis = min(varying, key=lambda axis: len(slices[axis]))
    for indices in slices[axis]:
        yield from _split(codes.take(indices[:1], axis), sides | {axis: indices}, skipped)


def _commonest(codes: Codes) -> int:
    return int(np.bincount(codes.ravel()).argmax())


def boxes(codes: Codes, most: int) -> list[Box] | None:
    """Disjoint boxes that cover all but the commonest result. None if there are over `most`.

    >>> boxes(np.array([[0, 0, 1], [0, 0, 0]]), 9)
    [({0: [0], 1: [2]}, 1)]
    """
    found = list(islice(_split(codes, {}, _commonest(codes)), most + 1))
    return found if len(found) <= most else None


def lookup(
    inputs: Sequence[Variable], codes: Codes, found: Sequence[Box], *, just_in_time: bool
) -> Steps:
    tests, results = Linear(len(found)), np.eye(codes.max() + 1)
    for test, (sides, _) in enumerate(found):
        tests.bias[test] = 0.5 - len(sides)
        for axis, indices in sides.items():
            is_inside = np.isin(range(len(inputs[axis])), indices)
            # The coordinates sum to 1, so the fewer of them are read, which pick up less noise.
            offset = float(is_inside.mean() > 0.5)
            tests.of(inputs[axis])[:, test] = is_inside - offset
            tests.bias[test] += offset
    base = results[_commonest(codes)]
    return Steps(tests, results[[result for _, result in found]] - base, base, just_in_time)
