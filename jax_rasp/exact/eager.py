"""The numbers and arrays that an eager program computes with."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from stats.errors import InputError

Result = TypeVar("Result")

TOO_LARGE = (
    "RASP-L values must fit in 32 bits. Compute with smaller ones, or inside one tok_map or "
    "seq_map, where only the result has to fit."
)


@contextmanager
def refusing_overflow() -> Iterator[None]:
    """Turn the overflows that NumPy itself notices, those of scalars, into an InputError."""
    try:
        with np.errstate(over="raise"):
            yield
    except (FloatingPointError, OverflowError) as error:
        raise InputError(f"{TOO_LARGE} ({error})") from error


class Whole(int):
    """An integer of any size that otherwise acts as NumPy's and JAX's do: `~` negates the result
    of a comparison, and the remainder or quotient by zero is zero."""

    __hash__ = int.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def _whole_method(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Whole, *others: Any) -> Any:
        operands = [int(x) if isinstance(x, int | np.integer) else x for x in (self, *others)]
        try:
            result = operation(*(reversed(operands) if reflected else operands))
        except ZeroDivisionError:
            if operation not in (operator.floordiv, operator.mod):
                raise
            result = 0
        if isinstance(result, bool):
            return np.bool_(result)
        return Whole(result) if isinstance(result, int) else result

    return method


_BINARY = ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor")
for _name in (*_BINARY, "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Whole, f"__{_name}__", _whole_method(getattr(operator, f"__{_name}__")))
for _name in (*_BINARY, "pow"):
    _operation = getattr(operator, f"__{_name}__")
    setattr(Whole, f"__r{_name}__", _whole_method(_operation, reflected=True))
Whole.__pow__ = _whole_method(pow)  # type: ignore[method-assign]

# Each of these can wrap, and is repeated in floats to see whether it did.
_GROWING: set[Callable[..., Any]] = {
    *(np.add, np.subtract, np.multiply, np.negative, np.absolute, np.square, np.power),
    *(np.matmul, np.dot, np.inner, np.convolve, np.correlate, np.einsum),
}


def _in_floats(function: Callable[..., Any], operands: list[Any], options: dict[str, Any]) -> Any:
    floats = [x if isinstance(x, str) else np.asarray(x, np.float64) for x in operands]
    kept = {name: value for name, value in options.items() if name not in ("dtype", "out")}
    with np.errstate(all="ignore"):
        return function(*floats, **kept)


def _times_power_of_two(value: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return value * 2 ** np.minimum(shift, 64)


def _exact_call(
    function: Callable[..., Any],
    estimate: Callable[..., Any],
    operands: list[Any],
    options: dict[str, Any],
) -> Any:
    arrays = [np.asarray(x) for x in operands if not isinstance(x, str | int)]
    if any(array.dtype.kind not in "biu" for array in arrays):
        return function(*operands, **options)
    try:
        estimated = _in_floats(estimate, operands, options)  # first, as `out` may be an operand
        result = function(*operands, **options)
    except OverflowError as error:  # an operand is too large by itself
        raise InputError(TOO_LARGE) from error
    # A result that wrapped is wrong by a multiple of 2**bits, which is far more than rounding.
    bits = 8 * result.dtype.itemsize
    if result.dtype.kind in "iu" and not (abs(estimated - result) < 2.0 ** (bits - 1)).all():
        raise InputError(TOO_LARGE)
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, Guarded) else value


class Guarded(np.ndarray):
    """A NumPy array whose arithmetic is refused where it would wrap.

    `x += 1` makes a new array, as it does in JAX, so other names for the old one keep its values.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function, operands = getattr(ufunc, method), [_plain(x) for x in inputs]
        options = {name: _plain(value) for name, value in options.items()}
        if ufunc is np.left_shift and method == "__call__":
            return guarded(_exact_call(function, _times_power_of_two, operands, options))
        if ufunc in _GROWING and method in ("__call__", "outer", "reduce", "accumulate"):
            return guarded(_exact_call(function, function, operands, options))
        return guarded(function(*operands, **options))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _GROWING:
            return guarded(_exact_call(func, func, [_plain(x) for x in args], kwargs))
        return guarded(super().__array_function__(func, types, args, kwargs))

    def __getitem__(self, index: Any) -> Any:
        return guarded(super().__getitem__(index))

    def __repr__(self) -> str:
        return repr(_plain(self))


for _name in (*_BINARY, "pow", "truediv", "matmul"):
    setattr(Guarded, f"__i{_name}__", getattr(np.ndarray, f"__{_name}__"))


def guarded(value: Result) -> Result:
    """A NumPy array as `Guarded`, a NumPy integer as `Whole`, and anything else as it is."""
    found: Any = value
    if type(found) is np.ndarray:
        found = found.view(Guarded)
    elif isinstance(found, np.integer):
        found = Whole(found)
    return found
