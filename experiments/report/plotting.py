"""The look that all figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from experiments.report.lettering import LONGEST_LINE

# Okabe and Ito's colours, which stay apart under colour blindness. Markers back them up.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY)
Style = dict[str, Any]
GREY = "#666666"
MARKERS = "os^Dv<>P"
_MOST_NUMBERED = 17  # columns; past this, a cell is too narrow for its number

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "subspan",
    "savefig.dpi": 150,
    "text.parse_math": False,  # labels are users' text
}


def panels(columns: int, rows: int = 1, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `shared` takes Matplotlib's `sharex` and `sharey`."""
    figure = Figure(figsize=(max(6.0, 3.0 * columns), 0.7 + 2.5 * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **shared).flat)


def series_style(index: int) -> Style:
    """The colour and marker of the series with this number."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def curve(axes: Axes, rows: pd.DataFrame, x: str, y: str = "value", **style: Any) -> None:
    """A line, with a band for `value` where the rows have `low` and `high`."""
    if y not in rows or rows[y].isna().all():
        return
    rows = rows.sort_values(x)
    (line,) = axes.plot(rows[x], rows[y], **style)
    if y == "value" and "low" in rows and rows["low"].notna().all():
        axes.fill_between(
            rows[x], rows["low"], rows["high"], color=line.get_color(), alpha=0.15, lw=0
        )
    if pd.api.types.is_integer_dtype(rows[x]):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True))


def heat(axes: Axes, grid: pd.DataFrame, colours: str, low: float, high: float) -> None:
    """A table as coloured cells, which carry their numbers where there is room."""
    image = axes.imshow(grid.to_numpy(float), cmap=colours, vmin=low, vmax=high, aspect="auto")
    axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=10)
    step = -(-len(grid.columns) // _MOST_NUMBERED)
    axes.set_xticks(range(0, len(grid.columns), step), map(str, grid.columns[::step]))
    axes.set_yticks(range(len(grid)), map(str, grid.index))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(grid.to_numpy(float)):
        if step == 1 and np.isfinite(value):
            brightness = np.mean(image.to_rgba(np.array(value))[:3])
            ink = "white" if brightness < 0.5 else "black"
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", size=7.5, color=ink)


def log_scale(axes: Axes) -> None:
    """A logarithmic y axis with plain numbers, since maths in labels is off."""
    if axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))


def shared_legend(figure: Figure, axes: Sequence[Axes], columns: int = 4) -> Figure:
    """One legend under all panels, with each label once."""
    entries: dict[str, Any] = {}
    for panel in axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= {label: handle for handle, label in zip(handles, labels, strict=True)}
    if not entries:
        return figure
    longest = min(max(map(len, entries)), LONGEST_LINE)
    columns = min(columns, max(1, int(figure.get_figwidth() / (0.5 + 0.052 * longest))))
    rows = -(-len(entries) // columns)
    figure.set_figheight(figure.get_figheight() + 0.19 * max(0, rows - 4))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
    return figure
