"""The verdict on a label at each position and part, from the stored checks.

Failing to show something is never taken for showing its absence.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.ask.method.design import TEST, Design, site_columns
from experiments.ask.method.effects import LEAST_EFFECT
from experiments.ask.method.rivals import ANSWER, UNNAMED
from experiments.method.checks import ALPHA, Check, Evidence
from experiments.method.verdicts import LEAST_MARGIN, check_table, narrowing_needed
from experiments.method.vocabulary import (
    CONFOUNDED,
    DECODABLE,
    INCONCLUSIVE,
    NOT_DECODABLE,
    READ_OUT,
    RULES,
    TRIVIAL,
    USED,
)
from experiments.run_folder.files import where
from stats.edits import Site
from stats.inference import holm, sign_flip_bound

FEWEST_TEST_GROUPS = 5  # with fewer, no test that flips their signs can reach p ≤ 0.05
FROM_EMBEDDING, COMPUTED, FROM_READ_OUT = "embedding", "computed", "read-out"
RULE = (
    "Decodable: a probe beats chance on test groups. Not decodable: its interval rules out a probe "
    "0.05 above chance. Inconclusive: the data cannot tell. Decodable and used: before the last "
    "block, shifting a text by the difference between the labels' means has an effect of at least "
    "0.1, beats its controls and moves the model toward the foil, also when the means are taken "
    "apart from the answer and from each column that predicts the label. Confounded: all but that "
    "last step holds. Read-out only: it holds only in the last block. Trivial: the token itself "
    "gives the label. Each layer is chosen on other groups than those that test it, and p-values "
    "are corrected for the number of positions and parts."
)

_TOKEN_GIVES_IT = 0.99
_FEWEST_DISAGREEING = 5  # rows, to tell that an effect is the rival's


class Context(NamedTuple):
    """What a verdict needs to know beside its checks."""

    untested: str | None
    """Why nothing was swapped, if so."""
    held_out: str = ""
    not_held_out: str = ""
    """Some words that carry the label, and that are or are not held out."""


class Verdict(NamedTuple):
    word: str
    at: pd.Series
    """The check whose site it is about."""
    notes: Sequence[str] = ()
    origin: str = ""


def site_checks(
    role: str, checks: Sequence[Check], evidence: Evidence, site: Site, design: Design
) -> pd.DataFrame:
    """The checks of one chosen site, as rows of the table `site_checks`."""
    groups = len(set(design.groups[design.rows(TEST)]))
    table = check_table(checks, evidence, design.seed)
    table["passed"] &= groups >= FEWEST_TEST_GROUPS
    # A correction over hundreds of verdicts needs smaller p-values than the draws can give.
    leads = (
        evidence[check.measure].values - (evidence[check.rival].values if check.rival else 0)
        for check in checks
    )
    table["p"] = np.minimum(table["p"], list(map(sign_flip_bound, leads)))
    smallest = [check.smallest for check in checks]
    return table.assign(**site_columns(site), role=role, smallest=smallest, test_groups=groups)


def site_name(row: pd.Series) -> str:
    """Such as "layer 8", or "head 8.6" for head 6 of layer 8."""
    layer = int(row["layer"])
    return f"layer {layer}" if pd.isna(row["head"]) else f"head {layer}.{int(row['head'])}"


def claim_p(checks: pd.DataFrame) -> float:
    """Of a claim that needs all of the checks."""
    return checks["p"].max() if checks["passed"].all() else 1.0


def _more_groups(check: pd.Series, context: Context) -> str:
    """An interval narrows with the square root of the groups, until it excludes 0 or the smallest
    margin that would matter."""
    groups, needed = check["test_groups"], narrowing_needed(check, check["smallest"])
    times = max(2, math.ceil(max(needed, FEWEST_TEST_GROUPS / groups)))
    what = f"words like {context.held_out}" if context.held_out else "groups"
    return f"{groups} test groups cannot tell: add rows, for about {times} times as many {what}"


def _token_gives_it(chance: pd.Series) -> bool:
    return chance["token_accuracy"] >= _TOKEN_GIVES_IT


def _unread(checks: pd.DataFrame, p: float, context: Context) -> Verdict | None:
    """`p` is that of the probe, corrected."""
    chance, below = (where(checks, measure=name).iloc[0] for name in ("probe", "error"))
    if context.not_held_out:
        note = (
            f"the words {context.not_held_out} fix the label and cannot be held out, so a coin for "
            "each would be read as well: add rows with new words, for six or more to a label, and "
            "one in each text"
        )
        return Verdict(TRIVIAL if _token_gives_it(chance) else INCONCLUSIVE, chance, [note])
    if p <= ALPHA:
        return None
    if below["passed"]:
        note = (
            "the probe is below chance, as when similar texts with other labels lie in different "
            "splits: give such rows one group"
        )
        return Verdict(INCONCLUSIVE, chance, [note])
    if chance["test_groups"] >= FEWEST_TEST_GROUPS and chance["high"] < LEAST_MARGIN:
        return Verdict(NOT_DECODABLE, chance)
    return Verdict(INCONCLUSIVE, chance, [_more_groups(chance, context)])


def _ties(checks: pd.DataFrame) -> list[str]:
    notes = {"untrained": "also without training", "words": "also from the words alone"}
    return [
        note
        for name, note in notes.items()
        if where(checks, measure=name)["passed"].any()
        and not where(checks, rival=name)["passed"].any()
    ]


def why_it_does_not_move(checks: pd.DataFrame, p: float, context: Context) -> str | None:
    """`checks` are those of one site, and `p` is theirs, corrected."""
    use, whole = where(checks, role="use"), where(checks, role="whole").iloc[0]
    shift, failed = use.iloc[0], use[~use["passed"]]
    found = f"the shift's effect is {shift['value']:z.2f} at {site_name(shift)}"
    if shift["value"] < LEAST_EFFECT:
        return f"{found}, below {LEAST_EFFECT}"
    if len(failed):
        first = failed.iloc[0]
        advice = "" if first["high"] < first["smallest"] else f" ({_more_groups(first, context)})"
        if first["measure"].startswith("foil"):
            advice = " (each foil should be what the model would write under the source's label)"
        return f"{found}, but it is not shown to {first['check']}{advice}"
    # A direction that was fitted to a correlate of what the model reads writes that in too.
    if whole["high"] < LEAST_MARGIN:
        return f"{found}, but swapping the whole vector there does nothing"
    if p > ALPHA:
        return f"{found}, but among this many verdicts {_more_groups(shift, context)}"
    return None


def _inseparable(column: str) -> str:
    if column == UNNAMED:
        return (
            "no answer changes with the label, so anything that goes with it would do the same: "
            "add a column pair, for rows that differ only in the label"
        )
    if column == ANSWER:
        return (
            "the label sorts the answers without deciding between answer and foil: give each row "
            "the foil that another label would make right, or add rows with one answer and "
            "both labels"
        )
    return (
        f"the label never changes without the column {column}: add rows that agree in it and "
        "differ in the label, or delete it if it is only another name for the label"
    )


def _rivalled(checks: pd.DataFrame) -> tuple[str, str] | None:
    """The verdict and its note, if the effect may be that of a rival."""
    rivals = where(checks, role="rival")
    if rivals["passed"].all():
        return None
    shift, failed = checks.iloc[0], rivals["column"][~rivals["passed"]]
    adjusted = rivals[rivals["column"].isin(failed)].drop_duplicates("column")
    is_ruled_out = (adjusted["high"] < LEAST_EFFECT) & (
        adjusted["disagreeing"] >= _FEWEST_DISAGREEING
    )
    first = (adjusted[is_ruled_out] if is_ruled_out.any() else adjusted).iloc[0]
    name = "the answer" if first["column"] == ANSWER else f"the column {first['column']}"
    found = f"the shift's effect is {shift['value']:.2f} at {site_name(shift)}"
    if first["disagreeing"] == 0:
        return CONFOUNDED, f"{found}, but {_inseparable(first['column'])}"
    found += f", but {first['value']:z.2f} among rows that agree in {name}"
    if is_ruled_out.any():
        return DECODABLE, f"use is not shown: {found}"
    return CONFOUNDED, f"{found}: add rows that agree in {name} and differ in the label"


def origin(checks: pd.DataFrame) -> str:
    """Where most of a shift's effect comes from."""
    if checks["read_out"].any():
        return FROM_READ_OUT
    early, written = (where(checks, measure=name).iloc[0] for name in ("embedding", "written"))
    if early["passed"] and early["value"] >= checks["value"].iloc[0] / 2:
        return FROM_EMBEDDING
    goes_with_it = written["passed"] and written["margin"] >= written["value"] / 2
    return FROM_READ_OUT if goes_with_it else COMPUTED


