"""The verdicts on swaps in the RASP-L study, with what only it tests: spans and corruptions."""

from collections.abc import Mapping
from functools import partial

import pandas as pd

from experiments.method.interchange.verdicts import (
    AGREES,
    COMPETENT,
    FOLLOWING,
    IN_PART,
    NOT_FOLLOWING,
    covers_half,
    judge_swaps,
)
from experiments.method.together import NOT_NEEDED, TOGETHER, sites_in_words
from experiments.method.verdicts import INCONCLUSIVE, NOT_DECODABLE, READ_OUT, Verdict, not_shown
from experiments.rasp.method.verdicts import judge_variables
from experiments.run_folder.files import where

_AT_ODDS = not_shown("no erasure hurts, although a swap works")
SWAP_RULE = (
    "Validation pairs choose between a learned subspace and the one fitted from the labels. A swap "
    "follows in part if, before the last block, both the chosen one and the one from the labels "
    "cover half the way from the best control to full agreement with the program, or if the "
    "one from the labels does when it is swapped in a span of layers together. "
    "The subspace acts as the variable if the variable can be read from it, 90% of the tokens that "
    "should change do so, and 90% of the others stay. The model follows the program if that also "
    "holds for swaps at one position, and it agrees with the program on 90% of corrupted sequences."
)


def _why_not_the_program(scores: pd.Series, corruptions: pd.DataFrame | None) -> str | None:
    if corruptions is None:
        return "the program could not be run on corrupted sequences"
    worst = corruptions.loc[corruptions["agreement"].idxmin()]
    if worst["agreement"] < AGREES:
        return (
            f"after a wrong {worst['corrupted']} token, the model agrees with the program on "
            f"{worst['agreement']:.0%} of sequences"
        )
    if pd.isna(scores["single_accuracy"]):
        return "no swap at one position changes the output"
    if min(scores["single_accuracy"], scores["single_kept"]) < AGREES:
        return f"below {AGREES:.0%} for swaps at one position"
    return None


def _with_span(verdict: Verdict, checks: pd.DataFrame) -> Verdict:
    """A swap in a span of layers decides where none in a single layer does."""
    is_open = (
        verdict.word in (NOT_FOLLOWING, INCONCLUSIVE, READ_OUT) and verdict.cause != "not_held"
    )
    if not (is_open and covers_half(checks)):
        return verdict
    layers = sites_in_words(checks["sites"].iloc[0])
    return Verdict(IN_PART, TOGETHER, f"it is shown by a swap in {layers} together")


def interchange_verdicts(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of `interchange_pairs`."""
    pairs = tables["interchange_pairs"]
    doubt = partial(_why_not_the_program, corruptions=tables.get("corruptions"))
    checks, swaps, spans = (
        tables.get(name, pd.DataFrame(columns=["variable"]))
        for name in ("interchange_checks", "interchange", "span_checks")
    )
    notes, rows = pairs["note"].astype(object).fillna(""), []
    for name, note in zip(pairs["variable"], notes, strict=True):
        found = where(checks, variable=name), where(swaps, variable=name)
        verdict = judge_swaps(note, *found, doubt, is_able=exact_match >= COMPETENT)
        word, cause, reason = _with_span(verdict, where(spans, variable=name))
        rows.append((name, word, reason, cause))
    columns = ["variable", "interchange", "interchange_reason", "interchange_cause"]
    return pd.DataFrame(rows, columns=columns)


def judge_study(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """All the verdicts on each variable. Those on swaps need either swaps or an unable model."""
    verdicts = judge_variables(tables, exact_match)
    if "interchange_pairs" not in tables and exact_match >= COMPETENT:
        return verdicts
    unswapped = {"interchange_pairs": verdicts[["variable"]].assign(note="")}
    tables = unswapped | dict(tables)
    if "span_checks" in tables:  # the means of what cannot be read are noise, which may carry much
        unread = verdicts["variable"][verdicts["verdict"].isin([NOT_DECODABLE, INCONCLUSIVE])]
        tables["span_checks"] = tables["span_checks"][
            ~tables["span_checks"]["variable"].isin(unread)
        ]
    both = verdicts.merge(interchange_verdicts(tables, exact_match))
    is_at_odds = (both["cause"] == NOT_NEEDED) & both["interchange"].isin(FOLLOWING)
    both.loc[is_at_odds, ["cause", "reason"]] = _AT_ODDS.cause, _AT_ODDS.reason
    return both
