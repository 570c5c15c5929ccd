"""The figures of the RASP-L study. Each takes one task's rows, with one seed or several."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.method.verdicts import near_width
from experiments.rasp.report.views import by_seed, draw_means
from experiments.report import plotting
from experiments.report.plotting import Style, curve, log_scale, panels, shared_legend
from experiments.run_folder.files import where
from stats.edits import EMBEDDING
from stats.lookup import LOOKUPS

_SHARE = (-0.04, 1.04)
_METHODS: dict[str, Style] = {
    "intact": {"color": "black", "label": "nothing erased"},
    "probe": {
        "color": plotting.VERMILION,
        "marker": "o",
        "label": "probe (the paper's projection)",
    },
    "random": {"color": plotting.BLUE, "marker": "s", "label": "random ± SEM"},
    "centred": {"color": plotting.ORANGE, "marker": "^", "ls": "--", "label": "probe, mean kept"},
    "variance_matched": {
        "color": plotting.SKY,
        "marker": "v",
        "ls": "--",
        "label": "equal variance, mean kept ± SEM",
    },
    "leace": {"color": plotting.GREEN, "marker": "D", "ls": ":", "label": "LEACE"},
}

_SWAPS: dict[str, Style] = {
    "random": _METHODS["random"] | {"label": "random"},
    "untrained": {"color": plotting.PURPLE, "marker": "v", "label": "untrained model"},
    "wrong_source": {
        "color": plotting.ORANGE,
        "marker": "^",
        "ls": "--",
        "label": "wrong source",
    },
    "probe": _METHODS["probe"] | {"label": "probe"},
    "means": {"color": plotting.SKY, "marker": "P", "label": "mean differences"},
    "learned": {"color": plotting.GREEN, "marker": "D", "label": "learned"},
}


def _mark_training_length(axes: Axes, rows: pd.DataFrame) -> None:
    longest = rows["train_length"].max()
    label = "longest in the probes' fit" if "model" in rows else "longest in training"
    axes.axvline(longest, color=plotting.GREY, ls="--", lw=0.8, label=label)


def _grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    figure, axes = panels(columns, -(-count // columns))
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def exact_match(scores: pd.DataFrame) -> Figure:
    """Exact match by sequence length, with a line for each seed."""
    figure, grid = _grid(scores["task"].nunique())
    for axes, (task, task_rows) in zip(grid, scores.groupby("task", sort=False), strict=True):
        for index, rows in enumerate(by_seed(task_rows)):
            seed = f"seed {rows['seed'].iloc[0]}" if "seed" in rows else "exact match"
            axes.errorbar(
                rows["length"],
                rows["exact_match"],
                rows["standard_error"],
                **plotting.series_style(index),
                markersize=2,
                linewidth=1,
                elinewidth=0.5,
                label=f"{seed} ± standard error",
            )
        _mark_training_length(axes, task_rows)
        axes.set(xlabel="Sequence length (tokens)", ylabel="Exact match", ylim=_SHARE, title=task)
    return shared_legend(figure, grid)


def loss(losses: pd.DataFrame) -> Figure:
    """Training loss by step, averaged in bins."""
    figure, grid = _grid(losses["task"].nunique())
    for axes, (task, task_rows) in zip(grid, losses.groupby("task", sort=False), strict=True):
        for index, rows in enumerate(by_seed(task_rows)):
            bins = (rows["step"] - 1) // max(1, len(rows) // 200)
            means = rows.groupby(bins)[["step", "loss"]].mean()
            axes.plot(means["step"], means["loss"], color=plotting.series_style(index)["color"])
        axes.set(xlabel="Step", ylabel="Cross-entropy on the output (nats)", title=task)
        log_scale(axes)
    return figure


def probes(table: pd.DataFrame) -> Figure:
    """Probe accuracy by layer for each variable, beside the baselines."""
    variables = table.groupby(["task", "variable"], sort=False)
    figure, grid = _grid(len(variables))
    for axes, ((task, variable), variable_rows) in zip(grid, variables, strict=True):
        groups = variable_rows.groupby(["condition", "layer"])
        means = groups[["accuracy", "longer_accuracy"]].mean()
        lookup = variable_rows.groupby("condition")["accuracy"].mean().filter(LOOKUPS).max()
        axes.axhline(lookup, color=plotting.ORANGE, lw=4, alpha=0.5, label="best lookup")
        majority = means.loc["majority", "accuracy"].max()
        axes.axhline(majority, color=plotting.GREY, ls="--", lw=1, label="majority class")
        for condition, column, label, colour, marker, line in (
            ("shuffled", "accuracy", "shuffled labels", plotting.PURPLE, "v", "-"),
            ("untrained", "accuracy", "untrained model", plotting.VERMILION, "s", "-"),
            ("trained", "longer_accuracy", "trained, longer sequences", plotting.SKY, "^", ":"),
            ("trained", "accuracy", "trained model", plotting.BLUE, "o", "-"),
        ):
            rows = means.loc[condition].reset_index()
            curve(axes, rows, "layer", column, color=colour, marker=marker, ls=line, label=label)
        layers = sorted(set(variable_rows["layer"]))
        axes.set_xticks(layers, ["embedding", *map(str, layers[1:])])
        axes.set(xlabel="Layer", ylabel="Accuracy", ylim=_SHARE, title=f"{task}: {variable}")
    return shared_legend(figure, grid, columns=3)


def probes_by_position(table: pd.DataFrame) -> Figure:
    """Each layer's probe accuracy along the prompt and along the output."""
    variables = table.groupby(["task", "variable", "side"], sort=False)
    figure, grid = _grid(len(variables))
    layers = sorted(set(table["layer"]))
    for axes, ((task, variable, side), rows) in zip(grid, variables, strict=True):
        for layer, layer_rows in rows.groupby("layer"):
            means = layer_rows.groupby("index", as_index=False)["accuracy"].mean()
            label = "embedding" if layer == EMBEDDING else f"layer {layer}"
            style = plotting.series_style(layers.index(layer))
            curve(axes, means, "index", "accuracy", **style, label=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        along = "Position in the prompt" if side == "prompt" else "Output step"
        axes.set(xlabel=along, ylabel="Accuracy", ylim=_SHARE, title=f"{task}: {variable}")
    return shared_legend(figure, grid, columns=4)


def probes_by_step(probes: pd.DataFrame, scores: pd.DataFrame) -> Figure:
    """Each block's probe accuracy over training, beside exact match."""
    variables = probes.groupby(["task", "variable"], sort=False)
    figure, grid = _grid(len(variables))
    for axes, ((task, variable), rows) in zip(grid, variables, strict=True):
        lookup = rows["best_lookup"].mean()
        axes.axhline(lookup, color=plotting.GREY, lw=4, alpha=0.3, label="best lookup")
        by_step = where(scores, task=task).groupby("step", as_index=False)
        means = by_step[["exact_match", "longer_exact_match"]].mean()
        curve(axes, means, "step", "exact_match", color="black", label="exact match")
        longer = {"color": "black", "ls": ":", "label": "exact match, longer"}
        curve(axes, means, "step", "longer_exact_match", **longer)
        for layer, layer_rows in rows.groupby("layer"):
            means = layer_rows.groupby("step", as_index=False)["accuracy"].mean()
            style = plotting.series_style(layer)
            curve(axes, means, "step", "accuracy", **style, label=f"probe, layer {layer}")
        axes.locator_params(axis="x", nbins=4)
        axes.set(xlabel="Step", ylabel="Accuracy", ylim=_SHARE, title=f"{task}: {variable}")
    return shared_legend(figure, grid, columns=3)


def _sites(erasure: pd.DataFrame) -> tuple[Figure, list[Axes], Iterator[tuple[Axes, pd.DataFrame]]]:
    """A row of panels for each variable, and a column for each layer."""
    variables = erasure["variable"].unique()
    layers = sorted(set(erasure["layer"]))
    figure, grid = panels(len(layers), len(variables))
    sites = [(variable, layer) for variable in variables for layer in layers]
    for axes, (variable, layer) in zip(grid, sites, strict=True):
        axes.set(title=f"{variable}, layer {layer}", ylabel="Exact match", ylim=_SHARE)
    parts = (where(erasure, variable=variable, layer=layer) for variable, layer in sites)
    return figure, grid, zip(grid, parts, strict=True)


def _method_curves(axes: Axes, rows: pd.DataFrame, x: str) -> None:
    means = draw_means(rows, ["method", x])
    means = means.assign(low=means["value"] - means["sem"], high=means["value"] + means["sem"])
    for method, style in _METHODS.items():
        curve(axes, where(means, method=method), x, **style)


def erasure_by_length(erasure: pd.DataFrame) -> Figure:
    """Exact match by sequence length after each method erases the whole subspace."""
    figure, grid, sites = _sites(where(erasure, whole=True))
    for axes, rows in sites:
        _method_curves(axes, rows, "length")
        _mark_training_length(axes, rows)
        rank = rows["rank"][rows["method"] != "leace"].max()
        width = rows["width"].max()
        warning = ": tells nothing" if near_width(rank, width) else ""
        axes.set_title(f"{axes.get_title()}\nrank {rank} of {width}{warning}")
        axes.set_xlabel("Sequence length (tokens)")
    return shared_legend(figure, grid, columns=3)


def _rank_axis(axes: Axes, highest: int) -> None:
    axes.set_xscale("log", base=2)
    ticks = [2**power for power in range(0, int(highest).bit_length(), 1 if highest < 256 else 2)]
    axes.set_xticks(ticks, map(str, ticks))


def rank_sweep(erasure: pd.DataFrame) -> Figure:
    """Exact match by the rank erased."""
    figure, grid, sites = _sites(erasure)
    for axes, rows in sites:
        intact = rows["method"] == "intact"
        width = rows["width"].max()
        axes.axhline(rows["exact_match"][intact].mean(), **_METHODS["intact"])
        _method_curves(axes, rows[~intact], "rank")
        near = next(rank for rank in range(width + 1) if near_width(rank, width))
        axes.axvspan(
            near, 1.2 * width, color=plotting.GREY, alpha=0.15, lw=0, label="tells nothing"
        )
        _rank_axis(axes, width)
        axes.set(xlabel="Rank erased", xlim=(0.8, 1.2 * width))
    return shared_legend(figure, grid, columns=3)


def interchange(table: pd.DataFrame) -> Figure:
    """Agreement with the program by the rank swapped."""
    figure, grid, sites = _sites(table)
    for axes, rows in sites:
        if rows.empty:
            continue
        means = (
            rows.groupby(["condition", "rank"])[["accuracy", "longer_accuracy"]]
            .mean()
            .reset_index()
        )
        whole = where(means, condition="whole")
        learned = where(means, condition="learned")
        axes.axhline(whole["accuracy"].mean(), color="black", lw=1, label="whole layer")
        for condition, style in _SWAPS.items():
            curve(axes, where(means, condition=condition), "rank", "accuracy", **style)
        longer = {"ls": ":", "mfc": "white", "label": "learned, longer"}
        curve(axes, learned, "rank", "longer_accuracy", **_SWAPS["learned"] | longer)
        _rank_axis(axes, where(means, condition="random")["rank"].max())
        axes.set(xlabel="Rank swapped", ylabel="Agreement")
    return shared_legend(figure, grid, columns=3)
