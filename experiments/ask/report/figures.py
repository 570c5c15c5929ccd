"""The figures of `ask`. Each takes the tables of one run."""

from matplotlib.figure import Figure

from experiments.report import plotting
from experiments.report.page import Tables
from experiments.report.plotting import Style, curve, heat, panels, shared_legend
from experiments.run_folder.files import where

_ACCURACIES: dict[str, Style] = {
    "probe": {"color": plotting.BLUE, "marker": "o", "label": "probe"},
    "untrained": {"color": plotting.GREY, "ls": "--", "label": "probe of an untrained model"},
}
_EFFECTS: dict[str, Style] = {
    "whole": {"color": "black", "label": "whole vector"},
    "subspace": {"color": plotting.BLUE, "label": "label's subspace"},
    "shift": {"color": plotting.VERMILION, "marker": "o", "label": "shift by the label alone"},
    "learned": {"color": plotting.PURPLE, "ls": "--", "label": "learned subspace"},
    "erased": {"color": plotting.ORANGE, "marker": "^", "label": "subspace erased"},
    "random": {"color": plotting.GREEN, "ls": ":", "label": "random change of equal norm"},
    "same_label": {"color": plotting.SKY, "ls": "-.", "label": "source of the same label"},
}
_MOST_COLUMNS = 4


def _position_names(tables: Tables) -> dict[str, str]:
    return {
        row.position: f"{row.position} “{row.token.strip()}”" if row.token.strip() else row.position
        for row in tables["positions"].itertuples()
    }


def site_map(tables: Tables, part: str) -> Figure:
    """Where the label can be read, above where swapping it works. For heads, each layer's best."""
    sites, names = where(tables["sites"], part=part), _position_names(tables)
    chance = tables["examples"]["chance"].iloc[0]
    maps = [
        (
            "probe",
            "Where it can be read (probe accuracy)",
            "Blues",
            chance,
        ),
        ("shift", "Where a shift works (1 is a reversal)", "RdBu_r", -1),
    ]
    maps = [described for described in maps if described[0] in set(sites["measure"])]
    figure, grid = panels(1, len(maps), sharex=True)
    figure.set_size_inches(8, 0.4 + len(maps) * (0.5 + 0.3 * max(2, sites["position"].nunique())))
    for axes, (measure, title, colours, low) in zip(grid, maps, strict=True):
        values = where(sites, measure=measure).pivot_table(
            "value", "position", "layer", aggfunc="max", sort=False
        )
        values = values.reindex(columns=sorted(set(sites["layer"]))).rename(index=names)
        heat(axes, values, colours, low, 1)
        axes.set_title(title, loc="left")
    grid[-1].set_xlabel("Layer")
    return figure


def head_map(tables: Tables, position: str) -> Figure:
    """The effect of swapping each whole head, or without swaps, its probe."""
    sites = where(tables["sites"], part="head", position=position)
    measure = "whole" if "whole" in set(sites["measure"]) else "probe"
    values = (
        where(sites, measure=measure).astype({"head": int}).pivot_table("value", "head", "layer")
    )
    figure, (axes,) = panels(1)
    figure.set_size_inches(8, 1 + 0.24 * len(values))
    if measure == "whole":
        reach = max(values.abs().to_numpy().max(), 0.01)
        heat(axes, values, "RdBu_r", -reach, reach)
    else:
        heat(axes, values, "Blues", tables["examples"]["chance"].iloc[0], 1)
    axes.set(xlabel="Layer", ylabel="Head")
    return figure


def curves(tables: Tables, part: str, *, effects: bool) -> Figure:
    """A panel for each position, with the probes or else the swaps beside their controls."""
    styles, names = _EFFECTS if effects else _ACCURACIES, _position_names(tables)
    sites = where(tables["sites"], part=part)
    positions = list(sites[sites["measure"].isin(styles)].groupby("position", sort=False))
    columns = min(len(positions), _MOST_COLUMNS)
    figure, grid = panels(columns, -(-len(positions) // columns), sharey=True)
    for spare in grid[len(positions) :]:
        spare.remove()
    for axes, (position, rows) in zip(grid, positions, strict=False):
        for measure, style in styles.items():
            curve(axes, where(rows, measure=measure), "layer", **{"marker": "."} | style)
        baseline = 0 if effects else tables["examples"]["chance"].iloc[0]
        axes.axhline(baseline, color="black", lw=0.5, label=None if effects else "chance")
        axes.set(title=names[position], xlabel="Layer")
    grid[0].set_ylabel("Effect" if effects else "Balanced accuracy")
    return shared_legend(figure, grid[: len(positions)], columns=3)