def _deciding(checks: pd.DataFrame) -> pd.DataFrame:
    """The checks of use at the site that moves the answer, or else at the first that was tried."""
    tried = [rows for _, rows in checks.groupby("read_out")]
    return next((rows for rows in tried if where(rows, role="use")["passed"].all()), tried[0])


def _use(checks: pd.DataFrame, chance: pd.Series, p: float, context: Context) -> Verdict:
    if reason := why_it_does_not_move(checks, p, context):
        return Verdict(DECODABLE, chance, [f"use is not shown: {reason}"])
    shift = checks.iloc[0]
    if rivalled := _rivalled(checks):
        word, note = rivalled
        return Verdict(word, shift if word == CONFOUNDED else chance, [note])
    if shift["read_out"]:
        note = (
            "a shift works in the last block, where it can set the answer directly, and in no "
            "earlier one that was studied"
        )
        return Verdict(READ_OUT, shift, [note], origin(checks))
    is_the_answer = ANSWER not in set(checks["column"])
    return Verdict(
        USED, shift, ["the label never changes without the answer"] * is_the_answer, origin(checks)
    )


def _trivial(found: Verdict, chance: pd.Series, *, was_swapped: bool) -> Verdict:
    """Where the token gives the label, the only finding that it does not explain is that a swap
    does not move the answer."""
    note = "the token here gives the label"
    if was_swapped and found.word == DECODABLE:
        return found._replace(notes=[*found.notes, note])
    if was_swapped:
        note += f", and a shift has an effect of {found.at['value']:.2f}"
    advice = "study a later position, or add rows with more words for each label"
    return Verdict(TRIVIAL, chance, [f"{note}: {advice}"], found.origin)


