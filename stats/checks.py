"""Input checks shared by the statistics: float64 out, and errors that name the place."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from stats.errors import InputError

Labels: TypeAlias = Sequence[Any] | np.ndarray
Matrix: TypeAlias = Float[np.ndarray, "row width"]

# Between these sizes, a sum of squares neither overflows nor vanishes in float64.
SMALLEST, LARGEST = 1e-100, 1e100
MOST_DRAWS = 10**8
_LARGEST_EXACT_INTEGER = 2**53


def _without_tensors(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return [_without_tensors(item) for item in values]
    if not hasattr(values, "requires_grad"):  # the mark of a PyTorch tensor
        return values
    tensor = values.detach().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


def as_numpy(values: Any, name: str = "values") -> np.ndarray:
    """Anything array-like as a NumPy array, copied only if it must be.

    PyTorch tensors, alone or in lists, may be on any device and may require gradients. Types that
    NumPy lacks, such as bfloat16, become float32, and so do a tensor's half-precision values.

    >>> as_numpy([(1, 2), np.array([3, 4])]).tolist()
    [[1, 2], [3, 4]]
    """
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries. Fill them in, or leave their rows out.")
    try:
        array = np.asarray(_without_tensors(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a dense, rectangular array.") from error
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's bfloat16
        return array.astype(np.float32)
    return array


def as_floats(values: Any, name: str) -> np.ndarray:
    """Real numbers of any shape, as float64."""
    array = as_numpy(values, name)
    if array.dtype.kind not in "biufO":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}.")
    try:
        floats = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers.") from error
    if array.dtype.kind in "iu" and np.abs(floats).max(initial=0) >= _LARGEST_EXACT_INTEGER:
        raise InputError(f"{name} has integers too large for float64. Subtract their offset.")
    return floats


def require_finite(array: np.ndarray, name: str, axes: Sequence[str] = ()) -> None:
    """Refuse NaN, infinity and sizes above `LARGEST`, and name the first by `axes` or by index."""
    if float(array.min(initial=0)) >= -LARGEST and float(array.max(initial=0)) <= LARGEST:
        return
    index = np.argwhere(~(np.abs(array, dtype=np.float64) <= LARGEST))[0].tolist()
    place = f"index {index}"
    if axes:
        place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
    if np.isfinite(array[tuple(index)]):
        raise InputError(f"{name} is larger than {LARGEST:g} at {place}. Scale it down.")
    raise InputError(f"{name} is not finite at {place}.")


def finite(x: Any, name: str, *axes: str) -> np.ndarray:
    """`x` as float64, with one axis for each name in `axes` and no NaN or infinity."""
    array = as_floats(x, name)
    if array.ndim != len(axes) or array.size == 0:
        raise InputError(f"{name} must be a non-empty [{', '.join(axes)}], not {array.shape}.")
    require_finite(array, name, axes)
    return array


def as_matrix(x: Any, name: str = "x") -> Matrix:
    """`x` as a finite float64 `[row, column]`."""
    return finite(x, name, "row", "column")


def as_vectors(x: Any, name: str, width: int) -> Float[np.ndarray, "*row width"]:
    """`x` as finite float64 vectors of one width, in an array of any shape."""
    array = as_floats(x, name)
    if array.shape[-1:] != (width,):
        raise InputError(f"{name} must have the width {width}, but its shape is {array.shape}.")
    require_finite(array, name, ("row", "column") if array.ndim == 2 else ())
    return array


def require_measurable(spreads: Float[np.ndarray, "*column"], name: str) -> None:
    """Refuse a spread that is not zero, but whose square would be."""
    if ((spreads > 0) & (spreads < SMALLEST)).any():
        raise InputError(f"{name} varies by less than {SMALLEST:g}. Scale it up.")


def whole_number(value: Any, name: str, lowest: int, highest: float = np.inf) -> int:
    """`value` as a plain integer. A float is refused even if it is whole, and so is a boolean."""
    number = value
    if hasattr(value, "shape") and value.shape == ():  # such as the result of argmax
        number = value.item()
    if not isinstance(number, int) or isinstance(number, bool) or not lowest <= number <= highest:
        allowed = f"from {lowest}" if highest == np.inf else f"from {lowest} to {highest}"
        raise InputError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return int(number)


def real_number(value: Any, name: str, lowest: float, highest: float) -> float:
    """`value` as a plain float, from `lowest` to `highest` inclusive."""
    number = value
    if hasattr(value, "shape") and value.shape == ():
        number = value.item()
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not is_number or not lowest <= number <= highest:
        raise InputError(f"{name} must be a number from {lowest:g} to {highest:g}, not {value!r}.")
    return float(number)


def share(value: Any, name: str) -> float:
    """`value` as a plain float strictly between 0 and 1."""
    number = real_number(value, name, 0, 1)
    if number in (0, 1):
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value!r}.")
    return number


def generator(seed: Any) -> np.random.Generator:
    """NumPy's generator for a seed. A generator is returned as it is."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise InputError(f"A seed is a whole number from 0, not {seed!r}.") from error


