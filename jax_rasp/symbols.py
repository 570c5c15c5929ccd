"""The hook by which the compiler runs a program on a symbol, in place of a sequence."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_OVERLOADS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Symbol:
    """Stands for a sequence or a selection on all inputs at once."""


def overloadable(function: Function) -> Function:
    """Given a symbol, the function hands over to the one that `overloads` it."""

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        for argument in (*arguments, *named.values()):
            if isinstance(argument, Symbol):
                return _OVERLOADS[call](*arguments, **named)
        return function(*arguments, **named)

    return cast(Function, call)


def overloads(function: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(overload: Function) -> Function:
        _OVERLOADS[function] = overload
        return overload

    return register
