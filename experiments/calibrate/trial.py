"""One verdict, beside the truth."""

from typing import NamedTuple


class Trial(NamedTuple):
    case: str
    question: str
    truth: bool | None
    """None where neither answer would be an error."""
    verdict: str
    positive: bool
    """Whether the verdict answers the question with yes."""
