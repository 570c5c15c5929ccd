"""The figures that go form by form: where the subspace is shared, and where it is used."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from experiments.fars.causal.summary import ALL
from experiments.report.page import Tables
from experiments.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    VERMILION,
    Style,
    curve,
    panels,
    shared_legend,
)
from experiments.run_folder.files import where

_BASELINES = {"untrained": "Untrained weights", "ngram": "Spelling (character n-grams)"}
_PANELS_A_ROW = 4
_MOST_MODELS = 7
_MOST_NUMBERED_FORMS = 8
_ANSWER_METHODS: dict[str, Style] = {
    "fars": {"label": "subspace from the donor", "color": BLUE, "marker": "o"},
    "donors_answer": {
        "label": "the same patch, donor's own answer",
        "color": PURPLE,
        "marker": "D",
    },
    "full": {"label": "whole activation from the donor", "color": VERMILION, "marker": "s"},
    "third": {"label": "subspace from a third concept", "color": ORANGE, "marker": "^"},
    "same": {"label": "subspace from the target's concept", "color": GREY, "marker": "<"},
    "equal_norm": {"label": "random change of equal norm", "color": GREEN, "marker": "v"},
}


def _grid(axes: Axes, rows: pd.DataFrame, forms: list[str], top: float) -> AxesImage:
    cells = rows.pivot_table("value", "form", "other_form").reindex(index=forms, columns=forms)
    image = axes.imshow(cells, cmap="Blues", vmin=0, vmax=top)
    axes.set_facecolor("#dddddd")
    axes.set_xticks(range(len(forms)), forms, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(forms)), forms)
    axes.tick_params(length=0, labelsize=min(9, 130 / len(forms)))
    axes.spines[:].set_visible(False)
    if len(forms) <= _MOST_NUMBERED_FORMS:
        for (row, column), value in np.ndenumerate(cells):
            if not np.isnan(value):
                colour = "white" if value > 0.6 * top else "black"
                size = min(9, 42 / len(forms))
                axes.text(
                    column, row, f"{value:z.2f}", ha="center", va="center", c=colour, size=size
                )
    return image


def form_by_form(tables: Tables) -> Figure:
    """Held-out concept RSA between each two forms, for each model and beside the baselines."""
    pairs = tables["form_pairs"]
    models = list(pairs["model"].unique())[:_MOST_MODELS]
    grids = [(model, where(pairs, model=model, features="trained")) for model in models]
    for features, title in _BASELINES.items():
        rows = where(pairs, model=models[0], features=features)
        if len(rows) and (features == "ngram" or len(models) == 1):
            grids.append((title, rows))
    columns = min(len(grids), _PANELS_A_ROW)
    lines = math.ceil(len(grids) / columns)
    figure, axes = panels(columns, lines)
    figure.set_size_inches(1.6 + 2.4 * columns, 0.6 + 2.7 * lines)
    forms, top = list(dict.fromkeys([*pairs["form"], *pairs["other_form"]])), pairs["ceiling"].max()
    for index, (panel, (title, rows)) in enumerate(zip(axes, grids, strict=False)):
        image = _grid(panel, rows, forms, top)
        panel.set(title=title, xlabel="Compared with")
        if index % columns:
            panel.tick_params(labelleft=False)
        else:
            panel.set_ylabel("Form left out of the fit")
    for unused in axes[len(grids) :]:
        unused.set_visible(False)
    figure.colorbar(image, ax=axes, label="Concept RSA (ρ)", shrink=0.8)
    return figure


def answers(tables: Tables) -> Figure:
    """The gain in the wanted answer's probability, by layer, for each pair and kind of patch."""
    summary = where(tables["answer_summary"], metric="gain")
    pairs = list(
        summary[summary["layer"] != ALL].astype({"layer": int}).groupby("pair", sort=False)
    )
    columns = min(len(pairs), 3)
    figure, axes = panels(columns, math.ceil(len(pairs) / columns), sharey=True)
    for panel, (pair, rows) in zip(axes, pairs, strict=False):
        for method, style in _ANSWER_METHODS.items():
            curve(panel, where(rows, method=method), "layer", **style)
        panel.axhline(0, color="black", lw=0.6)
        panel.set(xlabel="Layer", title=pair)
    for first in axes[::columns]:
        first.set_ylabel("Gain in probability")
    for unused in axes[len(pairs) :]:
        unused.set_visible(False)
    return shared_legend(figure, axes, columns=3)
