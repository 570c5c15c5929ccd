"""The benchmark's table, as the console and the report show it."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from experiments.report.page import Opening, Section, Tables
from experiments.report.plotting import BLUE, panels
from experiments.report.presentation import Presentation
from experiments.report.wording import listed, spanned


def _seconds(row: pd.Series, side: str) -> str | None:
    if pd.isna(row.get(f"{side}_seconds")):
        return None
    values = (float(f"{row[f'{side}_{part}']:.3g}") for part in ("seconds", "low", "high"))
    return ("{:g} [{:g}, {:g}]" if row["repeats"] > 1 else "{:g}").format(*values)


def _target(row: pd.Series) -> str | None:
    forms = {
        "target_ratio": "{:.4g}×",
        "least_share": "{:.0%} of the rate",
        "most_seconds": "{:g} s",
    }
    for column, form in forms.items():
        if pd.notna(row.get(column)):
            return form.format(round(row[column], 2))
    return None


def _shown(row: pd.Series, column: str, form: str) -> str | None:
    return form.format(row[column]) if pd.notna(row.get(column)) else None


def has_failed(bench: pd.DataFrame) -> pd.Series:
    """Rows whose answers differ, or whose own work failed. A peer that fails is only left out."""
    is_ours = bench["peer"].isna() if "peer" in bench else True
    return bench["result"].eq("answers differ") | bench["result"].str.startswith("failed") & is_ours


def summary(bench: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each piece of work and peer. A time is median [least, most]."""
    return pd.DataFrame(
        {
            "work": row["work"],
            "peer": row.get("peer"),
            "ours (s)": _seconds(row, "our"),
            "theirs (s)": _seconds(row, "peer"),
            "ratio": _shown(row, "ratio", "{:.2f}×" if row.get("ratio", 0) < 2 else "{:.1f}×"),
            "target": _target(row),
            "of the rate": _shown(row, "rate_share", "{:.0%}"),
            "our GB": _shown(row, "our_gigabytes", "{:.1f}"),
            "result": row["result"],
        }
        for _, row in bench.iterrows()
    )


def _ratios(compared: pd.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    figure.set_size_inches(7, min(1 + 0.3 * len(compared), 5))  # a taller one would be shrunk
    places = range(len(compared))
    axes.plot(compared["ratio"], places, "o", color=BLUE, markersize=6)
    axes.axvline(1, color="black", lw=0.6)
    axes.set_yticks(places, compared["work"] + ": " + compared["peer"])
    axes.set(xscale="log", xlabel="Their time ÷ ours", ylim=(len(compared) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    return figure


def _targets(bench: pd.DataFrame) -> list[str]:
    met, missed = bench["result"].eq("met").sum(), bench[bench["result"] == "missed"]
    if bench["result"].eq("too small to judge").any():
        return ["The work was too small to judge against the speed targets."]
    if len(missed):
        total = met + len(missed)
        return [f"It met {met} of {total} speed targets, and missed in {listed(missed['work'])}."]
    return [f"It met {met} of {met} speed targets."] if met else []


def opening(tables: Tables) -> Opening:
    bench = tables["bench"]
    differs = bench["result"] == "answers differ"
    # A ratio means nothing where the answers differ.
    compared = bench[~differs].dropna(subset="ratio") if "ratio" in bench else bench.iloc[:0]
    answer = [f"We timed subspan at {listed(bench['work'])}."]
    if len(compared):
        answer.append(
            f"It ran at {spanned(compared['ratio'], '{:.1f}')} times the speed of the other tools "
            f"that gave the same answers: {listed(compared['peer'])}."
        )
    elif not differs.any():
        answer.append("No other tool ran beside it.")
    if differs.any():
        rows = bench[differs]
        rivals = listed(rows["peer"] + " in " + rows["work"])
        answer.append(f"Its answers differ from those of {rivals}, so those times do not compare.")
    if len(broken := bench[has_failed(bench) & ~differs]):
        answer.append(f"It failed in {listed(broken['work'])}.")
    answer += _targets(bench)
    facts = {"hardware": bench["hardware"].iloc[0], "repeats": spanned(bench["repeats"], "{}")}
    if compared.empty:
        return Opening(answer, facts)
    caption = (
        "Each tool's median time as a multiple of subspan's, on a logarithmic axis. To the right "
        "of the line, subspan is the faster."
    )
    return Opening(answer, facts, ("ratios", partial(_ratios, compared)), caption)


def sections(tables: Tables) -> Iterator[Section]:
    if "bench" not in tables:
        return
    bench = tables["bench"]
    yield Section(
        "Speed beside the peers",
        f"On {bench['hardware'].iloc[0]}. A time is the median of the repeats, with the least and "
        "the most. The rate is that of one large matrix product. GB is a command's peak memory.",
        summary(bench),
    )
    shown = bench.filter(["work", "size", "peer", "version", "repeats", "our_first", "peer_first"])
    small = bench.filter(["peer_share", "our_score", "peer_score", "difference", "tolerance"])
    yield Section(
        "The work, and how well the answers agree",
        "The first call, in seconds, compiles or warms up, and is in no median. A peer with a "
        "share below 1 did that much of the work, and its time was scaled up. Where there are "
        "scores, they are held-out effects, and only a peer's lead counts as a difference.",
        shown.join(small.map("{:.3g}".format, na_action="ignore")),
    )


PRESENTATION = Presentation(opening, sections)
