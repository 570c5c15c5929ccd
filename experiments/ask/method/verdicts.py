"""The verdict on a label at each position and part, from the stored checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.ask.method.effects import LEAST_EFFECT
from experiments.ask.method.shape.verdict import judge_values
from experiments.ask.method.site_checks import BY_WORD, SIDE, site_name
from experiments.method.checks import FEWEST_UNITS
from experiments.method.correlates import ANSWER, UNNAMED, WORDS
from experiments.method.together import JOINER, TOGETHER, judge_need
from experiments.method.verdicts import (
    CONFOUNDED,
    DECODABLE,
    INCONCLUSIVE,
    LEAST_MARGIN,
    NOT_DECODABLE,
    ORDER,
    READ_OUT,
    REVERSED,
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
BEST_FIRST = (USED, REVERSED, CONFOUNDED, READ_OUT, DECODABLE, TRIVIAL, INCONCLUSIVE, NOT_DECODABLE)
RULE = (
    "Decodable: a probe beats chance on test groups. Not decodable: its interval rules out a probe "
    "0.05 above chance. Inconclusive: the data cannot tell. Decodable and used: before the last "
    "block, shifting a text by the difference between the labels' means has an effect of at least "
    "0.1, beats its controls and moves the model toward the foil, also when the means are taken "
    "apart from the answer and from each column that predicts the label. Confounded: all but that "
    "last step holds. Read-out only: it holds only in the last block. Trivial: the token itself "
    "gives the label. Where no single site shows use, a shift at several together may pass the "
    "same checks. Not needed: erasing the label from every layer is shown to do less than 0.05 "
    "more harm than erasing shuffled labels, and no shift there has an effect of 0.05. Each layer "
    "is chosen on other groups than those that test it, and p-values are corrected for the number "
    "of positions and parts."
)

_TOKEN_GIVES_IT = 0.99
_FEWEST_DISAGREEING = 5  # rows, to tell that an effect is the rival's
# A joint shift gets no second try at what has explained a single one's effect.
_DECIDED = {"used", TOGETHER, "confounded", "correlate", "not_written", "trivial", "not_held_out"}

_KNOWN_BY_HEART = Verdict(
    TRIVIAL,
    "trivial",
    "the probe is not shown to beat a lookup of the word, nor chance on new words, so a coin for "
    "each word would be read as well: add sentences with new words",
)

Key = tuple[str, ...]


class Context(NamedTuple):
    """What a verdict needs to know beside its checks."""

    untested: Verdict | None
    """What a label that can be read gets if nothing was swapped."""
    held_out: str = ""
    not_held_out: str = ""
    """Some words that carry the label, and that are or are not held out."""
    by_one_word: float = 0
    """The score of an ordered label's lookup from one word of each text."""


class Joint(NamedTuple):
    """The edits at several sites of one part."""

    positions: Sequence[str]
    part: str
    checks: pd.DataFrame

    @property
    def use(self) -> pd.DataFrame:
        return self.checks[self.checks["role"] != "need"]

    def unneeded_at(self, position: str) -> Verdict | None:
        """To erase what is not yet there does no harm, however much the model needs it."""
        if verdict := unneeded(self.checks):
            is_held = where(self.checks, role="need", column=position)["passed"].all()
            return verdict if is_held else None
        return None


def unneeded(checks: pd.DataFrame) -> Verdict | None:
    """From the checks of some joint edits. A poorly fitted eraser does no harm either. But a
    shift is right on average however few rows it is fitted on, so it must do nothing too."""
    if checks.empty or (need := where(checks, role="need")).empty:
        return None
    shifts = checks[checks["measure"].isin(["shift", "embedding"]) & checks["rival"].isna()]
    if need["test_groups"].min() < FEWEST_UNITS or (shifts["high"] >= LEAST_MARGIN).any():
        return None
    return judge_need(need.iloc[0], where(need, rival="shuffled").iloc[0])


def _more_groups(check: pd.Series, context: Context) -> str:
    groups = check["test_groups"]
    times = times_as_many(check, FEWEST_UNITS / groups)
    what = f"words like {context.held_out}" if context.held_out else "groups"
    return f"{groups} test groups cannot tell: add rows, for about {times} times as many {what}"


def _token_gives_it(reading: pd.DataFrame) -> bool:
    return reading["token_accuracy"].iloc[0] >= _TOKEN_GIVES_IT


