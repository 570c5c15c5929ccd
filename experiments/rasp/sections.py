"""The report's sections on a trained decoder."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common.page import Section, Tables
from experiments.common.plotting import BLUE, GREY, log_scale, panels


def exact_match_summary(scores: pd.DataFrame) -> pd.DataFrame:
    """The training range, each multiple of it, and all lengths. Every length weighs the same."""
    lengths = scores["length"]
    trained, longest = scores["train_length"].max(), lengths.max()
    groups = {f"up to {trained} (trained)": scores[lengths <= trained]}
    for length in sorted({*range(2 * trained, longest, trained), longest}):
        groups[str(length)] = scores[lengths == length]
    groups["all"] = scores
    return pd.DataFrame(
        {
            "length": label,
            "exact_match": rows["exact_match"].mean(),
            "standard_error": np.linalg.norm(rows["standard_error"]) / len(rows),
            "n": rows["n"].sum(),
        }
        for label, rows in groups.items()
        if len(rows)
    )


def _exact_match_figure(scores: pd.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    axes.errorbar(
        scores["length"],
        scores["exact_match"],
        scores["standard_error"],
        color=BLUE,
        marker="o",
        markersize=2,
        linewidth=1,
        elinewidth=0.5,
        label="exact match ± standard error",
    )
    axes.axvline(scores["train_length"].max(), color=GREY, ls="--", label="longest in training")
    axes.set(xlabel="Sequence length (tokens)", ylabel="Exact match", ylim=(-0.03, 1.03))
    axes.set_title(scores["task"].iloc[0])
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _loss_figure(losses: pd.DataFrame) -> Figure:
    figure, (axes,) = panels(1)
    means = losses.groupby(losses.index // max(1, len(losses) // 200))[["step", "loss"]].mean()
    axes.plot(means["step"], means["loss"], color=BLUE)
    axes.set(xlabel="Step", ylabel="Cross-entropy on the output (nats)")
    log_scale(axes)
    return figure


def sections(tables: Tables) -> Iterator[Section]:
    if "exact_match" in tables:
        yield Section(
            "Exact match by length",
            "The share of sequences whose whole output is right under greedy decoding (the "
            "paper's Figure 2). A length counts every token, markers included. No scored "
            "sequence was trained on, and none is counted twice.",
            exact_match_summary(tables["exact_match"]),
            ("exact_match", partial(_exact_match_figure, tables["exact_match"])),
        )
    if "loss" in tables:
        yield Section(
            "Training loss",
            "Averaged over neighbouring steps.",
            figure=("loss", partial(_loss_figure, tables["loss"])),
        )
