"""The figures of `ask`. Each takes the tables of one run."""

import numpy as np
from matplotlib.figure import Figure

from experiments.ask.report.shape import score_name
from experiments.report.page import Tables
from experiments.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    curves,
    facets,
    heat,
    line,
    panels,
)
from experiments.report.wording import capitalised
from experiments.run_folder.files import where

_ACCURACIES = {
    "probe": line("probe", BLUE, "o"),
    "untrained": line("probe of an untrained model", GREY, ".", "--"),
}
_EFFECTS = {
    "whole": line("whole vector", "black", "."),
    "subspace": line("label's subspace", BLUE, "."),
    "shift": line("shift by the label alone", VERMILION, "o"),
    "learned": line("learned subspace", PURPLE, ".", "--"),
    "erased": line("subspace erased", ORANGE, "^"),
    "random": line("random change of equal norm", GREEN, ".", ":"),
    "same_label": line("source of the same label", SKY, ".", "-."),
}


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
        ("probe", f"Where it can be read ({score_name(tables)})", "Blues", chance),
        ("shift", "Where a shift works (1 is a reversal)", "RdBu_r", -1),
    ]
    maps = [described for described in maps if described[0] in set(sites["measure"])]
    figure, grid = panels(len(maps), 1, sharex=True)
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


def by_layer(tables: Tables, part: str, *, effects: bool) -> Figure:
    """A panel for each position, with the probes or else the swaps beside their controls."""
    styles, sites = _EFFECTS if effects else _ACCURACIES, where(tables["sites"], part=part)
    if where(sites, measure="learned")["estimated"].any():  # an estimate may be half of its effect
        sites = sites[sites["measure"] != "learned"]
    sites = sites[sites["measure"].isin(styles)].replace({"position": _position_names(tables)})
    figure, positions = facets(sites, ["position"], sharey=True)
    baseline = 0 if effects else tables["examples"]["chance"].iloc[0]
    for axes, rows in positions:
        curves(axes, rows, "layer", "measure", styles)
        axes.axhline(baseline, color="black", lw=0.5, label=None if effects else "chance")
        axes.set_xlabel("Layer")
        axes.set_ylim(bottom=max(axes.get_ylim()[0], -np.inf if effects else -1))  # R² has no floor
    effect = "Estimated effect" if sites["estimated"].any() else "Effect"
    figure.axes[0].set_ylabel(effect if effects else capitalised(score_name(tables)))
    return figure
