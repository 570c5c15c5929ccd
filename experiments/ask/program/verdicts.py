"""The verdicts on a program's variables."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from experiments.ask.method.verdicts import Context, judge_places
from experiments.method.interchange.verdicts import (
    ACTS_AS,
    AGREES,
    COMPETENT,
    FOLLOWING,
    FOLLOWS,
    NOT_HELD,
    judge_swaps,
)
from experiments.method.verdicts import (
    DECODABLE,
    INCONCLUSIVE,
    NOT_TESTED,
    ONLY_OUTPUT,
    READABLE,
    TRIVIAL,
    USED,
    Verdict,
)
from experiments.report.wording import listed
from experiments.run_folder.files import where

Tables = Mapping[str, pd.DataFrame]

KEYS = ["program", "variable", "position", "part"]
COLUMN, VARIABLE, ANSWER = "column", "variable", "answer"  # the kinds of node in a graph
_READ = Verdict(DECODABLE, "not_shown")
_UNPROBED = {"layer": None, "verdict": NOT_TESTED, "note": "", "cause": "untested"}
_OF_BEST = ["layer", "sites", "condition", "accuracy", "kept"]


def _doubt(agreement: float, scores: pd.Series) -> str | None:
    if agreement < AGREES:
        return f"unedited, the model gives the program's answer for {agreement:.0%} of the texts"
    return None


def _rows_of(tables: Tables, name: str, key: Mapping[str, str]) -> pd.DataFrame:
    return where(tables[name], **key) if len(tables.get(name, ())) else pd.DataFrame()


def _if_it_is_read(swapped: Verdict, probed: Mapping[str, Any], checks: pd.DataFrame) -> Verdict:
    """A swap of a token, or of what no probe reads, may carry anything. And a shift works for any
    mixture of a true variable and noise."""
    if swapped.word not in FOLLOWING:
        return swapped
    if probed["verdict"] not in READABLE:
        word = TRIVIAL if probed["verdict"] == TRIVIAL else INCONCLUSIVE
        why = probed["reason"] or "no probe reads the variable"
        return Verdict(word, probed["cause"], f"a swap works, but {why}")
    if len(unread := where(checks, measure="readable").query("margin <= 0")):
        why = "a swap works, but the variable is poorly read from its subspace"
        return NOT_HELD if unread["high"].item() < 0 else Verdict(INCONCLUSIVE, "unread", why)
    return swapped


def _row(tables: Tables, key: Mapping[str, str], probed: Mapping[str, Any]) -> dict[str, Any]:
    pairs = where(tables["interchange_pairs"], program=key["program"], variable=key["variable"])
    behaviour = where(tables["behaviour"], program=key["program"]).iloc[0]
    checks, swaps = (_rows_of(tables, name, key) for name in ("interchange_checks", "interchange"))
    obstacle, is_able = pairs["note"].item(), behaviour["can_do_task"]
    if swaps.empty and not obstacle and is_able:
        obstacle = "this position is only read"
    if len(checks):  # it may fail just the questions that depend on this variable
        is_able = checks["unedited"].iloc[0] > COMPETENT
    doubt = partial(_doubt, behaviour["agreement"])
    swapped = judge_swaps(obstacle, checks, swaps, doubt, is_able=is_able)
    word, cause, reason = _if_it_is_read(swapped, probed, checks)
    row = {**key, **{name: probed[name] for name in _UNPROBED}}
    if word in FOLLOWING:
        row |= {"verdict": USED, "cause": "used"}
    row |= {"interchange": word, "interchange_reason": reason, "interchange_cause": cause}
    return row | (where(swaps, best=True)[_OF_BEST].iloc[0].to_dict() if len(swaps) else {})


def _with_the_others(row: dict[str, Any], verdicts: pd.DataFrame) -> dict[str, Any]:
    """The model does not follow a whole program if one of its swapped variables follows nowhere."""
    own = where(verdicts, program=row["program"])
    tested = own["variable"][~own["interchange"].isin([NOT_TESTED, ONLY_OUTPUT])]
    failing = tested[~tested.isin(own["variable"][own["interchange"].isin(FOLLOWING)])]
    if row["interchange"] != FOLLOWS or failing.empty:
        return row
    why = f"{listed(failing)} is not shown to follow anywhere"
    return row | {
        "interchange": ACTS_AS,
        "interchange_reason": why,
        "interchange_cause": "not_the_program",
    }


def judge_steps(tables: Tables, details: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each variable, position and part. `details` are those of a `ProgramStudy`."""
    contexts = {
        str((at["program"], at["variable"])): Context(_READ, **at["leaks"]) for at in details
    }
    checks = tables["site_checks"]
    steps = list(map(str, zip(checks["program"], checks["variable"], strict=True)))
    probes = judge_places(checks.assign(step=steps), ["step", *KEYS], contexts.__getitem__)
    probed = probes.set_index(KEYS).to_dict("index")
    variables = tables["interchange_pairs"][KEYS[:2]].itertuples(index=False)
    places = probes[KEYS[2:]].drop_duplicates().itertuples(index=False)
    rows = [
        _row(tables, dict(zip(KEYS, key, strict=True)), probed.get(key, _UNPROBED))
        for key in ((*variable, *place) for variable, place in product(variables, places))
    ]
    alone = pd.DataFrame(rows)
    verdicts = pd.DataFrame([_with_the_others(row, alone) for row in rows])
    verdicts = verdicts.reindex(columns=verdicts.columns.union(_OF_BEST, sort=False))
    return verdicts.astype({"layer": "Int64"})
