"""Whether a label is not decodable, decodable, or decodable and used, at a position and part.

Failing to show something is never taken for showing its absence.
"""

import math
from collections.abc import Sequence

import pandas as pd

from experiments.method.checks import Check, Evidence
from experiments.method.maps.design import TEST, Design, site_columns
from experiments.method.verdicts import LEAST_MARGIN, check_table, narrowing_needed
from stats.edits import Site

LEAST_EFFECT = 0.1
FEWEST_TEST_GROUPS = 5  # with fewer, no test that flips their signs can reach p ≤ 0.05

USED, DECODABLE = "decodable and used", "decodable"
RULE = (
    "Decodable: a probe beats chance on test groups. Not decodable: its interval rules out a probe "
    "0.05 above chance. Inconclusive: the data cannot tell. Decodable and used: swapping the "
    "subspace that was fitted from the labels alone also has an effect of at least 0.1, which "
    "beats a random change of equal norm and a source of the same label. Each layer, also that of "
    "each control, is chosen on other groups than those that test it. A check needs a one-sided "
    "p ≤ 0.05 and a 95% interval above zero, both over groups."
)


def site_checks(
    checks: Sequence[Check], evidence: Evidence, site: Site, design: Design
) -> pd.DataFrame:
    """The checks of one chosen site, as rows of the table `site_checks`."""
    groups = len(set(design.groups[design.rows(TEST)]))
    table = check_table(checks, evidence, design.seed)
    table["passed"] &= groups >= FEWEST_TEST_GROUPS
    return table.assign(**site_columns(site), test_groups=groups)


def site_name(row: pd.Series) -> str:
    """Such as "layer 8", or "head 8.6" for head 6 of layer 8."""
    layer = int(row["layer"])
    return f"layer {layer}" if pd.isna(row["head"]) else f"head {layer}.{int(row['head'])}"


def _more_groups(chance: pd.Series) -> str:
    """An interval narrows with the square root of the groups, until it excludes 0 or 0.05."""
    groups = chance["test_groups"]
    times = max(2, math.ceil(max(narrowing_needed(chance), FEWEST_TEST_GROUPS / groups)))
    return f"{groups} test groups cannot tell, and about {times} times as many groups would"


def _ties(checks: pd.DataFrame) -> list[str]:
    passed = checks["passed"]
    notes = []
    if passed["an untrained model beats chance"] and not passed["beats an untrained model"]:
        notes.append("also without training")
    if passed["the words alone beat chance"] and not passed["beats the words alone"]:
        notes.append("also from the words alone")
    return notes


def _why_not_used(checks: pd.DataFrame) -> str | None:
    swap, whole = checks.loc["moves the answer"], checks.loc["the whole vector moves it"]
    found = f"the subspace's effect is {swap['value']:z.2f} at {site_name(swap)}"
    if swap["value"] < LEAST_EFFECT:
        return f"{found}, below {LEAST_EFFECT}"
    against = checks[checks["measure"] == "subspace"]
    if len(failed := against.index[~against["passed"]]):
        return f"{found}, but it is not shown that it {failed[0]}"
    # A direction that was fitted to a correlate of what the model reads writes that in too.
    if whole["high"] < LEAST_MARGIN:
        return f"{found}, but swapping the whole vector there does nothing"
    return None


def overreaching(sites: pd.DataFrame) -> pd.DataFrame:
    """The sites where a learned subspace clearly does more than the whole vector, which does
    little. The most striking come first."""
    keys = ["position", "part", "layer", "head"]
    learned, whole = (sites[sites["measure"] == name] for name in ("learned", "whole"))
    both = learned.merge(whole[[*keys, "value", "high"]], on=keys, suffixes=("", "_whole"))
    clearly_more = both["low"] > both["high_whole"]
    far_more = both["value"] >= (2 * both["value_whole"]).clip(lower=LEAST_EFFECT)
    both = both[clearly_more & far_more]
    return both.iloc[(both["value_whole"] - both["value"]).argsort()]


def _verdict(checks: pd.DataFrame, untested: str | None) -> tuple[pd.Series, str, list[str]]:
    chance = checks.loc["beats chance"]
    if not chance["passed"]:
        if chance["test_groups"] >= FEWEST_TEST_GROUPS and chance["high"] < LEAST_MARGIN:
            return chance, "not decodable", []
        return chance, "inconclusive", [_more_groups(chance)]
    if "moves the answer" not in checks.index:
        return chance, DECODABLE, [f"use is not tested: {untested}", *_ties(checks)]
    if reason := _why_not_used(checks):
        return chance, DECODABLE, [f"use is not shown: {reason}", *_ties(checks)]
    return checks.loc["moves the answer"], USED, _ties(checks)


def judge_sites(sites: pd.DataFrame, checks: pd.DataFrame, untested: str | None) -> pd.DataFrame:
    """A row for each position and part. `untested` says why one may have had no swaps."""
    rows, flagged = [], overreaching(sites)
    for (position, part), found in checks.groupby(["position", "part"], sort=False):
        reason = untested or "this position is only read"
        chosen, verdict, notes = _verdict(found.set_index("check"), reason)
        here = flagged[(flagged["position"] == position) & (flagged["part"] == part)]
        if verdict != USED and len(here):
            most = here.iloc[0]
            notes.append(
                f"a learned direction moves the answer by {most['value']:.2f} at "
                f"{site_name(most)}, where the whole vector gives {most['value_whole']:z.2f}: it "
                "can reach what the model would read, though the model writes nothing there, and "
                "so shows no use"
            )
        rows.append(
            {"position": position, "part": part, "layer": chosen["layer"], "verdict": verdict}
            | {"note": "; ".join(notes), "head": chosen["head"]}
        )
    return pd.DataFrame(rows).astype({"head": "Int64"})
