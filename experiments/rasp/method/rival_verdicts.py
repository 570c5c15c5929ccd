"""Which of several programs a model follows, from its scores where they disagree."""

from collections.abc import Mapping

import pandas as pd

from experiments.method.interchange.rivals import ALIKE, FOLLOWS, NONE, WORKS, Ruling, beats_all
from experiments.method.interchange.verdicts import COMPETENT
from experiments.method.verdicts import NOT_TESTED
from experiments.report.wording import quoted, spanned
from experiments.run_folder.files import where

CORRUPTED = "a wrong token in"
COLUMNS = ["program", "rival", "test", "of", "layer", "sequences", "agreement", "low", "high"]
FEWEST_SEQUENCES = 10

_FITS = 0.9
RULE = (
    "Each row scores the model only on tokens for which the program and its rival predict "
    f"differently. A program is ruled out if the model agrees with it on under {_FITS:.0%} of "
    "those tokens after either kind of wrong token. If several programs are left, swaps decide: "
    f"one must have a swap whose interval lies above {WORKS:.0%} against each of the "
    "others, while all their swaps against it lie below that. Intervals are 95%, over sequences."
)


def has_one_comparison(tables: Mapping[str, pd.DataFrame]) -> bool:
    """A folder that gathers several runs leaves the verdict to each run's own report."""
    return "rival_programs" in tables and not tables["exact_match"]["length"].duplicated().any()


def judge_rivals(tables: Mapping[str, pd.DataFrame]) -> Ruling:
    names = tables["rival_programs"]["program"].tolist()
    if tables["exact_match"].query("length <= train_length")["exact_match"].mean() < COMPETENT:
        return Ruling(NOT_TESTED, names, "The model cannot do the task, so it follows no program.")
    rows = tables.get("rivals", pd.DataFrame(columns=COLUMNS))
    # Only a swap has a layer.
    worst = rows[rows["layer"].isna()].groupby("program")["agreement"].min()
    left = [name for name in names if worst.get(name, 1) >= _FITS]
    where_they_differ = "of the tokens on which the programs disagree after a wrong token"
    if not left:
        sentence = (
            f'The model follows none of the programs. It comes closest to "{worst.idxmax()}", with '
            f"{worst.max():.0%} {where_they_differ}, where {_FITS:.0%} is needed."
        )
        return Ruling(NONE, [], sentence)
    if len(left) == 1 and left[0] in worst:
        others = worst.drop(left)
        sentence = (
            f"The model follows {quoted(left)} and not {quoted(list(others.index))}. In each "
            f"program's worst test, the model writes {worst[left[0]]:.0%} {where_they_differ} as "
            f"the first does, and {spanned(others)} as a rival does."
        )
        return Ruling(FOLLOWS, left, sentence)
    swaps = rows.dropna(subset="layer")
    for name in left:
        if beats_all(swaps, name, left):
            rivals = [other for other in left if other != name]
            best = where(swaps, program=name)["agreement"].max()
            sentence = (
                f'The model follows "{name}" and not {quoted(rivals)}. Wrong tokens do not tell '
                f"them apart, but a swap of one of its variables gives {best:.0%} of the tokens "
                "that only it predicts, and no swap of a rival's does so."
            )
            return Ruling(FOLLOWS, [name], sentence)
    sentence = (
        "The programs cannot be told apart on this model: no wrong token rules out "
        f"{quoted(left)}, and no swap decides."
    )
    return Ruling(ALIKE, left, sentence)
