"""The shapes of table that several reports show."""

from collections.abc import Sequence

import pandas as pd

from experiments.console import as_text, with_interval
from experiments.method.together import sites_in_words
from experiments.report.views import View


def wide(
    rows: pd.DataFrame, index: Sequence[str], columns: str, cells: object = None
) -> pd.DataFrame:
    """Pivot `cells`, by default each value with its interval, in the order that they appear."""
    rows = rows.assign(cell=with_interval(rows) if cells is None else cells)
    table = rows.pivot_table("cell", list(index), columns, aggfunc="first", sort=False)
    return table.reset_index().rename_axis(columns=None)


def without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, ~as_text(table).isin(["", "–"]).all()]


def tally(words: pd.Series) -> str:
    """What several seeds said, with counts where they disagree."""
    counts = words[words.notna() & (words != "")].value_counts()
    if len(counts) == 1 and counts.iloc[0] == len(words):
        return counts.index[0]
    return "; ".join(f"{word} ({count} of {len(words)})" for word, count in counts.items())


def together_view(table: pd.DataFrame) -> pd.DataFrame:
    """A line for each set of sites. Its measures depend on the edit, so they share a cell."""
    keys = [
        key for key in ("task", "seed", "variable") if key in table and table[key].nunique() > 1
    ]
    shown = table.assign(
        sites=table["sites"].map(sites_in_words),
        measures=table["measure"].str.replace("_", " ") + " " + with_interval(table),
    )
    is_erasure = table["measure"].isin(["intact", "erased", "shuffled", "variance_matched"])
    shown["edit"] = is_erasure.map({True: "erase", False: "swap"})
    groups = shown.groupby([*keys, "position", "part", "edit", "sites"], sort=False)
    return groups["measures"].agg("; ".join).reset_index()


def _checks(*tables: pd.DataFrame | None) -> pd.DataFrame:
    checks = pd.concat(tables, ignore_index=True)
    about = ["model", "task", "variable", "seed", "claim", "position", "part", "layer", "sites"]
    varying = [name for name in about if name in checks and checks[name].nunique() > 1]
    shown = checks.assign(margin=with_interval(checks, "margin"))
    if "layer" in shown:
        shown["layer"] = shown["layer"].astype("Int64")
    return shown.filter(
        [*varying, "check", "against", "baseline", "margin", "p", "smallest", "passed"]
    )


def every_check(table: str, *more: str) -> View:
    return View(
        [table],
        "Every check",
        "A margin is a measure less its baseline, with a 95% interval. It must be large enough to "
        "matter. These p-values are not corrected for the number of verdicts.",
        _checks,
        optional=more,
        folded=True,
    )