def _unread(reading: pd.DataFrame, p: Mapping[str, float], context: Context) -> Verdict | None:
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
    is_settled = chance["converged"].all()
    unread = judge_reading(chance, refuting, advice, is_settled=is_settled, p=p["reading"])
    if ORDER in set(reading["measure"]):
        return judge_values(reading, unread, p["order"], context.by_one_word)
    return unread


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
        why = f"{_effect(use)}, but swapping the whole vector there does nothing"
        return not_shown(why, "not_written")
    return judge(use, not_shown(f"{_effect(use)}, {_shortfall(use, context)}"), p=p)


def _inseparable(column: str) -> str:
    if column == UNNAMED:
        return (
            "no answer changes with the label, so anything that goes with it would do the same: "
            "add a column pair, for rows that differ only in the label"
        )
    if column == WORDS:
        return (
            "each value goes with one answer, so any other property of the words would do the "
            "same: add rows with one answer and several values"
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


def _rival_name(column: str) -> str:
    return "the answer" if column == ANSWER else f"the column {column}"


def _follows_rival(checks: pd.DataFrame) -> Verdict | None:
    if (failed := where(checks, role=SIDE, passed=False)).empty:
        return None
    first = failed.iloc[0]
    return Verdict(
        CONFOUNDED,
        "confounded",
        f"{_effect(checks)}, but the direction may be that of {_rival_name(first['column'])}: it "
        f"sides with the label in only {(1 + first['value']) / 2:.0%} of the "
        f"{first['disagreeing']:.0f} rows where the two disagree",
    )


def _rivalled(checks: pd.DataFrame) -> Verdict | None:
    """The verdict if the effect may be that of a rival."""
    rivals = where(checks, role="rival")
    failed = rivals["column"][~rivals["passed"]]
    if failed.empty:
        return None
    adjusted = rivals[rivals["column"].isin(failed) & rivals["rival"].isna()]
    refuting = adjusted[adjusted["disagreeing"] >= _FEWEST_DISAGREEING]
    first = pd.concat([refuting[refuting["high"] < LEAST_EFFECT], adjusted]).iloc[0]
    name = _rival_name(first["column"])
    found = f"{_effect(checks)}, but {first['value']:z.2f} among rows that agree in {name}"
    if where(rivals, column=first["column"])["passed"].tolist() == [True, True, False]:
        found += ", where the opposite shift does about as much"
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
    # The embedding's shift is the label's own, and so is held against that at the site.
    at_site = pd.concat([where(checks, measure="own"), checks])["value"].iloc[0]
    if early["passed"] and early["value"] >= at_site / 2:
        return FROM_EMBEDDING
    goes_with_it = written["passed"] and written["margin"] >= written["value"] / 2
    return FROM_READ_OUT if goes_with_it else COMPUTED


def _deciding(checks: pd.DataFrame) -> pd.DataFrame:
    """The checks of use at the site that moves the answer, or else at the first that was tried."""
    tried = [rows for _, rows in checks.groupby("read_out")]
    return next((rows for rows in tried if where(rows, role="use")["passed"].all()), tried[0])


def _use(checks: pd.DataFrame, p: float, context: Context) -> Verdict:
    if verdict := _unmoved(checks, p, context) or _rivalled(checks) or _follows_rival(checks):
        return verdict
    if checks["read_out"].any():
        return Verdict(
            READ_OUT,
            "read_out",
            "a shift works in the last block, where it can set the answer directly, and in no "
            "earlier one that was studied",
        )
    is_the_answer = ANSWER not in set(checks["column"])
    reasons = ["the label never changes without the answer"] * is_the_answer
    if "sites" not in checks:
        return Verdict(USED, "used", "".join(reasons))
    return Verdict(USED, TOGETHER, "; ".join(["no single site shows it", *reasons]))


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
    reading: pd.DataFrame,
    use: pd.DataFrame | None,
    p: Mapping[str, float],
    context: Context,
    not_needed: Verdict | None = None,
) -> dict[str, object]:
    at, source, remarks = reading.iloc[0], "", []
    if (verdict := _unread(reading, p, context)) is None:
        unswapped = context.untested or untested("untested", "this position is only read")
        verdict = unswapped if use is None else _use(use, p["use"], context)
        is_idle = use is not None and use["high"].iloc[0] < LEAST_MARGIN
        if not_needed and is_idle and verdict.cause == "not_shown":
            verdict = not_needed
        remarks = _ties(reading)
        if use is not None and verdict.word in (USED, READ_OUT):
            source = origin(use)
        if len(by_word := where(reading, role=BY_WORD)):
            if not by_word["passed"].any():
                verdict, remarks = _KNOWN_BY_HEART, []
        elif _token_gives_it(reading):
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
        "sites": at.get("sites", ""),
    }


