"""What an intermediate's values stand for: categories, numbers, or places on a circle."""

from stats.checks import whole_number
from stats.errors import InputError, require_choice
from stats.naming import Declared
from stats.variables import KINDS, Circle


def kind_of(intermediate: str, kind: str, period: int | None) -> Declared:
    """From the arguments of `named`."""
    require_choice("kind", kind, KINDS)
    if kind == Circle.KIND:
        what = f"The period of the circle {intermediate!r}"
        return Declared(kind, whole_number(period, what, Circle.FEWEST_VALUES, 2**31 - 1))
    if period is not None:
        raise InputError(f'{intermediate!r} has a period, so give it kind="circle".')
    return Declared(kind)
