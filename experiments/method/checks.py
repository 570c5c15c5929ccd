"""Hold measurements against their controls.

A measure is one value for each independent unit, usually a concept, whose mean is the estimate.
A check passes when the measure beats its null or a rival measure, unit by unit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from stats.inference import Interval, bootstrap_ci, sign_flip_p

ALPHA = 0.05
RESAMPLES = 2000
FEWEST_UNITS = 5  # with fewer, no test that flips their signs can reach p ≤ 0.05


@dataclass(frozen=True)
class Measure:
    values: Float[np.ndarray, " unit"]
    null: float = np.nan
    """The expected estimate when there is no effect."""
    p: float = np.nan
    """From a test that the units cannot stand in for, such as a permutation of labels."""
    sizes: Int[np.ndarray, " unit"] | None = None
    """How many tokens each unit has, if the estimate is a mean over tokens."""

    @property
    def estimate(self) -> float:
        return float(self.values.mean())

    def interval(self, seed: int) -> Interval:
        return unit_interval(self.values, self.sizes, seed=seed)

    def if_every_token_had(self, value: float) -> "Measure":
        assert self.sizes is not None
        return replace(self, values=value * self.sizes / self.sizes.mean())


Evidence = dict[str, Measure]


def single(value: float, null: float = np.nan) -> Measure:
    """An estimate without units, and so without an interval."""
    return Measure(np.array([value]), null)


def by_unit(values: Float[np.ndarray, " token"], units: np.ndarray) -> Measure:
    """Each unit's total, scaled so that the mean over units is the mean over tokens."""
    _, codes, sizes = np.unique(units, return_inverse=True, return_counts=True)
    return Measure(np.bincount(codes, weights=values) * len(sizes) / len(values), sizes=sizes)


def evidence_table(evidence: Mapping[str, Measure]) -> pd.DataFrame:
    return pd.DataFrame(
        {"measure": name, "unit": unit, "value": value, "null": measure.null, "p": measure.p}
        for name, measure in evidence.items()
        for unit, value in enumerate(measure.values)
    )


def read_evidence(table: pd.DataFrame) -> Evidence:
    return {
        name: Measure(rows["value"].to_numpy(float), rows["null"].iloc[0], rows["p"].iloc[0])
        for name, rows in table.groupby("measure", sort=False)
    }


def unit_interval(
    values: ArrayLike,
    sizes: Int[np.ndarray, " unit"] | None = None,
    *,
    resamples: int = RESAMPLES,
    seed: int,
) -> Interval:
    """One unit has no interval. With `sizes`, the values are from `by_unit`, and each resample is
    a mean over its own tokens, which cannot leave their range."""
    values, units = np.asarray(values), np.arange(np.size(values))
    if len(units) == 1:
        return Interval(float(values.mean()), np.nan, np.nan)
    if sizes is not None:
        values, units = np.repeat(values * sizes.mean() / sizes, sizes), np.repeat(units, sizes)
    return bootstrap_ci(values, units, resamples=resamples, seed=seed)


@dataclass(frozen=True)
class Check:
    label: str
    """For a reader. The code finds a check by its measure and rival."""
    measure: str
    rival: str | None = None
    """Another measure over the same units; None for the measure's own null."""
    smallest: float = 0.05
    """The smallest margin that would matter. A smaller one does not pass, however certain."""

    def can_run(self, evidence: Evidence) -> bool:
        return self.measure in evidence and (self.rival is None or self.rival in evidence)


class CheckResult(NamedTuple):
    """A row of any study's table of checks."""

    check: str
    measure: str
    rival: str | None
    value: float
    baseline: float
    margin: float
    low: float
    high: float
    p: float
    passed: bool
    smallest: float


def run_check(
    check: Check, evidence: Evidence, *, resamples: int = RESAMPLES, seed: int
) -> CheckResult:
    measure = evidence[check.measure]
    baseline = np.asarray(evidence[check.rival].values if check.rival else measure.null)
    margins = measure.values - baseline
    p = float(np.fmax(sign_flip_p(margins, permutations=resamples, seed=seed), measure.p))
    margin = unit_interval(
        margins, measure.sizes if check.rival else None, resamples=resamples, seed=seed
    )
    return CheckResult(
        check.label,
        check.measure,
        check.rival,
        value=measure.estimate,
        baseline=float(baseline.mean()),
        margin=margin.estimate,
        low=margin.low,
        high=margin.high,
        p=p,
        passed=bool(p <= ALPHA and margin.low > 0 and margin.estimate >= check.smallest),
        smallest=check.smallest,
    )


def check_table(
    checks: Sequence[Check], evidence: Evidence, seed: int, resamples: int = RESAMPLES
) -> pd.DataFrame:
    """A row for each check that the evidence allows."""
    possible = [check for check in checks if check.can_run(evidence)]
    rows = [run_check(check, evidence, resamples=resamples, seed=seed) for check in possible]
    return pd.DataFrame(rows, columns=CheckResult._fields)
