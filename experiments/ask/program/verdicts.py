"""The verdicts on a program's variables, and on which of several programs a model follows."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from experiments.ask.method.verdicts import Context, judge_places
from experiments.method.interchange.rivals import (
    ALIKE,
    FOLLOWS,
    NONE,
    SWAP,
    Ruling,
    beats,
    beats_all,
)
from experiments.method.interchange.verdicts import (
    ACTS_AS,
    AGREES,
    FOLLOWING,
    NOT_FOLLOWING,
    NOT_HELD,
    judge_swaps,
)
from experiments.method.interchange.verdicts import FOLLOWS as FOLLOWS_PROGRAM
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
from experiments.report.wording import listed, quoted, spanned
from experiments.run_folder.files import where

Tables = Mapping[str, pd.DataFrame]

KEYS = ["program", "variable", "position", "part"]
COLUMN, VARIABLE, ANSWER = "column", "variable", "answer"  # the kinds of node in a graph
ROWS = "the rows themselves"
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
    if row["interchange"] != FOLLOWS_PROGRAM or failing.empty:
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


def _by_swaps(tables: Tables, swaps: pd.DataFrame, left: list[str]) -> Ruling | None:
    """A swap speaks for its program only if its variable follows, and no longer against a rival
    once it is shown not to."""
    swaps = swaps.merge(tables["verdicts"][[*KEYS, "interchange"]])
    swaps = swaps[swaps["interchange"] != NOT_FOLLOWING]
    for name in left:
        counted = swaps[swaps["interchange"].isin(FOLLOWING) | (swaps["program"] != name)]
        if beats_all(counted, name, left):
            best = where(counted, program=name).sort_values("agreement").iloc[-1]
            sentence = (
                f'The swaps favour "{name}" over {quoted(at for at in left if at != name)}: one of '
                f"{best['variable']} at {best['position']} gives {best['agreement']:.0%} of the "
                "answers that only this program expects. At these positions, no swap of a rival's "
                "is shown to do so."
            )
            return Ruling(FOLLOWS, [name], sentence)
    return None


def _undecided(tables: Tables, tests: pd.DataFrame, left: list[str]) -> Ruling:
    advice = tables["rows_to_add"]
    for program, rival, note in advice[["program", "rival", "note"]].itertuples(index=False):
        both = [program, rival]
        if {*both} <= {*left} and not (
            tests["program"].isin(both) & tests["rival"].isin(both)
        ).any():
            sentence = (
                f"The table has too few rows or pairs on which {quoted(both)} disagree: {note}."
            )
            return Ruling(ALIKE, left, sentence)
    sentence = f"The programs {quoted(left)} cannot be told apart: no test favours just one."
    return Ruling(ALIKE, left, sentence)


def judge_programs(tables: Tables) -> Ruling:
    """The rows on which programs give different answers come first. Swaps decide among the rest."""
    behaviour = tables["behaviour"]
    names = behaviour["program"].tolist()
    able = behaviour["program"][behaviour["can_do_task"]].tolist()
    if not able:
        return Ruling(NOT_TESTED, names, "The model cannot do the task, so it follows no program.")
    columns = [*KEYS, "rival", "test", "agreement", "low", "high"]
    tests = tables.get("rivals", pd.DataFrame()).reindex(columns=columns)
    tests = tests.astype(dict.fromkeys(KEYS, str))  # the rows themselves have no position
    rows = where(tests, test=ROWS)
    left = [name for name in able if not any(beats(rows, other, name) for other in able)] or able
    if (
        len(left) == 1
        and len(ours := where(rows, program=left[0]))
        and beats_all(rows, left[0], names)
    ):
        sentence = (
            f"Where the programs give different answers, the model sides with {quoted(left)}, in "
            f"{spanned(ours['agreement'])} of the texts."
        )
        return Ruling(FOLLOWS, left, sentence)
    left = left if len(left) > 1 else names
    if ruling := _by_swaps(tables, where(tests, test=SWAP), left):
        return ruling
    words = tables["verdicts"]["interchange"][tables["verdicts"]["program"].isin(left)]
    if (words == NOT_FOLLOWING).all():
        return Ruling(NONE, [], "At these positions, the model follows none of the programs.")
    return _undecided(tables, tests, left)
