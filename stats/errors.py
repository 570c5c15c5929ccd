"""The one exception that means "the caller's input is wrong", shared by every package."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

_HIGHEST_SEED = 2**31 - 1


class InputError(ValueError):
    """A mistake the user can mend. The command line prints it without a traceback."""


def require_choice(kind: str, value: object, choices: Collection[object]) -> None:
    """Refuse a `value` that is not among `choices`, and list them."""
    if value not in choices:
        raise InputError(f"Unknown {kind} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def require_seed(seed: Any) -> int:
    """`seed` as a plain integer, which a manifest can hold."""
    is_whole = isinstance(seed, Integral) and not isinstance(seed, bool)
    if not is_whole or not 0 <= int(seed) <= _HIGHEST_SEED:
        raise InputError(f"A seed is a whole number from 0 to {_HIGHEST_SEED}, not {seed!r}.")
    return int(seed)


def is_out_of_memory(error: BaseException) -> bool:
    """Both frameworks raise a RuntimeError, and on a CPU only its words tell."""
    words = f"{type(error).__name__} {error}".casefold()
    signs = ("outofmemory", "out of memory", "defaultcpuallocator")
    is_framework = isinstance(error, RuntimeError) and any(sign in words for sign in signs)
    return is_framework or isinstance(error, MemoryError)
