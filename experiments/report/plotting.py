"""The look that all figures share. Whatever has a label goes into one legend, under the panels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogFormatter, MaxNLocator

from experiments.report.lettering import LONGEST_LINE
from experiments.run_folder.files import where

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
NO_VALUE = "#DDDDDD"
MARKERS = "os^Dv<>P"
SHARE = (-0.04, 1.04)
"""The limits of an axis from 0 to 1."""
_MOST_LEGEND_COLUMNS = 6
_LETTER_INCHES = 0.065
_NUMBER_INCHES = 0.3  # a narrower cell has no room for its number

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


def panels(count: int, columns: int = 4, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `shared` takes Matplotlib's `sharex` and `sharey`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(6.0, 3.0 * columns), 0.7 + 2.5 * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def facets(
    rows: pd.DataFrame, by: list[str], columns: int = 4, **shared: Any
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A panel for each value of the columns `by`, with that as its title, and its rows."""
    groups = list(rows.groupby(by, sort=False))
    figure, grid = panels(len(groups), columns, **shared)
    for axes, (key, _) in zip(grid, groups, strict=True):
        axes.set_title(": ".join(map(str, key)))
    return figure, [(axes, group) for axes, (_, group) in zip(grid, groups, strict=True)]


def line(label: str | None, colour: str, marker: str = "", dashes: str = "-") -> Style:
    return {"label": label, "color": colour, "marker": marker, "ls": dashes}


def nth_line(label: str | None, index: int) -> Style:
    return line(label, COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)])


def null_line(label: str | None = "null") -> Style:
    return line(label, "black", dashes=":") | {"lw": 1}


def curve(axes: Axes, rows: pd.DataFrame, x: str, y: str = "value", **style: Any) -> None:
    """The mean of `y` at each `x`, with a band for `value` where the rows have `low` and `high`."""
    if y not in rows or rows[y].isna().all():
        return
    means = rows.filter([y, "low", "high"]).groupby(rows[x].to_numpy()).mean()
    (drawn,) = axes.plot(means.index, means[y], **style)
    if y == "value" and "low" in means and means["low"].notna().all():
        colour = drawn.get_color()
        axes.fill_between(means.index, means["low"], means["high"], color=colour, alpha=0.15, lw=0)
    if pd.api.types.is_integer_dtype(rows[x]):
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, min_n_ticks=1))


def curves(
    axes: Axes, rows: pd.DataFrame, x: str, by: str, styles: Mapping[str, Style], y: str = "value"
) -> None:
    """A curve for each value of the column `by` that has a style."""
    for name, style in styles.items():
        curve(axes, where(rows, **{by: name}), x, y, **style)


def with_band(rows: pd.DataFrame, value: str, reach: str) -> pd.DataFrame:
    """For `curve`: the column `value`, give or take the column `reach`."""
    return rows.assign(
        value=rows[value], low=rows[value] - rows[reach], high=rows[value] + rows[reach]
    )


def heat(
    axes: Axes, grid: pd.DataFrame, colours: str, low: float, high: float, *, scale: bool = True
) -> AxesImage:
    """A table as coloured cells, which carry their numbers where there is room. Set the figure's
    size first."""
    image = axes.imshow(grid.to_numpy(float), cmap=colours, vmin=low, vmax=high, aspect="auto")
    cell_inches = axes.bbox.width / axes.figure.dpi / len(grid.columns)
    if scale:
        axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=10)
    names = list(map(str, grid.columns))
    if pd.api.types.is_numeric_dtype(grid.columns):
        step = int(np.ceil(_NUMBER_INCHES / cell_inches))
        axes.set_xticks(range(0, len(names), step), names[::step])
    else:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.tick_params(labelsize=min(9, 130 / len(names)))
    axes.set_yticks(range(len(grid)), map(str, grid.index))
    axes.tick_params(length=0)
    axes.set_facecolor(NO_VALUE)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(grid.to_numpy(float)):
        if cell_inches >= _NUMBER_INCHES and np.isfinite(value):
            brightness = np.mean(image.to_rgba(np.array(value))[:3])
            ink = "white" if brightness < 0.5 else "black"
            axes.text(column, row, f"{value:z.2f}", ha="center", va="center", size=7.5, color=ink)
    return image


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """A y axis with one name at each whole number, from the top down."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def log_scale(axes: Axes) -> None:
    """A logarithmic y axis with plain numbers, since maths in labels is off."""
    if axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))


def add_legend(figure: Figure) -> None:
    """One legend under all panels, with each label once."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if not entries:
        return
    inches = 0.5 + _LETTER_INCHES * min(max(map(len, entries)), LONGEST_LINE)
    columns = min(_MOST_LEGEND_COLUMNS, max(1, int(figure.get_figwidth() / inches)))
    rows = -(-len(entries) // columns)
    figure.set_figheight(figure.get_figheight() + 0.19 * max(0, rows - 2))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
