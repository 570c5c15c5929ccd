"""Input checks shared by the statistics: float64 out, and errors that name the place."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from stats.errors import InputError

Labels: TypeAlias = Sequence[Any] | np.ndarray
Matrix: TypeAlias = Float[np.ndarray, "row width"]


def finite(x: Any, name: str, *axes: str) -> np.ndarray:
    """`x` as float64, with one axis for each name in `axes` and no NaN or infinity."""
    try:
        array = np.asarray(x, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers.") from error
    if array.ndim != len(axes) or array.size == 0:
        raise InputError(f"{name} must be a non-empty [{', '.join(axes)}], not {array.shape}.")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0]
        place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
        raise InputError(f"{name} is not finite at {place}.")
    return array


def as_matrix(x: Any, name: str = "x") -> Matrix:
    """`x` as a finite float64 `[row, column]`."""
    return finite(x, name, "row", "column")


def encode(labels: Labels, rows: int, name: str = "labels") -> Int[np.ndarray, " row"]:
    """Labels of any one type as 0, 1, 2, ... in sorted order."""
    array = np.asarray(labels)
    if array.shape != (rows,):
        raise InputError(f"{name} must have one entry for each of {rows} rows, not {array.shape}.")
    return np.unique(array, return_inverse=True)[1]


def one_hot(codes: Int[np.ndarray, " row"]) -> Float[np.ndarray, "row label"]:
    return (codes[:, None] == np.arange(codes.max() + 1)).astype(np.float64)


def group_means(x: Matrix, codes: Int[np.ndarray, " row"]) -> Float[np.ndarray, "label width"]:
    """The mean row of each label. Every code up to the largest must occur."""
    members = one_hot(codes)
    return (members / members.sum(axis=0)).T @ x
