"""`named` marks a program's variables, so that a study can record them and replace them."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from stats.errors import InputError

Value = TypeVar("Value")
Replacements = Mapping[str, Callable[[Any], Any]]
"""For some variables: from the program's own value to the one that it carries on with."""


class Declared(NamedTuple):
    """What `named` was told of a variable's values."""

    name: str
    """Of the kind, if one was given."""
    period: Any = None
    order: str | Sequence[object] | None = None


@dataclass
class Recording:
    """Of one run of a program. Each field has the variables in the order that it named them."""

    replacements: Replacements
    values: dict[str, Any] = field(default_factory=dict)
    kinds: dict[str, Declared] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of each call."""


_recording: ContextVar[Recording | None] = ContextVar("named", default=None)


@contextmanager
def recording(replacements: Replacements) -> Iterator[Recording]:
    previous = _recording.set(found := Recording(replacements))
    try:
        yield found
    finally:
        _recording.reset(previous)


def named(
    name: str,
    value: Value,
    *,
    kind: str | None = None,
    period: float | None = None,
    order: str | Sequence[object] | None = None,
) -> Value:
    """Mark `value` as a variable of a program, and return it. Use what it returns, since a swap
    puts another value there. `kind`, `period` and `order` are those of `ask`.

    >>> with recording({"half": lambda own: 10}) as run:
    ...     named("half", 3) * 2
    20
    >>> run.values, named("half", 3)
    ({'half': 10}, 3)
    """
    if (running := _recording.get()) is None:
        return value
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f'named takes a name first, as in named("size", 3), and not {name!r:.60}.')
    if name in running.values:
        raise InputError(f"The program names two intermediates {name!r}. Rename one.")
    if name in running.replacements:
        value = running.replacements[name](value)
    caller = sys._getframe(1)
    running.values[name], running.kinds[name] = value, Declared(kind or "", period, order)
    running.places[name] = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
    return value
