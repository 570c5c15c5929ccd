"""The figures on patching and ablation. Each takes one model's summary."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.fars.causal.summary import ALL
from experiments.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SHARE,
    SKY,
    VERMILION,
    Style,
    curves,
    facets,
    line,
    log_scale,
    nth_line,
    null_line,
    panels,
)
from experiments.run_folder.files import where

_METHODS = {
    "full": line("full replacement", VERMILION, "s"),
    "pca": line("PCA", ORANGE, "^"),
    "fars": line("concept subspace", BLUE, "o"),
    "fars_held_out": line("the same, held out", SKY, "D"),
    "random": line("random", GREEN, "v"),
}
_ANSWER_METHODS = {
    "fars": line("subspace from the donor", BLUE, "o"),
    "donors_answer": line("the same patch, donor's own answer", PURPLE, "D"),
    "full": line("whole activation from the donor", VERMILION, "s"),
    "third": line("subspace from a third concept", ORANGE, "^"),
    "same": line("subspace from the target's concept", GREY, "<"),
    "equal_norm": line("random change of equal norm", GREEN, "v"),
}
_ABLATIONS = {
    "fars": _METHODS["fars"],
    "form": line("form subspace", VERMILION, "s"),
    "fars_mean": _METHODS["fars"],
    "form_mean": line("form subspace", VERMILION, "s"),
    "fars_held_out": _METHODS["fars_held_out"],
    "equal_variance": line("random, equal variance", GREEN, "v"),
}
_DONORS = {"same": ("donor of the same concept", SKY), "other": ("donor of another concept", GREY)}
_OVERLAP = "Top-10 overlap"


def _by_layer(summary: pd.DataFrame, **equal: object) -> pd.DataFrame:
    rows = where(summary, **equal)
    return rows[rows["layer"] != ALL].astype({"layer": int})


def _pairs(summary: pd.DataFrame) -> list[str]:
    return [pair for pair in summary["pair"].unique() if pair != ALL]


def _by_donor(axes: Axes, rows: pd.DataFrame, by: str, styles: dict[str, Style]) -> None:
    """Curves by layer, each with a dashed twin for donors of another concept."""
    curves(axes, where(rows, donor="same"), "layer", by, styles)
    if len(other := where(rows, donor="other")):
        dashed = {name: line(None, style["color"], dashes="--") for name, style in styles.items()}
        curves(axes, other.drop(columns="low"), "layer", by, dashed)
        axes.plot([], [], **line(_DONORS["other"][0], "black", dashes="--"))


def answers(summary: pd.DataFrame) -> Figure:
    """The gain in the wanted answer's probability, by layer, for each pair and kind of patch."""
    figure, pairs = facets(_by_layer(summary, metric="gain"), ["pair"], columns=3, sharey=True)
    for axes, rows in pairs:
        curves(axes, rows, "layer", "method", _ANSWER_METHODS)
        axes.axhline(0, color="black", lw=0.6)
        axes.set_xlabel("Layer")
    figure.axes[0].set_ylabel("Gain in probability")
    return figure


def patching(summary: pd.DataFrame) -> Figure:
    """Top-10 overlap and KL by layer, for each pair and method."""
    pairs, labels = _pairs(summary), {"overlap": _OVERLAP, "kl": "KL(clean ‖ patched), nats"}
    cells = [(metric, pair) for metric in labels for pair in pairs]
    figure, grid = panels(len(cells), len(pairs), sharey="row") if len(pairs) > 1 else panels(2)
    for axes, (metric, pair) in zip(grid, cells, strict=True):
        _by_donor(
            axes, _by_layer(summary, ending="own", pair=pair, metric=metric), "method", _METHODS
        )
        axes.set(xlabel="Layer", ylabel=labels[metric], title=pair)
        if metric == "overlap":
            axes.set_ylim(SHARE)
        else:
            log_scale(axes)
    return figure


def asymmetry(summary: pd.DataFrame) -> Figure:
    """Overlap after full replacement, for each pair and ending."""
    styles = {pair: nth_line(pair, index) for index, pair in enumerate(_pairs(summary))}
    figure, endings = facets(where(summary, method="full"), ["ending"])
    for axes, rows in endings:
        _by_donor(axes, _by_layer(rows, metric="overlap"), "pair", styles)
        for row in where(rows, metric="unpatched_overlap", donor="same", layer=ALL).itertuples():
            if row.pair in styles:
                axes.axhline(row.value, color=styles[row.pair]["color"], ls=":", lw=1)
        axes.set(xlabel="Layer", ylabel=_OVERLAP, ylim=SHARE, title=f"{axes.get_title()} ending")
    figure.axes[0].plot([], [], **null_line("unpatched source"))
    return figure


def four_ways(summary: pd.DataFrame) -> Figure:
    """Each patching method's overlap, averaged over pairs and layers."""
    figure, (axes,) = panels(1)
    rows = where(summary, pair=ALL, layer=ALL, metric="overlap", ending="own")
    methods = [name for name in _METHODS if name in set(rows["method"])]
    for shift, (donor, (label, colour)) in zip((-0.2, 0.2), _DONORS.items(), strict=True):
        if len(found := where(rows, donor=donor)):
            found, places = found.set_index("method").loc[methods], np.arange(len(methods)) + shift
            axes.bar(places, found["value"], 0.38, color=colour, label=label)
            axes.vlines(places, found["low"], found["high"], "black")
    axes.set_xticks(range(len(methods)), [fill(_METHODS[name]["label"], 12) for name in methods])
    axes.set(xlabel="What is patched", ylabel=_OVERLAP, ylim=(0, 1.03))
    return figure


def ablation(summary: pd.DataFrame) -> Figure:
    """KL by layer when a subspace is set to zero, or to its mean."""
    rows = _by_layer(summary[summary["method"].isin(_ABLATIONS)], metric="kl")
    rows["how"] = np.where(rows["method"].isin(["fars", "form"]), "Set to zero", "Set to the mean")
    figure, ways = facets(rows, ["how"])
    for axes, found in ways:
        curves(axes, found, "layer", "method", _ABLATIONS)
        axes.set(xlabel="Layer", ylabel="KL(clean ‖ ablated), nats")
        log_scale(axes)
    return figure