def _is_missing(label: Any) -> bool:
    equals_itself = label == label  # False for NaN, and neither True nor False for pandas' NA
    return label is None or not (equals_itself is True or equals_itself is np.True_)


def as_labels(labels: Any, name: str = "labels") -> np.ndarray:
    """One label a row, all of one type, with none missing."""
    array = as_numpy(labels, name)
    if array.ndim != 1 or array.size == 0:
        raise InputError(f"{name} must have one entry for each row, not the shape {array.shape}.")
    # Beside text, NumPy has turned a list's numbers and NaN into text too.
    is_listed_text = array.dtype.kind in "US" and isinstance(labels, list | tuple)
    if array.dtype.kind == "O" or is_listed_text:
        entries = list(labels)
        for row, label in enumerate(entries):
            if _is_missing(label):
                raise InputError(f"{name} has no value at row {row}. Leave that row out.")
        if len({isinstance(label, str) for label in entries}) > 1:
            raise InputError(f"{name} mixes text with other values. Give them one type.")
        if all(isinstance(label, Real) for label in entries):
            array = np.array(entries)
    if array.dtype.kind in "fcmM" and not np.isfinite(array).all():
        row = int(np.isfinite(array).argmin())
        raise InputError(f"{name} is {array[row]} at row {row}. Leave that row out.")
    return array


def encode(labels: Labels, rows: int, name: str = "labels") -> Int[np.ndarray, " row"]:
    """Labels of any one type as 0, 1, 2, ... in sorted order.

    Fractions can name classes, as doses do. If a value then occurs only once, they are taken to be
    measurements, and refused.
    """
    array = as_labels(labels, name)
    if array.shape != (rows,):
        raise InputError(f"{name} must have one entry for each of {rows} rows, not {array.shape}.")
    try:
        values, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise InputError(f"{name} cannot be sorted. Give them as text or integers.") from error
    if values.dtype.kind == "f" and (values % 1).any() and np.bincount(codes).min() == 1:
        raise InputError(
            f"{name} holds real-valued measurements, but must name classes. Put the values in "
            "bins, or give them as text if each is a class."
        )
    return codes


def encode_classes(labels: Labels, rows: int) -> Int[np.ndarray, " row"]:
    """As `encode`, for labels that are to be predicted or erased, and so must recur."""
    codes = encode(labels, rows)
    if rows > 2 and codes.max() + 1 == rows:
        raise InputError(
            f"Each of the {rows} rows has a label of its own. Labels must name classes that "
            "several rows share: put measurements in bins."
        )
    return codes


def one_hot(codes: Int[np.ndarray, " row"]) -> Float[np.ndarray, "row label"]:
    return (codes[:, None] == np.arange(codes.max() + 1)).astype(np.float64)


def group_means(x: Matrix, codes: Int[np.ndarray, " row"]) -> Float[np.ndarray, "label width"]:
    """The mean row of each label. Every code up to the largest must occur."""
    members = one_hot(codes)
    return (members / members.sum(axis=0)).T @ x
