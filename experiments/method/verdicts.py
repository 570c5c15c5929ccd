"""Turn checks into a verdict. Failing to show something is never taken for showing its absence."""

import math
from typing import NamedTuple

import pandas as pd

from experiments.method.checks import ALPHA

# The words that every study gives its verdicts in. docs/method.md defines them.
TRIVIAL = "trivial"
NOT_DECODABLE = "not decodable"
INCONCLUSIVE = "inconclusive"
DECODABLE = "decodable"
READ_OUT = "read-out only"
CONFOUNDED = "confounded"
USED = "decodable and used"
REVERSED = "reversed"
NOT_TESTED = "not tested"
ONLY_OUTPUT = "only the output"
SUPPORTED, NOT_SUPPORTED = "supported", "not supported"

READABLE = (USED, CONFOUNDED, READ_OUT, DECODABLE)
"""The verdicts on a variable that a probe has read."""

LEAST_MARGIN = 0.05
RISING = "rising"  # of a probe that a wider grid of penalties might improve
ORDER, GAP, WIDTH, SLOPE = (
    "order",
    "gap",
    "width",
    "slope",
)  # the measures of an ordered variable's shape
ANY_ORDER, OTHER_SHAPE = "any_order", "other_shape"
TIES = {
    "untrained": "also without training",
    "words": "also from the words alone",
    "lookup": "a lookup does as well",
    "random_probe": "a random direction reads it about as well",
}
"""By baseline, the remark on a probe that does no better."""


class Verdict(NamedTuple):
    word: str
    cause: str
    """Names the rule that gave it. Programs go by this, and never by the reason."""
    reason: str = ""


def judge(
    checks: pd.DataFrame,
    unshown: Verdict,
    refuted: Verdict | None = None,
    *,
    refuting: pd.DataFrame | None = None,
    p: float = 0,
) -> Verdict | None:
    """The verdict on a claim that needs all of its checks, or None if it stands.

    It is `refuted` if the interval of a check rules out the smallest margin that would matter, and
    otherwise `unshown`. `refuting` has the checks that can refute it, where those are others. `p`
    is the claim's, after any correction for the number of claims.
    """
    if len(checks) and checks["passed"].all() and p <= ALPHA:
        return None
    refuting = checks if refuting is None else refuting
    return refuted if refuted and (refuting["high"] < refuting["smallest"]).any() else unshown


def judge_reading(
    checks: pd.DataFrame, chance: pd.DataFrame, advice: str, *, is_settled: bool, p: float = 0
) -> Verdict | None:
    """The verdict on a variable that no probe is shown to read. Only the check against `chance`
    can deny it, and only if the probes were fitted to the end."""
    denied = Verdict(NOT_DECODABLE, "at_chance")
    if not is_settled:
        denied = Verdict(
            INCONCLUSIVE, "unsettled", "a probe was still improving when its fit ended"
        )
    return judge(checks, Verdict(INCONCLUSIVE, "too_few", advice), denied, refuting=chance, p=p)


_OTHER_SHAPES = {
    GAP: "it does not close: some neighbours lie about as far apart as distant values do, like the "
    "ends of a line, so try it as a number",
    WIDTH: "only along one direction, as on a line that runs out and back again",
    SLOPE: "hardly more of it than which side of one threshold a value lies on",
}


def judge_shape(checks: pd.DataFrame, p: float = 0) -> Verdict | None:
    """The verdict if a probe scores, but the shape of the values is not shown to be why. `p` is
    that of the order, after any correction."""
    failed = set(checks["measure"][~checks["passed"]])
    if ORDER in failed or (ORDER in set(checks["measure"]) and p > ALPHA):
        why = "the probe is not shown to beat a shuffled order of the values"
        if ORDER not in failed:
            why += " among this many verdicts: add values, or study fewer positions"
        return Verdict(INCONCLUSIVE, ANY_ORDER, why)
    for measure, why in _OTHER_SHAPES.items():
        if measure in failed:
            return Verdict(INCONCLUSIVE, OTHER_SHAPE, f"the order can be read, but {why}")
    return None


def untested(cause: str, why: str) -> Verdict:
    return Verdict(DECODABLE, cause, f"use is not tested: {why}")


def not_shown(why: str, cause: str = "not_shown") -> Verdict:
    return Verdict(DECODABLE, cause, f"use is not shown: {why}")


CANNOT_DO_TASK = "the model cannot do the task"
UNABLE = untested("unable", CANNOT_DO_TASK)


def times_as_many(check: pd.Series, at_least: float = 2) -> int:
    """How many times as many units would tell. An interval narrows with their square root, until
    it excludes either 0 or the smallest margin that would matter."""
    reach = (check["high"] - check["low"]) / 2
    room = max(check["margin"], check["smallest"] - check["margin"])
    needed = (reach / room) ** 2 if pd.notna(reach) and room > 0 else 0
    return math.ceil(max(2, at_least, needed))


def claim_p(checks: pd.DataFrame) -> float:
    """Of a claim that needs all of the checks."""
    return checks["p"].max() if len(checks) and checks["passed"].all() else 1.0