def _verdict(
    reading: pd.DataFrame, use: pd.DataFrame | None, p: Mapping[str, float], context: Context
) -> Verdict:
    if unread := _unread(reading, p["reading"], context):
        return unread
    chance = reading.iloc[0]
    if use is None:
        reason = context.untested or "this position is only read"
        found = Verdict(DECODABLE, chance, [f"use is not tested: {reason}"])
    else:
        found = _use(use, chance, p["use"], context)
    if _token_gives_it(chance):
        return _trivial(found, chance, was_swapped=use is not None)
    return found._replace(notes=[*found.notes, *_ties(reading)])


def judge_places(
    checks: pd.DataFrame, keys: Sequence[str], context: Context | Mapping[str, Context]
) -> pd.DataFrame:
    """A row for each value of the `keys`, with Holm's correction over all of them. With several
    contexts, the first key picks one."""
    checks = checks.reindex(columns=checks.columns.union(["read_out", "column"], sort=False))
    readings, uses = {}, {}
    for key, found in checks.groupby(list(keys), sort=False):
        is_reading = found["role"].isin(["reading", "baseline"])
        readings[key] = found[is_reading]
        if not is_reading.all():
            uses[key] = _deciding(found[~is_reading])
    reading_p = holm([claim_p(found.iloc[:1]) for found in readings.values()])
    use_p = holm([claim_p(where(found, role="use")) for found in uses.values()])
    corrected, rows = dict(zip(uses, use_p, strict=True)), []
    for (key, reading), p in zip(readings.items(), reading_p, strict=True):
        own = context if isinstance(context, Context) else context[key[0]]
        found = _verdict(reading, uses.get(key), {"reading": p, "use": corrected.get(key, 1)}, own)
        rows.append(
            dict(zip(keys, key, strict=True))
            | {"layer": found.at["layer"], "verdict": found.word, "note": "; ".join(found.notes)}
            | {"head": found.at["head"], "origin": found.origin, "rules": RULES}
            | {"effect": uses[key]["value"].iloc[0] if key in uses else np.nan}
        )
    return pd.DataFrame(rows).astype({"head": "Int64"})
