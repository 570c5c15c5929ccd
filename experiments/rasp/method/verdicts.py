"""The verdict on each of a program's variables, from its probes and its erasures."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from experiments.method.checks import Check
from experiments.method.interchange.verdicts import COMPETENT
from experiments.method.together import TOGETHER, judge_need, sites_in_words
from experiments.method.verdicts import (
    CONFOUNDED,
    LEAST_MARGIN,
    READ_OUT,
    RISING,
    TIES,
    TRIVIAL,
    UNABLE,
    USED,
    Verdict,
    judge,
    judge_reading,
    judge_shape,
    not_shown,
    times_as_many,
    untested,
)
from experiments.rasp.scores import with_scores
from experiments.run_folder.files import where
from stats.lookup import LOOKUPS, trivial_by

SHUFFLES = 19
_LEAST_LEFT = 0.1
REORDERED = "reordered"  # a control that only an ordered variable has

ERASURE_CHECKS = (
    Check("erasing hurts", "intact", "erased"),
    Check("hurts more than random subspaces", "random", "erased"),
    Check("hurts more than equal variance", "variance_matched", "erased"),
    Check("hurts more than a shuffled order", REORDERED, "erased"),
)
SCRUBBING_CHECKS = (
    Check("erasing every layer hurts", "intact", "erased"),
    Check("erasing every layer hurts more than under shuffled labels", "shuffled", "erased"),
    Check("erasing every layer hurts more than equal variance", "variance_matched", "erased"),
    Check("erasing every layer hurts more than a shuffled order", REORDERED, "erased"),
)
SHUFFLED_MARGIN = "shuffled_margin"  # the rival in the last check of an erasure
RULE = (
    "Each variable is studied at the positions where the program reads it. Trivial: a lookup from "
    "one or two of the token, the step and the next token predicts it. Decodable: a probe beats "
    "the majority class and shuffled labels. Not decodable: the interval rules out a probe 0.05 "
    "above the majority class. Inconclusive: the data cannot tell. Used: erasing it, apart from "
    "what changes together with it and before the last block, lowers exact match by more than "
    "random erasures of the same rank or variance do. Read-out only: that holds only after the "
    "last block. Confounded: it holds, but another variable all but determines this one. Layer and "
    f"rank are chosen on validation sequences, and the result must beat all of {SHUFFLES} repeats "
    "of that choice under shuffled labels. Every other check needs p ≤ 0.05 and a 95% interval "
    "above zero on other, unseen sequences. Erasing it from every layer before the last can also "
    "show use, on the outputs that depend on it. If that is shown to hurt less than 0.05 more than "
    "under shuffled labels, the variable is not needed there."
)


_READ_OUT = Verdict(
    READ_OUT, "read_out", "erasing it is shown to work only after the last block, at the output"
)


def least_lead(majority: float) -> float:
    """The smallest gain over the majority class that would matter. A rare flag leaves less room."""
    return min(LEAST_MARGIN, (1 - majority) / 2)


def reading_checks(majority: float, *, is_ordered: bool) -> list[Check]:
    rivals = {
        "majority": "chance" if is_ordered else "the majority class",
        "lookup": "the best lookup",
        "shuffled": "shuffled labels",
        "untrained": "an untrained model",
    }
    least = least_lead(majority)
    return [Check(f"beats {words}", "trained", rival, least) for rival, words in rivals.items()]


def near_width(rank: Any, width: Any) -> Any:
    """Erasing this much breaks any model, whichever directions go."""
    return rank >= 0.75 * width


def judge_erasure(checks: pd.DataFrame) -> Verdict | None:
    """The verdict if one erasure's checks do not show that its variable is used."""
    left = checks.set_index("measure")["value"]
    if left["random"] < _LEAST_LEFT * left["intact"]:
        return untested("fragile", "random erasure breaks the model too")
    failed = "".join(checks.loc[~checks["passed"], "check"][:1])
    if verdict := judge(checks, not_shown(f"it fails the check “{failed}”")):
        return verdict
    was_shuffled = SHUFFLED_MARGIN in set(checks["rival"])
    return None if was_shuffled else untested("untested", "the variable is trivial")


def deciding_erasures(checks: pd.DataFrame) -> pd.DataFrame:
    """The checks before the last block, or for a variable that has none, those after it."""
    keys = [checks[key] for key in ("task", "seed", "variable") if key in checks]
    read_out = checks["read_out"].eq(True)
    return checks[read_out == read_out.groupby(keys).transform("min")]