class _Places:
    """The checks of each key, with Holm's correction over all of them."""

    def __init__(self, checks: pd.DataFrame, keys: Sequence[str]) -> None:
        self.readings, self.uses = {}, {}
        for key, found in _with_all_columns(checks).groupby(list(keys), sort=False):
            is_reading = found["role"].isin(["reading", "shape", "baseline", BY_WORD])
            self.readings[key] = found[is_reading]
            if not is_reading.all():
                self.uses[key] = _deciding(found[~is_reading])
        reading_p = holm([claim_p(found.iloc[:1]) for found in self.readings.values()])
        order_p = holm([claim_p(where(at, measure=ORDER)) for at in self.readings.values()])
        self._reading_p = {
            key: {"reading": of_probe, "order": of_order}
            for key, of_probe, of_order in zip(self.readings, reading_p, order_p, strict=True)
        }
        self._use_p = dict(zip(self.uses, _corrected(self.uses.values()), strict=True))

    def row(self, key: Key, context: Context, not_needed: Verdict | None) -> dict[str, object]:
        p = self._reading_p[key] | {"use": self._use_p.get(key, 1)}
        return _verdict_row(self.readings[key], self.uses.get(key), p, context, not_needed)

    def joint_row(self, joint: Joint, p: float, context: Context) -> dict[str, object]:
        """It rests on the best probe of its positions. But if the token gives the label at any of
        them, that may be all that the shift shows."""

        def precedence(key: Key) -> tuple[bool, float]:
            reading, p = self.readings[key], self._reading_p[key]
            of_order = p["order"] if ORDER in set(reading["measure"]) else 0
            return not _token_gives_it(reading), max(p["reading"], of_order)

        key = min(((position, joint.part) for position in joint.positions), key=precedence)
        both_p = self._reading_p[key] | {"use": p}
        return _verdict_row(self.readings[key], _with_all_columns(joint.use), both_p, context)


def _with_all_columns(checks: pd.DataFrame) -> pd.DataFrame:
    return checks.reindex(columns=checks.columns.union(["read_out", "column"], sort=False))


def _corrected(uses: Iterable[pd.DataFrame]) -> Sequence[float]:
    return list(holm([claim_p(where(found, role="use")) for found in uses]))


def judge_places(
    checks: pd.DataFrame,
    keys: Sequence[str],
    context_of: Callable[[str], Context],
    joints: Sequence[Joint] = (),
) -> pd.DataFrame:
    """A row for each value of the `keys`. The first key's value gives the context.

    With `joints`, the keys are the position and the part. A joint shift decides where the single
    sites leave use open. At several positions, it then gets a row of its own.
    """
    places, not_needed = _Places(checks, keys), {}
    for joint in sorted(joints, key=lambda at: -len(at.positions)):  # a position's own comes last
        for position in joint.positions:
            not_needed[position, joint.part] = joint.unneeded_at(position)
    rows = {
        key: places.row(key, context_of(key[0]), not_needed.get(key)) for key in places.readings
    }
    shifted = sorted((at for at in joints if len(at.use)), key=lambda at: len(at.positions))
    # A shift that was left out counts as one that failed, so that the others gain nothing by it.
    left_out = [joint for joint in joints if joint.use.empty]
    all_p = _corrected([*places.uses.values(), *(joint.use for joint in [*shifted, *left_out])])
    for joint, p in zip(shifted, all_p[len(places.uses) :], strict=False):
        if _DECIDED.isdisjoint(rows[position, joint.part]["cause"] for position in joint.positions):
            row = places.joint_row(joint, p, context_of(joint.positions[0]))
            is_trivial_here = row["verdict"] == TRIVIAL and len(joint.positions) == 1
            if row["verdict"] in (USED, CONFOUNDED) or is_trivial_here:
                rows[JOINER.join(joint.positions), joint.part] = row
    table = pd.DataFrame(dict(zip(keys, key, strict=True)) | row for key, row in rows.items())
    return table.astype({"head": "Int64"})
