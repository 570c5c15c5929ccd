"""The verdict on a label at each position and part, from the stored checks."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.ask.method.effects import LEAST_EFFECT
from experiments.ask.method.site_checks import site_name
from experiments.method.checks import FEWEST_UNITS
from experiments.method.correlates import ANSWER, UNNAMED
from experiments.method.verdicts import (
    CONFOUNDED,
    DECODABLE,
    INCONCLUSIVE,
    LEAST_MARGIN,
    READ_OUT,
    TIES,
    TRIVIAL,
    USED,
    Verdict,
    claim_p,
    judge,
    judge_reading,
    not_shown,
    times_as_many,
    untested,
)
from experiments.run_folder.files import where
from stats.inference import holm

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

    untested: Verdict | None
    """What a label that can be read gets if nothing was swapped."""
    held_out: str = ""
    not_held_out: str = ""
    """Some words that carry the label, and that are or are not held out."""


def _more_groups(check: pd.Series, context: Context) -> str:
    groups = check["test_groups"]
    times = times_as_many(check, FEWEST_UNITS / groups)
    what = f"words like {context.held_out}" if context.held_out else "groups"
    return f"{groups} test groups cannot tell: add rows, for about {times} times as many {what}"


def _token_gives_it(reading: pd.DataFrame) -> bool:
    return reading["token_accuracy"].iloc[0] >= _TOKEN_GIVES_IT


def _unread(reading: pd.DataFrame, p: float, context: Context) -> Verdict | None:
    """`p` is that of the probe, corrected."""
    chance = where(reading, role="reading", measure="probe")
    if context.not_held_out:
        return Verdict(
            TRIVIAL if _token_gives_it(reading) else INCONCLUSIVE,
            "not_held_out",
            f"the words {context.not_held_out} fix the label and cannot be held out, so a coin for "
            "each would be read as well: add rows with new words, for six or more to a label, and "
            "one in each text",
        )
    if where(reading, measure="error")["passed"].any():
        return Verdict(
            INCONCLUSIVE,
            "below_chance",
            "the probe is below chance, as when similar texts with other labels lie in different "
            "splits: give such rows one group",
        )
    refuting = chance[chance["test_groups"] >= FEWEST_UNITS]
    advice = _more_groups(chance.iloc[0], context)
    return judge_reading(chance, refuting, advice, is_settled=chance["converged"].all(), p=p)


def _ties(reading: pd.DataFrame) -> list[str]:
    return [
        remark
        for name, remark in TIES.items()
        if where(reading, measure=name)["passed"].any()
        and not where(reading, rival=name)["passed"].any()
    ]


def _effect(checks: pd.DataFrame) -> str:
    return f"the shift's effect is {checks['value'].iloc[0]:z.2f} at {site_name(checks.iloc[0])}"


def _shortfall(use: pd.DataFrame, context: Context) -> str:
    """What is wrong with the checks of use, should they fail. If none does, it is their p."""
    shift, failed = use.iloc[0], use[~use["passed"]]
    if shift["value"] < LEAST_EFFECT:
        return f"below {LEAST_EFFECT}"
    if failed.empty:
        return f"but among this many verdicts {_more_groups(shift, context)}"
    first = failed.iloc[0]
    advice = "" if first["high"] < first["smallest"] else f" ({_more_groups(first, context)})"
    if first["measure"] in ("foil", "foil_over_others"):
        advice = " (each foil should be what the model would write under the source's label)"
    return f"but it is not shown to {first['check']}{advice}"


def _unmoved(checks: pd.DataFrame, p: float, context: Context) -> Verdict | None:
    """`checks` are those of one site, and `p` is theirs, corrected."""
    use, whole = where(checks, role="use"), where(checks, role="whole")
    # A direction that was fitted to a correlate of what the model reads writes that in too.
    if use["passed"].all() and whole["high"].item() < LEAST_MARGIN:
        return not_shown(f"{_effect(use)}, but swapping the whole vector there does nothing")
    return judge(use, not_shown(f"{_effect(use)}, {_shortfall(use, context)}"), p=p)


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


def _rivalled(checks: pd.DataFrame) -> Verdict | None:
    """The verdict if the effect may be that of a rival."""
    rivals = where(checks, role="rival")
    failed = rivals["column"][~rivals["passed"]]
    if failed.empty:
        return None
    adjusted = rivals[rivals["column"].isin(failed) & rivals["rival"].ne("half")]
    refuting = adjusted[adjusted["disagreeing"] >= _FEWEST_DISAGREEING]
    first = pd.concat([refuting[refuting["high"] < LEAST_EFFECT], adjusted]).iloc[0]
    name = "the answer" if first["column"] == ANSWER else f"the column {first['column']}"
    found = f"{_effect(checks)}, but {first['value']:z.2f} among rows that agree in {name}"
    doubt = f"{found}: add rows that agree in {name} and differ in the label"
    if first["disagreeing"] == 0:
        doubt = f"{_effect(checks)}, but {_inseparable(first['column'])}"
    confounded = Verdict(CONFOUNDED, "confounded", doubt)
    return judge(rivals, confounded, not_shown(found, "correlate"), refuting=refuting)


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


def _use(checks: pd.DataFrame, p: float, context: Context) -> Verdict:
    if verdict := _unmoved(checks, p, context) or _rivalled(checks):
        return verdict
    if checks["read_out"].any():
        return Verdict(
            READ_OUT,
            "read_out",
            "a shift works in the last block, where it can set the answer directly, and in no "
            "earlier one that was studied",
        )
    is_the_answer = ANSWER not in set(checks["column"])
    return Verdict(USED, "used", "the label never changes without the answer" * is_the_answer)


def _where_the_token_gives_it(
    verdict: Verdict, use: pd.DataFrame | None
) -> tuple[Verdict, list[str]]:
    """The only finding that the token does not explain is that a swap does not move the answer."""
    remark = "the token here gives the label"
    if use is not None and verdict.word == DECODABLE:
        return verdict, [remark]
    if use is not None:
        remark += f", and a shift has an effect of {use['value'].iloc[0]:.2f}"
    advice = "study a later position, or add rows with more words for each label"
    return Verdict(TRIVIAL, "trivial", f"{remark}: {advice}"), []


def _verdict_row(
    reading: pd.DataFrame, use: pd.DataFrame | None, p: Mapping[str, float], context: Context
) -> dict[str, object]:
    at, source, remarks = reading.iloc[0], "", []
    if (verdict := _unread(reading, p["reading"], context)) is None:
        unswapped = context.untested or untested("untested", "this position is only read")
        verdict = unswapped if use is None else _use(use, p["use"], context)
        remarks = _ties(reading)
        if use is not None and verdict.word in (USED, READ_OUT):
            source = origin(use)
        if _token_gives_it(reading):
            verdict, remarks = _where_the_token_gives_it(verdict, use)
        if use is not None and verdict.word in (USED, READ_OUT, CONFOUNDED):
            at = use.iloc[0]
    return {
        "layer": at["layer"],
        "verdict": verdict.word,
        "note": "; ".join(filter(None, [verdict.reason, *remarks])),
        "head": at["head"],
        "origin": source,
        "effect": np.nan if use is None else use["value"].iloc[0],
        "cause": verdict.cause,
        "reason": verdict.reason,
    }


def judge_places(
    checks: pd.DataFrame, keys: Sequence[str], context_of: Callable[[str], Context]
) -> pd.DataFrame:
    """A row for each value of the `keys`, with Holm's correction over all of them. The first key's
    value gives the context."""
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
        both_p = {"reading": p, "use": corrected.get(key, 1)}
        row = _verdict_row(reading, uses.get(key), both_p, context_of(key[0]))
        rows.append(dict(zip(keys, key, strict=True)) | row)
    return pd.DataFrame(rows).astype({"head": "Int64"})
