"""The benchmark's table, as the console and the report show it."""

from collections.abc import Iterator

import pandas as pd

from experiments.pages.page import Opening, Section, Tables
from experiments.pages.report import Presentation


def _seconds(row: pd.Series, side: str) -> str | None:
    if pd.isna(row.get(f"{side}_seconds")):
        return None
    values = (float(f"{row[f'{side}_{part}']:.3g}") for part in ("seconds", "low", "high"))
    return "{:g} [{:g}, {:g}]".format(*values)


def _target(row: pd.Series) -> str | None:
    forms = {"target_ratio": "{:g}×", "least_share": "{:.0%} of the rate", "most_seconds": "{:g} s"}
    for column, form in forms.items():
        if pd.notna(row.get(column)):
            return form.format(row[column])
    return None


def summary(bench: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each piece of work and peer. A time is median [least, most]."""
    return pd.DataFrame(
        {
            "work": row["work"],
            "peer": row.get("peer"),
            "ours (s)": _seconds(row, "our"),
            "theirs (s)": _seconds(row, "peer"),
            "ratio": f"{row['ratio']:.1f}×" if pd.notna(row.get("ratio")) else None,
            "target": _target(row),
            "of the rate": f"{row['rate_share']:.0%}" if pd.notna(row["rate_share"]) else None,
            "result": row["result"],
        }
        for _, row in bench.iterrows()
    )


def sections(tables: Tables) -> Iterator[Section]:
    if "bench" not in tables:
        return
    bench = tables["bench"]
    yield Section(
        "Speed beside the peers",
        f"On {bench['hardware'].iloc[0]}. A time is the median of {bench['repeats'].iloc[0]} "
        "repeats, with the least and the most. The rate is that of one large matrix product.",
        summary(bench),
    )
    shown = bench.filter(["work", "size", "peer", "version", "our_first", "peer_first"])
    small = bench.filter(["peer_share", "difference", "tolerance"])
    yield Section(
        "The work, and how well the answers agree",
        "The first call, in seconds, compiles or warms up, and is in no median. A peer with a "
        "share below 1 did that much of the work, and its time was scaled up.",
        shown.join(small.map("{:.2g}".format, na_action="ignore")),
    )


PRESENTATION = Presentation(lambda tables: Opening([]), sections)
