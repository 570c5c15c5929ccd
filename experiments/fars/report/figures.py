"""The figures on the geometry of the activations. Each takes one model's rows, unless it compares
models."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.report.plotting import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PURPLE,
    VERMILION,
    curve,
    curves,
    facets,
    heat,
    line,
    nth_line,
    null_line,
    panels,
    with_band,
)
from experiments.run_folder.files import where

_METRICS = {"concept_rsa": "Concept RSA (ρ)", "probe": "Cross-form probe accuracy"}
_BASELINES = {"untrained": "Untrained weights", "ngram": "Spelling (character n-grams)"}
_MOST_MODELS = 7
_FITTED = line("fitted texts", VERMILION, "s")
_NEW_FORM = line("new instances and new form", GREEN, "^")
_UNTRAINED = line("untrained model", GREY, dashes="--")
_NGRAMS = line("character n-grams", ORANGE, dashes="-.")


def form_by_form(pairs: pd.DataFrame) -> Figure:
    """Held-out concept RSA between each two forms, for each model and beside the baselines."""
    models = list(pairs["model"].unique())[:_MOST_MODELS]
    shown = [(model, where(pairs, model=model, features="trained")) for model in models]
    for features, title in _BASELINES.items():
        rows = where(pairs, model=models[0], features=features)
        if len(rows) and (features == "ngram" or len(models) == 1):
            shown.append((title, rows))
    figure, grid = panels(len(shown), sharey=True)
    figure.set_figwidth(1.6 + 2.4 * min(len(shown), 4))
    forms = list(dict.fromkeys([*pairs["form"], *pairs["other_form"]]))
    for axes, (title, rows) in zip(grid, shown, strict=True):
        cells = rows.pivot_table("value", "form", "other_form").reindex(index=forms, columns=forms)
        image = heat(axes, cells, "Blues", 0, pairs["ceiling"].max(), scale=False)
        axes.set(title=title, xlabel="Compared with")
    grid[0].set_ylabel("Form left out of the fit")
    figure.colorbar(image, ax=grid, label=_METRICS["concept_rsa"], shrink=0.8)
    return figure


def geometry(rsa: pd.DataFrame, neurons: pd.DataFrame | None) -> Figure:
    """RSA against each model RDM, and the share of agnostic neurons, by layer."""
    figure, (left, right) = panels(2)
    for index, (name, rows) in enumerate(rsa.groupby("rdm", sort=False)):
        style = nth_line(f"{name.replace('_', ' ')} RDM", index)
        curve(left, rows, "layer", "rho", **style)
        left.axhline(rows["null_high"].max(), **null_line(None) | {"color": style["color"]})
    left.set(xlabel="Layer", ylabel="RSA (ρ)")
    if neurons is not None:
        styles = {
            "trained": line("neurons, trained", PURPLE, "v"),
            "untrained": line("neurons, untrained", GREY, dashes="--"),
        }
        curves(right, neurons, "layer", "features", styles, "agnostic_share")
        by_means = {"trained": line("neurons, from form means", PURPLE, dashes="-.")}
        curves(right, neurons, "layer", "features", by_means, "agnostic_share_of_means")
    right.axhline(0.1, **null_line())
    right.set(xlabel="Layer", ylabel="Share of agnostic neurons", ylim=(0, None))
    return figure


def _protocol_panel(axes: Axes, rows: pd.DataFrame, metric: str) -> None:
    paper = where(rows, protocol="paper", metric=metric)
    held = where(rows, protocol="held_out", metric=metric)
    new_form = where(rows, metric=f"new_form_{metric}")
    strictest = new_form if len(new_form) else held
    for found, column, style in (
        (paper, "value", _FITTED),
        (paper, "null", line("the same, labels shuffled", VERMILION, dashes="--")),
        (held, "value", line("new instances", BLUE, "o")),
        (new_form, "value", _NEW_FORM),
        (strictest, "untrained", _UNTRAINED),
        (strictest, "ngram", _NGRAMS),
        (strictest, "null_high", null_line("null (95% of its peak)")),
        (paper, "ceiling", line("ceiling", "black") | {"lw": 0.6}),
    ):
        curve(axes, found, "layer", column, **style)
    axes.set(xlabel="Layer", ylabel=_METRICS[metric])


def protocols(subspace: pd.DataFrame) -> Figure:
    """Concept RSA and probe accuracy by layer, under each protocol and beside the baselines."""
    figure, grid = panels(4, 2, sharey="row", sharex=True)
    figure.set_figwidth(7.5)
    cells = [(metric, space) for metric in _METRICS for space in ("full", "fars")]
    for axes, (metric, space) in zip(grid, cells, strict=True):
        _protocol_panel(axes, where(subspace, space=space), metric)
        axes.label_outer()
    grid[0].set_title("Full space")
    grid[1].set_title("Concept subspace")
    return figure


def cka(table: pd.DataFrame) -> Figure:
    figure, estimators = facets(table, ["estimator"], sharey=True)
    styles = {name: nth_line(name, index) for index, name in enumerate(table["dimension"].unique())}
    for axes, rows in estimators:
        curves(axes, rows, "layer", "dimension", styles, "cka")
        if rows["estimator"].iloc[0] == "debiased":
            axes.axhline(0, **null_line())
        axes.set(xlabel="Layer", ylabel="Linear CKA")
        axes.label_outer()
    return figure


def tsne(points: pd.DataFrame) -> Figure:
    titles = {
        ("full", "form"): "Full space, by form",
        ("fars", "form"): "Subspace, by form",
        ("fars", "concept"): "Subspace, by concept",
        ("fars_shuffled", "concept"): "Subspace of shuffled labels",
    }
    titles = {key: title for key, title in titles.items() if key[0] in set(points["space"])}
    figure, grid = panels(len(titles))
    figure.set_figheight(3.8)
    for axes, ((space, label), title) in zip(grid, titles.items(), strict=True):
        groups = where(points, space=space).groupby(label)
        for index, (name, rows) in enumerate(groups):
            shape = "X" if label == "form" else MARKERS[index // len(COLOURS) % len(MARKERS)]
            colour = COLOURS[index % len(COLOURS)]
            # Past this the styles repeat. A leading underscore would hide a label from the legend.
            key = f" {name}" if len(groups) <= len(COLOURS) * len(MARKERS) else None
            axes.scatter(rows["x"], rows["y"], s=14, lw=0, color=colour, marker=shape, label=key)
        axes.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    return figure


def rank_sweep(table: pd.DataFrame) -> Figure:
    figure, (rsa, variance) = panels(2)
    curves(rsa, table, "k", "protocol", {"paper": _FITTED, "held_out": _NEW_FORM})
    curves(variance, table, "k", "protocol", {"paper": _FITTED}, "explained")
    rsa.axhline(0, **null_line())
    rsa.set(xlabel="Dimensions k", ylabel=_METRICS["concept_rsa"])
    variance.set(xlabel="Dimensions k", ylabel="Share of centroid variance", ylim=(0, 1.03))
    return figure


def leave_out(table: pd.DataFrame) -> Figure:
    """Scores on concepts left out of the fit, by how many were left out."""
    styles = {
        "paper fars trained": _FITTED,
        "held_out fars trained": line("across instances", BLUE, "o"),
        "held_out random trained": line("random subspace", GREEN, "v"),
        "held_out fars untrained": _UNTRAINED | {"marker": "."},
        "held_out fars ngram": _NGRAMS | {"marker": "."},
    }
    table = table.assign(series=table["protocol"] + " " + table["space"] + " " + table["features"])
    scores = table.groupby(["metric", "series", "left_out"])["value"].agg(["mean", "std"])
    rows, counts = with_band(scores.reset_index(), "mean", "std"), np.unique(table["left_out"])
    figure, grid = panels(2)
    for axes, (metric, name) in zip(grid, _METRICS.items(), strict=True):
        curves(axes, where(rows, metric=metric), "left_out", "series", styles)
        axes.plot(counts, (metric == "probe") / counts, **null_line("chance"))
        axes.set(xlabel="Concepts left out, K", ylabel=name, xticks=counts)
    return figure


def across_models(subspace: pd.DataFrame, neurons: pd.DataFrame) -> Figure:
    """Each model's full-space scores by relative depth."""
    figure, grid = panels(3)
    full = where(subspace, protocol="paper", space="full")
    for index, (model, rows) in enumerate(full.groupby("model", sort=False)):
        shares = where(neurons, model=model, features="trained")
        series = [where(rows, metric=metric) for metric in _METRICS]
        series.append(shares.assign(value=shares["agnostic_share"], null=0.1))
        for axes, by_layer in zip(grid, series, strict=True):
            by_depth = by_layer.assign(depth=(by_layer["layer"] + 1) / (rows["layer"].max() + 1))
            curve(axes, by_depth, "depth", **nth_line(model, index))
            curve(axes, by_depth, "depth", "null", **null_line())
    for axes, label in zip(grid, [*_METRICS.values(), "Share of agnostic neurons"], strict=True):
        axes.set(xlabel="Relative depth", ylabel=label)
    return figure
