"""The figures of the FARS study. Each takes the tables of one model, unless it compares models."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.fars.causal.summary import ALL
from experiments.report.page import Tables
from experiments.report.plotting import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    Style,
    curve,
    log_scale,
    panels,
    series_style,
    shared_legend,
)
from experiments.run_folder.files import where

_METRICS = {"concept_rsa": "Concept RSA (ρ)", "probe": "Cross-form probe accuracy"}
_METHODS: dict[str, Style] = {
    "full": {"label": "full replacement", "color": VERMILION, "marker": "s"},
    "pca": {"label": "PCA", "color": ORANGE, "marker": "^"},
    "fars": {"label": "concept subspace", "color": BLUE, "marker": "o"},
    "fars_held_out": {"label": "the same, held out", "color": SKY, "marker": "D"},
    "random": {"label": "random", "color": GREEN, "marker": "v"},
}
_DONORS: dict[str, Style] = {
    "same": {"label": "donor of the same concept", "color": SKY},
    "other": {"label": "donor of another concept", "color": GREY},
}
_NULL: Style = {"color": "black", "ls": ":", "lw": 1}
_OTHER_DONOR: Style = {"ls": "--", "lw": 1, "marker": None}


def _by_layer(summary: pd.DataFrame, **equal: object) -> pd.DataFrame:
    rows = where(summary, **equal)
    return rows[rows["layer"] != ALL].astype({"layer": int})


def geometry(tables: Tables) -> Figure:
    """RSA against each model RDM, and the share of agnostic neurons, by layer."""
    figure, (rsa, neurons) = panels(2)
    for index, (name, rows) in enumerate(tables["rsa"].groupby("rdm", sort=False)):
        curve(
            rsa, rows, "layer", "rho", label=f"{name.replace('_', ' ')} RDM", **series_style(index)
        )
        rsa.axhline(rows["null_high"].max(), **_NULL | {"color": series_style(index)["color"]})
    rsa.set(xlabel="Layer", ylabel="RSA (ρ)")
    shares = tables.get("neurons", pd.DataFrame(columns=["features"]))
    for features, rows in shares.groupby("features", sort=False):
        style = (
            {"color": PURPLE, "marker": "v"}
            if features == "trained"
            else {"color": GREY, "ls": "--"}
        )
        curve(neurons, rows, "layer", "agnostic_share", label=f"neurons, {features}", **style)
        if features == "trained":
            by_means = {"label": "the same, from form means", "color": PURPLE, "ls": "-."}
            curve(neurons, rows, "layer", "agnostic_share_of_means", **by_means)
    neurons.axhline(0.1, label="null", **_NULL)
    neurons.set(xlabel="Layer", ylabel="Share of agnostic neurons", ylim=(0, None))
    return shared_legend(figure, [rsa, neurons], columns=3)


def _protocol_panel(axes: Axes, rows: pd.DataFrame, metric: str) -> None:
    paper = where(rows, protocol="paper", metric=metric)
    curve(axes, paper, "layer", label="fitted texts", color=VERMILION, marker="s")
    curve(
        axes,
        paper,
        "layer",
        "null",
        label="the same, labels shuffled",
        color=VERMILION,
        ls="--",
        lw=1,
    )
    held = where(rows, protocol="held_out", metric=metric)
    strictest = where(rows, metric=f"new_form_{metric}")
    curve(axes, held, "layer", label="new instances", color=BLUE, marker="o")
    curve(axes, strictest, "layer", label="new instances and new form", color=GREEN, marker="^")
    last = strictest if len(strictest) else held
    curve(axes, last, "layer", "untrained", label="untrained model", color=GREY, ls="--")
    curve(axes, last, "layer", "ngram", label="character n-grams", color=ORANGE, ls="-.")
    curve(axes, last, "layer", "null_high", label="null (95% of its peak)", **_NULL)
    curve(axes, paper, "layer", "ceiling", label="ceiling", color="black", lw=0.6)
    axes.set(xlabel="Layer", ylabel=_METRICS[metric])


def protocols(tables: Tables) -> Figure:
    """Concept RSA and probe accuracy by layer, under each protocol and beside the baselines."""
    figure, axes = panels(2, 2, sharey="row", sharex=True)
    figure.set_figwidth(7.5)
    cells = [(metric, space) for metric in _METRICS for space in ("full", "fars")]
    for panel, (metric, space) in zip(axes, cells, strict=True):
        _protocol_panel(panel, where(tables["subspace"], space=space), metric)
        panel.label_outer()
    axes[0].set_title("Full space")
    axes[1].set_title("Concept subspace")
    return shared_legend(figure, axes[1:], columns=3)


def cka(tables: Tables) -> Figure:
    estimators = list(tables["cka"].groupby("estimator", sort=False))
    figure, axes = panels(len(estimators), sharey=True)
    for panel, (estimator, estimates) in zip(axes, estimators, strict=True):
        for index, (dimension, rows) in enumerate(estimates.groupby("dimension", sort=False)):
            means = rows.groupby("layer")["cka"].mean().reset_index()
            curve(panel, means, "layer", "cka", label=dimension, **series_style(index))
        if estimator == "debiased":
            panel.axhline(0, label="null", **_NULL)
        panel.set(xlabel="Layer", ylabel="Linear CKA", title=estimator.capitalize())
        panel.label_outer()
    return shared_legend(figure, axes)


def tsne(tables: Tables) -> Figure:
    titles = {
        ("full", "form"): "Full space, by form",
        ("fars", "form"): "Subspace, by form",
        ("fars", "concept"): "Subspace, by concept",
        ("fars_shuffled", "concept"): "Subspace of shuffled labels",
    }
    titles = {key: title for key, title in titles.items() if key[0] in set(tables["tsne"]["space"])}
    figure, axes = panels(len(titles))
    figure.set_figheight(4.2)
    for panel, ((space, label), title) in zip(axes, titles.items(), strict=True):
        groups = where(tables["tsne"], space=space).groupby(label)
        for index, (name, rows) in enumerate(groups):
            shape = "X" if label == "form" else MARKERS[index // len(COLOURS) % len(MARKERS)]
            colour = COLOURS[index % len(COLOURS)]
            # Past this the styles repeat. A leading underscore would hide a label from the legend.
            key = f" {name}" if len(groups) <= len(COLOURS) * len(MARKERS) else None
            panel.scatter(rows["x"], rows["y"], s=14, lw=0, color=colour, marker=shape, label=key)
        panel.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    return shared_legend(figure, axes, columns=6)


def rank_sweep(tables: Tables) -> Figure:
    figure, (rsa, variance) = panels(2)
    paper = where(tables["rank_sweep"], protocol="paper")
    held = where(tables["rank_sweep"], protocol="held_out")
    curve(rsa, paper, "k", label="fitted texts", color=VERMILION, marker="s")
    curve(rsa, held, "k", label="new instances and new form", color=GREEN, marker="^")
    rsa.axhline(0, label="null", **_NULL)
    curve(variance, paper, "k", "explained", color=VERMILION, marker="s")
    rsa.set(xlabel="Dimensions k", ylabel=_METRICS["concept_rsa"])
    variance.set(xlabel="Dimensions k", ylabel="Share of centroid variance", ylim=(0, 1.03))
    return shared_legend(figure, [rsa])


def leave_out(tables: Tables) -> Figure:
    """Scores on concepts left out of the fit, by how many were left out."""
    series = {
        "fitted texts": ("paper", "fars", "trained", VERMILION),
        "across instances": ("held_out", "fars", "trained", BLUE),
        "random subspace": ("held_out", "random", "trained", GREEN),
        "untrained model": ("held_out", "fars", "untrained", GREY),
        "character n-grams": ("held_out", "fars", "ngram", ORANGE),
    }
    figure, axes = panels(2)
    counts = np.unique(tables["leave_out"]["left_out"])
    for panel, (metric, name) in zip(axes, _METRICS.items(), strict=True):
        for index, (label, (protocol, space, features, colour)) in enumerate(series.items()):
            rows = where(
                tables["leave_out"],
                metric=metric,
                protocol=protocol,
                space=space,
                features=features,
            )
            if len(rows):
                scores = rows.groupby("left_out")["value"]
                dodge = 0.12 * (index - 2)
                style: Style = {
                    "label": label,
                    "color": colour,
                    "marker": MARKERS[index],
                    "elinewidth": 0.7,
                }
                panel.errorbar(scores.mean().index + dodge, scores.mean(), scores.std(), **style)
        chance = 1 / counts if metric == "probe" else np.zeros(len(counts))
        panel.plot(counts, chance, label="chance", **_NULL)
        panel.set(xlabel="Concepts left out, K", ylabel=name, xticks=counts)
    return shared_legend(figure, axes, columns=3)


def _pairs(summary: pd.DataFrame) -> list[str]:
    return [pair for pair in summary["pair"].unique() if pair != ALL]


def patching(tables: Tables) -> Figure:
    """Top-10 overlap and KL by layer, for each pair and method."""
    summary = where(tables["patch_summary"], ending="own")
    pairs = _pairs(summary)
    labels = {"overlap": "Top-10 overlap", "kl": "KL(clean ‖ patched), nats"}
    cells = [(metric, pair) for metric in labels for pair in pairs]
    figure, axes = panels(len(pairs), 2, sharey="row") if len(pairs) > 1 else panels(2)
    for panel, (metric, pair) in zip(axes, cells, strict=True):
        for method, style in _METHODS.items():
            rows = _by_layer(summary, pair=pair, method=method, metric=metric)
            curve(panel, where(rows, donor="same"), "layer", **style)
            other = where(rows, donor="other").drop(columns="low")
            curve(panel, other, "layer", color=style["color"], **_OTHER_DONOR)
        panel.set(xlabel="Layer", ylabel=labels[metric], title=pair)
        if metric == "overlap":
            panel.set_ylim(0, 1.03)
        else:
            log_scale(panel)
    if "other" in set(summary["donor"]):
        axes[0].plot([], [], color="black", label="donor of another concept", **_OTHER_DONOR)
    return shared_legend(figure, axes, columns=3 if len(pairs) < 3 else 6)


def _ratio_panel(axes: Axes, overall: pd.DataFrame) -> None:
    overlap = overall.pivot_table("value", "ending", ["donor", "pair"])
    for shift, (donor, style) in zip((-0.2, 0.2), _DONORS.items(), strict=True):
        if {(donor, "en-math"), (donor, "en-code")} <= set(overlap):
            ratio = overlap[donor, "en-math"] / overlap[donor, "en-code"].replace(0, np.nan)
            axes.bar(np.arange(len(ratio)) + shift, ratio, 0.38, **style)
    axes.axhline(1, color="black", lw=0.6)
    axes.set_xticks(range(len(overlap)), overlap.index)
    axes.set(xlabel="Ending", ylabel="Overlap, en-math ÷ en-code")


def asymmetry(tables: Tables) -> Figure:
    """Overlap after full replacement for each pair, and the ratio of en-math to en-code."""
    full = where(tables["patch_summary"], method="full")
    endings = list(where(full, donor="same").groupby("ending"))
    pairs = _pairs(full)
    has_ratio = {"en-math", "en-code"} <= set(pairs)
    figure, axes = panels(len(endings) + 1 if has_ratio else len(endings))
    for panel, (ending, ending_rows) in zip(axes, endings, strict=False):
        for index, pair in enumerate(pairs):
            style = series_style(index)
            overlap = _by_layer(ending_rows, pair=pair, metric="overlap")
            curve(panel, overlap, "layer", label=pair, **style)
            unpatched = where(ending_rows, pair=pair, metric="unpatched_overlap", layer=ALL)
            for level in unpatched["value"]:
                panel.axhline(level, color=style["color"], ls=":", lw=1)
        if len(pairs) > 1:
            mean = _by_layer(ending_rows, pair=ALL, metric="overlap")
            curve(panel, mean, "layer", label="mean of the pairs", color="black")
        title = f"{ending.capitalize()} ending"
        panel.set(xlabel="Layer", ylabel="Top-10 overlap", ylim=(0, 1.03), title=title)
    axes[0].plot([], [], label="unpatched source", **_NULL)
    if has_ratio:
        _ratio_panel(axes[-1], where(full, layer=ALL, metric="overlap"))
    return shared_legend(figure, axes, columns=len(axes) + 1)


def four_ways(tables: Tables) -> Figure:
    """Each patching method's overlap, averaged over pairs and layers."""
    figure, (axes,) = panels(1)
    summary = where(tables["patch_summary"], pair=ALL, layer=ALL, metric="overlap", ending="own")
    methods = [name for name in _METHODS if name in set(summary["method"])]
    for shift, (donor, style) in zip((-0.2, 0.2), _DONORS.items(), strict=True):
        rows = where(summary, donor=donor).set_index("method")
        if len(rows):
            rows = rows.loc[methods]
            errors = [rows["value"] - rows["low"], rows["high"] - rows["value"]]
            axes.bar(np.arange(len(methods)) + shift, rows["value"], 0.38, yerr=errors, **style)
    axes.set_xticks(range(len(methods)), [_METHODS[name]["label"] for name in methods], size=8)
    axes.set(xlabel="What is patched", ylabel="Top-10 overlap", ylim=(0, 1.03))
    return shared_legend(figure, [axes])


