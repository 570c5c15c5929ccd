"""The one exception that means "the caller's input is wrong", shared by every package."""

from collections.abc import Collection


class InputError(ValueError):
    """A mistake the user can mend. The command line prints it without a traceback."""


def require_choice(kind: str, value: object, choices: Collection[object]) -> None:
    """Refuse a `value` that is not among `choices`, and list them."""
    if value not in choices:
        raise InputError(f"Unknown {kind} {value!r}. Choose from: {', '.join(map(str, choices))}.")
