"""The matrix of truth against verdict, and the rates at which the verdicts err."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import binomtest

from experiments.console import with_interval
from experiments.report.cells import tally, wide
from experiments.report.page import Opening, Section, Tables
from experiments.report.plotting import BLUE, VERMILION, facets, name_rows
from experiments.report.presentation import Presentation
from experiments.report.wording import counted, layer_list, listed
from experiments.run_folder.files import where

STUDIES = {
    "rasp": "RASP-L",
    "ask": "ask",
    "shapes": "ask on numbers and circles",
    "directions": "ask on a supplied direction",
    "program": "ask with a program",
    "fars": "FARS",
}
MOST_FALSE, LEAST_FOUND = 0.05, 0.8


def rates(trials: pd.DataFrame) -> pd.DataFrame:
    """How often each question is answered with yes, of the `seeds` in which it was tested, with
    Clopper and Pearson's interval. A false claim misses its target only if its whole interval lies
    above it."""
    rows = []
    keys = ["study", "case", "question", "truth"]
    for key, group in trials.groupby(keys, sort=False):
        labels, positive = dict(zip(keys, key, strict=True)), group["positive"][group["tested"]]
        low = high = np.nan
        if len(positive):
            low, high = binomtest(int(positive.sum()), len(positive)).proportion_ci()
        missed = {"no": low > MOST_FALSE, "yes": positive.mean() < LEAST_FOUND, "open": False}
        counts = {"seeds": len(positive), "untested": len(group) - len(positive)}
        found = {"positives": positive.sum(), "value": positive.mean(), "low": low, "high": high}
        rows.append(labels | counts | found | {"missed": missed[labels["truth"]]})
    return pd.DataFrame(rows)


def matrix(trials: pd.DataFrame) -> pd.DataFrame:
    """For one study's variables: each case's verdicts."""
    headings = {"used": "verdicts", "follows": "after a swap"}
    is_asked = trials["case"].isin(where(trials, question="used")["case"])
    rows = trials.assign(question=trials["question"].where(is_asked, "used"))
    rows = rows[rows["question"].isin(headings)]
    table = rows.pivot_table("verdict", "case", "question", aggfunc=tally, sort=False)
    return table.rename(columns=headings).rename_axis(columns=None).reset_index()


def rate_table(rows: pd.DataFrame) -> pd.DataFrame:
    shown = rows.assign(rate=with_interval(rows))
    counts = ["seeds", "untested", "positives"]
    return shown.filter(["case", "question", "truth", *counts, "rate", "missed"])


def claim_table(rows: pd.DataFrame) -> pd.DataFrame:
    """How often each FARS claim is supported. A star marks a true claim."""
    cells = rows["positives"].astype(str).mask(rows["seeds"] == 0, "–")
    cells += rows["truth"].map({"yes": "*", "no": "", "open": "?"})
    return wide(rows.assign(claim=rows["question"]), ["claim"], "case", cells)


def _worst(rows: pd.DataFrame, *, lowest: bool) -> str:
    row = rows.sort_values("value", ascending=lowest).iloc[0]
    count = f"{row['positives']} of {counted(row['seeds'], 'seed')}"
    if row["value"] == float(lowest):
        return count
    return f"{count} (“{row['question']}” for {row['case']})"


def _sentence(study: str, rows: pd.DataFrame) -> str:
    """It gives the worst cells, since a mean would hide them among the easy ones."""
    false, true = (where(rows, truth=truth).dropna(subset="value") for truth in ("no", "yes"))
    sentence = (
        f"{STUDIES[study]} affirmed each of {len(false)} kinds of false claim in at most "
        f"{_worst(false, lowest=False)}, and each of {len(true)} kinds of true claim in at least "
        f"{_worst(true, lowest=True)}"
    )
    if len(missed := rows[rows["missed"]]):
        cells = listed(f"“{row.question}” for {row.case}" for row in missed.itertuples())
        sentence += f"; it misses its target on {cells}"
    return f"{sentence}."


def _figure(table: pd.DataFrame) -> Figure:
    figure, studies = facets(table.assign(name=table["study"].map(STUDIES)), ["name"])
    figure.set_size_inches(max(6, 4.2 * len(studies)), 4)
    for panel, rows in studies:
        cases = list(rows["case"].unique())
        for truth, label, colour, marker, target in (
            ("no", "a false claim", VERMILION, "x", MOST_FALSE),
            ("yes", "a true claim", BLUE, "o", LEAST_FOUND),
        ):
            cells = where(rows, truth=truth)
            places = cells["case"].map(cases.index) + (0.15 if truth == "yes" else -0.15)
            panel.plot(cells["value"], places, marker, color=colour, ms=6, alpha=0.6, label=label)
            panel.axvline(target, color=colour, ls=":", lw=1)
        name_rows(panel, cases)
        panel.set(xlabel="Share of seeds affirmed", xlim=(-0.05, 1.05))
    return figure


def opening(tables: Tables) -> Opening:
    table, seeds = tables["calibration"], tables["trials"]["seed"]
    repeats, judged = (
        counted(seeds.nunique(), "seed"),
        table[table["truth"] != "open"].dropna(subset="value"),
    )
    first = (
        f"On cases whose truth is known, the verdicts met {(~judged['missed']).sum()} of "
        f"{counted(len(judged), 'target')}, under {repeats}."
    )
    sentences = [_sentence(study, rows) for study, rows in table.groupby("study", sort=False)]
    caption = (
        "Each mark is one question about one case, such as whether its variable is used. False "
        f"claims should lie left of the dotted line at {MOST_FALSE:.0%}, up to sampling error, and "
        f"true ones right of the line at {LEAST_FOUND:.0%}."
    )
    figure = "calibration", partial(_figure, table)
    return Opening([first, *sentences], {"seeds": layer_list(seeds)}, figure, caption)


def sections(tables: Tables) -> Iterator[Section]:
    for study, rows in tables["calibration"].groupby("study", sort=False):
        if study == "fars":
            text = (
                "The number of seeds in which each claim is supported. A star marks a true claim, "
                "a question mark one that is neither true nor false there, and a dash one "
                "that could not be tested."
            )
            yield Section("FARS: truth against verdict", text, claim_table(rows))
        else:
            text = "The verdict on each kind of variable, with counts where the seeds disagree."
            trials = where(tables["trials"], study=study)
            yield Section(f"{STUDIES[study]}: truth against verdict", text, matrix(trials))
        yield Section(
            f"{STUDIES[study]}: rates",
            "Of the seeds in which a question was tested, the share in which it is answered with "
            "yes, with its 95% interval.",
            rate_table(rows),
            folded=True,
        )


PRESENTATION = Presentation(opening, sections)