def ablation(tables: Tables) -> Figure:
    """KL by layer when a subspace is set to zero, or to its mean."""
    groups = {
        "Set to zero": {
            "fars": ("concept subspace", BLUE, "o"),
            "form": ("form subspace", VERMILION, "s"),
        },
        "Set to the mean": {
            "fars_mean": ("concept subspace", BLUE, "o"),
            "form_mean": ("form subspace", VERMILION, "s"),
            "fars_held_out": ("the same, held out", SKY, "D"),
            "equal_variance": ("random, equal variance", GREEN, "v"),
        },
    }
    summary = where(tables["ablation_summary"], metric="kl")
    groups = {
        title: methods for title, methods in groups.items() if summary["method"].isin(methods).any()
    }
    figure, axes = panels(len(groups))
    for panel, (title, methods) in zip(axes, groups.items(), strict=True):
        for method, (label, colour, marker) in methods.items():
            curve(
                panel,
                _by_layer(summary, method=method),
                "layer",
                label=label,
                color=colour,
                marker=marker,
            )
        panel.set(xlabel="Layer", ylabel="KL(clean ‖ ablated), nats", title=title)
        log_scale(panel)
    return shared_legend(figure, axes)


def across_models(tables: Tables) -> Figure:
    """Each model's full-space scores by relative depth."""
    figure, axes = panels(3)
    full = where(tables["subspace"], protocol="paper", space="full")
    for index, (model, rows) in enumerate(full.groupby("model", sort=False)):
        neurons = where(tables["neurons"], model=model, features="trained")
        series = [where(rows, metric=metric) for metric in _METRICS]
        series.append(neurons.assign(value=neurons["agnostic_share"]))
        for panel, by_layer in zip(axes, series, strict=True):
            by_depth = by_layer.assign(depth=(by_layer["layer"] + 1) / (rows["layer"].max() + 1))
            curve(panel, by_depth, "depth", label=model, **series_style(index))
            curve(panel, by_depth, "depth", "null", label="null", **_NULL)
    axes[2].axhline(0.1, **_NULL)
    for panel, label in zip(axes, [*_METRICS.values(), "Share of agnostic neurons"], strict=True):
        panel.set(xlabel="Relative depth", ylabel=label)
    return shared_legend(figure, axes, columns=3)


