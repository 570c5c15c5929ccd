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
    tested: bool = True
    """Whether the claim was put to its test at all. Only such trials count toward a rate."""
