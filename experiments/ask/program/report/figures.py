"""The figures of a program: its graph, and the swaps and probes by layer."""

from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from experiments.ask.method.site_checks import site_name
from experiments.ask.program.verdicts import ANSWER, COLUMN, KEYS, VARIABLE
from experiments.method.interchange.verdicts import FOLLOWING, NOT_FOLLOWING
from experiments.method.verdicts import NOT_TESTED
from experiments.report.page import Tables
from experiments.report.plotting import BLUE, GREY, PURPLE, SHARE, VERMILION, curves, facets, line
from experiments.run_folder.files import where

_LETTERS = 26
_MOST_PLACES = 3

_SWAPS = {
    "whole": line("whole vector", "black", "."),
    "means": line("variable's subspace", BLUE, "."),
    "shift": line("shift by the values' means", VERMILION, "o"),
    "learned": line("learned subspace", PURPLE, "D", ""),
}
_PROBES = {
    "probe": line("probe", BLUE, "o"),
    "untrained": line("probe of an untrained model", GREY, ".", "--"),
}


class _Node(NamedTuple):
    kind: str
    name: str


def best_first(verdicts: pd.DataFrame) -> pd.DataFrame:
    order = {word: at for at, word in enumerate(FOLLOWING)} | {NOT_FOLLOWING: 4, NOT_TESTED: 5}
    ranked = verdicts.assign(order=verdicts["interchange"].map(order).fillna(len(FOLLOWING)))
    return ranked.sort_values(["order", "accuracy"], ascending=[True, False], kind="stable")


def site_of(verdict: pd.Series) -> str:
    part = "" if verdict["part"] in ("block", "head") else f"the {verdict['part']} of "
    return part + site_name(pd.concat([verdict, pd.Series({"head": None})]))


def _mark(verdict: pd.Series) -> str:
    text = f"at {verdict['position']}: {verdict['interchange']}"
    if pd.notna(verdict["accuracy"]):
        site = f" in {site_of(verdict)}" if verdict["interchange"] in FOLLOWING else ""
        text += f", {verdict['accuracy']:.0%}{site}"
    return fill(text, _LETTERS, max_lines=4)


def _box(node: _Node, verdicts: pd.DataFrame) -> tuple[str, str]:
    """Its text and colour."""
    name = fill(node.name, _LETTERS, max_lines=2)
    if node.kind != VARIABLE:
        return name, GREY
    rows = best_first(where(verdicts, variable=node.name))[:_MOST_PLACES]
    best = rows["interchange"].iloc[0]
    colour = BLUE if best in FOLLOWING else VERMILION if best == NOT_FOLLOWING else PURPLE
    return "\n".join([f"“{name}”", *(_mark(row) for _, row in rows.iterrows())]), colour


def _layers(edges: list[tuple[_Node, _Node]], variables: pd.Series) -> list[list[_Node]]:
    """Each variable lies to the right of all that it is computed from, and each column just to the
    left of its first use."""
    depths: dict[_Node, int] = {}
    for node in (_Node(VARIABLE, name) for name in variables):
        depths[node] = 1 + max((depths.get(at, 0) for at, to in edges if to == node), default=0)
    depths[_Node(ANSWER, ANSWER)] = max(depths.values()) + 1
    for column in dict.fromkeys(source for source, _ in edges if source.kind == COLUMN):
        depths[column] = min(depths[target] for source, target in edges if source == column) - 1
    return [[at for at in depths if depths[at] == depth] for depth in sorted(set(depths.values()))]


def _draw(axes: Axes, graph: pd.DataFrame, verdicts: pd.DataFrame) -> tuple[int, float]:
    """Returns the number of layers, and the height that the fullest needs in inches."""
    edges = [
        (_Node(edge.source_kind, edge.source), _Node(edge.target_kind, edge.target))
        for edge in graph.itertuples()
    ]
    layers, boxes = _layers(edges, verdicts["variable"].unique()), dict[_Node, Text]()
    for x, nodes in enumerate(layers):
        for node, y in zip(nodes, np.arange(0.5, len(nodes)) / len(nodes), strict=True):
            text, colour = _box(node, verdicts)
            frame = {"boxstyle": "round,pad=0.5", "ec": colour, "fc": (colour, 0.12), "lw": 1.5}
            boxes[node] = axes.text(x, y, text, ha="center", va="center", bbox=frame)
    for ends in edges:
        source, target = (boxes[node] for node in ends)
        reach = target.get_position()[0] - source.get_position()[0]
        bend = 0.65 / reach if reach > 1 else 0  # around the layers between
        arrow: dict[str, object] = {
            "arrowstyle": "-|>",
            "color": GREY,
            "connectionstyle": f"arc3,rad={bend}",
        }
        arrow |= {"patchA": source.get_bbox_patch(), "patchB": target.get_bbox_patch()}
        axes.annotate("", target.get_position(), source.get_position(), arrowprops=arrow)
    axes.set(xlim=(-0.4, len(layers) - 0.6), ylim=(1, 0))
    axes.set_axis_off()
    lines = max(box.get_text().count("\n") + 1 for box in boxes.values())
    return len(layers), max(2, *map(len, layers)) * (0.4 + 0.16 * lines)


def program_graph(tables: Tables) -> Figure:
    figure, programs = facets(tables["verdicts"], ["program"], columns=1)
    sizes = [
        _draw(axes, where(tables["program_graph"], program=rows["program"].iloc[0]), rows)
        for axes, rows in programs
    ]
    layers, inches = np.max(sizes, axis=0)
    figure.set_size_inches(max(7.5, 2.4 * layers), len(programs) * (inches + 0.3))
    return figure


def _by_layer(rows: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    alike = [name for name in ("program", "part") if rows[name].nunique() == 1]
    keys = [name for name in KEYS if name not in alike]
    figure, panels = facets(rows, keys, columns=3, sharey=True)
    for axes, _ in panels:
        axes.set_xlabel("Layer")
    return figure, panels


def swaps_by_layer(swaps: pd.DataFrame) -> Figure:
    figure, panels = _by_layer(swaps)
    for axes, rows in panels:
        curves(axes, rows, "layer", "condition", _SWAPS, "accuracy")
    figure.axes[0].set(ylabel="Share of expected answers", ylim=SHARE)
    return figure


def probes_by_layer(sites: pd.DataFrame, values: pd.DataFrame) -> Figure:
    chances = values[["program", "variable", "chance"]].drop_duplicates()
    figure, panels = _by_layer(sites.merge(chances))
    for axes, rows in panels:
        best = rows.sort_values("value").drop_duplicates(
            ["layer", "measure"], keep="last"
        )  # of heads
        curves(axes, best, "layer", "measure", _PROBES)
        axes.axhline(rows["chance"].iloc[0], color="black", lw=0.5, label="chance")
    figure.axes[0].set(ylabel="Score on test groups", ylim=SHARE)
    return figure
