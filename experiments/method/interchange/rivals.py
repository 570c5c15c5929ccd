"""Compare programs by a model's scores where they disagree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from experiments.method.checks import by_unit
from experiments.run_folder.files import where

FOLLOWS, NONE, ALIKE = "follows", "follows none", "cannot be told apart"
SWAP = "a swap of"
WORKS = 0.5


class Ruling(NamedTuple):
    verdict: str
    programs: list[str]
    """Those that are not ruled out."""
    sentence: str


def agreement(
    correct: Bool[np.ndarray, " outcome"], units: Int[np.ndarray, " outcome"], seed: int
) -> dict[str, float]:
    """The share of outcomes, with an interval from resampling their units."""
    interval = by_unit(correct.astype(float), units).interval(seed)
    return {"agreement": interval.estimate, "low": interval.low, "high": interval.high}


def beats(tests: pd.DataFrame, program: str, rival: str) -> bool:
    """Whether some test of the program against the rival works, and none the other way."""
    ours, theirs = (
        where(tests, program=first, rival=second)
        for first, second in ((program, rival), (rival, program))
    )
    return (ours["low"] > WORKS).any() and (theirs["high"] < WORKS).all()


def beats_all(tests: pd.DataFrame, program: str, programs: Sequence[str]) -> bool:
    rivals = [other for other in programs if other != program]
    return bool(rivals) and all(beats(tests, program, rival) for rival in rivals)
