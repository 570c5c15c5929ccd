"""Which of a file's named arrays are the activations, and in what order."""

import re
from collections.abc import Iterable

from stats.errors import InputError

NAME = "activations"

# The hyphen of "layer-1" is no minus sign, and that of "layer_-1" is.
_NUMBER = re.compile(r"(?:(?<![A-Za-z0-9])-)?[0-9]+")


def _numbers(key: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(key)))


def _is_one_series(keys: list[str]) -> bool:
    """Whether the keys differ in one number, and in nothing else."""
    if len(keys) < 2 or len({tuple(_NUMBER.split(key)) for key in keys}) > 1:
        return False
    distinct = [len(set(place)) for place in zip(*map(_numbers, keys), strict=True)]
    return [count for count in distinct if count > 1] == [len(keys)]


def activation_keys(names: Iterable[str]) -> list[str]:
    """The one key that holds all layers, or a key for each layer in the order of their numbers.

    >>> activation_keys(["layer_10", "labels", "layer_9"])
    ['layer_9', 'layer_10']
    """
    names = sorted(names)
    if NAME in names:
        return [NAME]
    if len(names) == 1:
        return names
    numbered = [name for name in names if _NUMBER.search(name)]
    if _is_one_series(numbered):
        return sorted(numbered, key=_numbers)
    listed = f"{', '.join(names):.100}" or "none"
    raise InputError(
        f"it must hold one array, one named {NAME}, or one for each layer under names that differ "
        f"only in the layer's number. It holds: {listed}."
    )