def _is_held_in(layers: str, probes: pd.DataFrame) -> bool:
    """Whether a probe has half of its best lead in one of them. To erase what is not yet there
    does no harm, however much the model needs it."""
    probes = with_scores(probes)
    trained = where(probes, condition="trained").set_index("layer")["score"]
    leads = trained - where(probes, condition="majority")["score"].iloc[0]
    return bool(leads[leads.index.isin(map(int, layers.split()))].max() >= leads.max() / 2)


def _by_scrubbing(checks: pd.DataFrame, unshown: Verdict) -> Verdict | None:
    """The verdict if erasing every layer does not show use either."""
    if checks.empty:
        return unshown
    harm, beyond = (where(checks, measure=name).iloc[0] for name in ("intact", "shuffled"))
    if checks["passed"].all() and beyond["value"] >= _LEAST_LEFT * harm["value"]:
        return None
    return judge_need(harm, beyond) or unshown


def _use(checks: pd.DataFrame | None, scrubbed: pd.DataFrame, exact_match: float) -> Verdict:
    """The verdict on a variable that can be read."""
    if exact_match < COMPETENT:
        return UNABLE
    if checks is None:
        return untested("not_run", "run rasp-erase")
    if checks.empty:
        return untested("untested", "nothing to erase")
    used, last = Verdict(USED, "used"), where(checks, read_out=True)
    works_last = len(last) and not judge_erasure(last)
    if unshown := _READ_OUT if works_last else judge_erasure(deciding_erasures(checks)):
        if verdict := _by_scrubbing(scrubbed, unshown):
            return _READ_OUT if works_last else verdict
        layers = sites_in_words(scrubbed["sites"].iloc[0])
        used = Verdict(USED, TOGETHER, f"it is shown by erasing it from {layers} together")
    tied = checks["inseparable_from"].iloc[0]
    if pd.notna(tied) and tied:
        why = (
            f"erasing it hurts, but it follows from {tied}, which may be what is used: sequences "
            "in which they disagree would tell"
        )
        return Verdict(CONFOUNDED, "confounded", why)
    return used


def _unread(probes: pd.DataFrame, checks: pd.DataFrame) -> Verdict | None:
    chance, fits = where(checks, rival="majority"), where(probes, condition="trained")
    return judge_reading(
        checks[checks["rival"].isin(["majority", "shuffled"])],
        chance,
        f"about {times_as_many(chance.iloc[0])} times as many test sequences would tell",
        is_settled=not (fits["converged"].eq(False) | fits["grid_edge"].eq(RISING)).any(),
    ) or judge_shape(checks)


def _verdict(
    probes: pd.DataFrame,
    checks: pd.DataFrame,
    erased: pd.DataFrame | None,
    scrubbed: pd.DataFrame,
    exact_match: float,
) -> Verdict:
    accuracy = probes.groupby("condition", sort=False)["accuracy"].first()
    if source := trivial_by(accuracy.filter(["majority", *LOOKUPS]).to_dict()):
        reason = "constant" if source == "majority" else f"follows from the {source}"
        return Verdict(TRIVIAL, "trivial", reason.replace("_", " "))
    if unread := _unread(probes, checks):
        return unread
    unbeaten = set(checks.loc[~checks["passed"], "rival"])
    remarks = [remark for rival, remark in TIES.items() if rival in unbeaten]
    if len(scrubbed) and not _is_held_in(scrubbed["sites"].iloc[0], probes):
        scrubbed = scrubbed.assign(complete=False)
    verdict = _use(erased, scrubbed, exact_match)
    return verdict._replace(reason="; ".join(filter(None, [verdict.reason, *remarks])))


def judge_variables(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of one model, from its probes and any erasures. `exact_match` is
    over the training lengths."""
    nothing_to_erase = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
    erasure_checks, rows = tables.get("erasure_checks", nothing_to_erase), []
    for name, probes in tables["probes"].groupby("variable", sort=False):
        checks = where(tables["probe_checks"], variable=name)
        erased = None if erasure_checks is None else where(erasure_checks, variable=name)
        scrubbed = where(tables.get("scrubbing_checks", checks.iloc[:0]), variable=name)
        rows.append((name, *_verdict(probes, checks, erased, scrubbed, exact_match)))
    table = pd.DataFrame(rows, columns=["variable", "verdict", "cause", "reason"])
    about = tables["probes"].filter(["variable", "kind"]).drop_duplicates()
    return about.merge(table[["variable", "verdict", "reason", "cause"]])
