"""Which of several programs a model follows, from its scores where they disagree."""

import pandas as pd

from experiments.ask.program.verdicts import KEYS, Tables
from experiments.method.interchange.rivals import (
    ALIKE,
    FOLLOWS,
    NONE,
    SWAP,
    Ruling,
    beats,
    beats_all,
)
from experiments.method.interchange.verdicts import FOLLOWING, NOT_FOLLOWING
from experiments.method.verdicts import NOT_TESTED
from experiments.report.wording import quoted, spanned
from experiments.run_folder.files import where

ROWS = "the rows themselves"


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
        is_tested = (tests["program"].isin(both) & tests["rival"].isin(both)).any()
        if {*both} <= {*left} and not is_tested:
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
    if len(left) == 1 and beats_all(rows, left[0], names):
        sentence = (
            f"Where the programs give different answers, the model sides with {quoted(left)}, in "
            f"{spanned(where(rows, program=left[0])['agreement'])} of the texts."
        )
        return Ruling(FOLLOWS, left, sentence)
    left = left if len(left) > 1 else names
    if ruling := _by_swaps(tables, where(tests, test=SWAP), left):
        return ruling
    words = tables["verdicts"]["interchange"][tables["verdicts"]["program"].isin(left)]
    if (words == NOT_FOLLOWING).all():
        return Ruling(NONE, [], "At these positions, the model follows none of the programs.")
    return _undecided(tables, tests, left)