def alignment(tables: Tables) -> Figure:
    """CCA and centroid RSA for each pair of models."""
    series = {
        "fitted texts": ("paper", "trained", "value", VERMILION),
        "the same, labels shuffled": ("paper", "trained", "null", ORANGE),
        "held out": ("held_out", "trained", "value", BLUE),
        "held out, untrained models": ("held_out", "untrained", "value", GREY),
    }
    figure, axes = panels(2, sharey=True)
    metrics = {"cca": "Mean CCA", "centroid_rsa": "Centroid RSA (ρ)"}
    for panel, (metric, name) in zip(axes, metrics.items(), strict=True):
        for index, (label, (protocol, features, column, colour)) in enumerate(series.items()):
            rows = where(tables["alignment"], metric=metric, protocol=protocol, features=features)
            if rows[column].notna().any():
                errors = np.abs(rows[["low", "high"]].T - rows["value"])
                places = np.arange(len(rows)) + 0.15 * (index - 1.5)
                panel.errorbar(
                    rows[column],
                    places,
                    xerr=errors,
                    fmt=MARKERS[index],
                    ms=5,
                    color=colour,
                    label=label,
                )
        held_out = where(
            tables["alignment"], metric=metric, protocol="held_out", features="trained"
        )
        if len(held_out):
            places = np.arange(len(held_out)) + 0.15 * 0.5
            label = "held out, a model against its copy"
            panel.plot(held_out["ceiling"], places, "|", ms=10, color="black", label=label)
        panel.axvline(0, label="held-out null", **_NULL)
        panel.set(xlabel=name, xlim=(min(-0.05, panel.get_xlim()[0]), 1.03))
    pairs = where(tables["alignment"], metric="cca", protocol="paper")
    axes[0].set_yticks(range(len(pairs)), pairs["model"] + "\n" + pairs["other_model"])
    axes[0].set_ylim(len(pairs) - 0.5, -0.5)
    figure.set_size_inches(8, 1.8 + 0.7 * len(pairs))
    return shared_legend(figure, axes, columns=3)
