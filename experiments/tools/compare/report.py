"""The report of `compare`: where the variable appears, and how alike the models hold it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.method.verdicts import READABLE, TRIVIAL, USED
from experiments.report.page import Opening, Section, Tables
from experiments.report.plotting import BLUE, GREY, NO_VALUE, curve, facets, line, name_rows, panels
from experiments.report.presentation import Presentation
from experiments.report.wording import listed, spanned
from experiments.run_folder.files import where
from experiments.run_folder.folder import unique_slug

_MEASURES = {
    "cosine": "Mean cosine of the principal angles",
    "cka": "CKA in the label's subspace",
    "whole_cka": "CKA of the whole activations",
    "probe": "Score of the other's probe",
    "swap": "Effect of the other's subspace",
}
USED_TOGETHER = f"{USED} with other positions"
_MOST_DRAWN_PAIRS = 6
_CAPTION = (
    "Each row is a model, from its first layer on the left to its last on the right. Dark blue "
    "shows where a probe reads the label, and dark red where swapping its subspace moves the "
    "answer (1 reverses it). A grey row has no swaps, because that model cannot do the task. "
    "Where ask estimated a swap, the table says “about”."
)
_METHOD = (
    "Each run is compared with the last, and each of its layers with the one at the nearest share "
    "of the depth. The groups are cut into two halves, and the two models' subspaces are fitted "
    "on different halves. A ceiling is the same measure within one model, so a model and its own "
    "copy reach it. The floor of the angles and of CKA in the subspace comes from shuffled "
    "labels, that of the whole activations from shuffled texts, that of a probe is chance, and "
    "that of a swap is a random change of equal norm. Angles, probes and swaps need two models of "
    "one width, and say something only if one was trained from the other or both from the same "
    "start."
)


def summary(appearance: pd.DataFrame) -> pd.DataFrame:
    """Each run's verdict at each position, and the layer of its highest probe and swap."""
    rows = []
    for (run, position), found in appearance.groupby(["run", "position"], sort=False):
        row = {"run": run, "position": position, "verdict": found["verdict"].iloc[0]}
        for name, measure in (("highest probe", "probe"), ("highest swap", "subspace")):
            if len(values := where(found, measure=measure)):
                best = values.iloc[values["value"].argmax()]
                about = "about " if best["estimated"] else ""
                row[name] = f"{about}{best['value']:z.2f} at layer {best['layer']}"
        rows.append(row)
    return pd.DataFrame(rows)


def at_best_layers(comparison: pd.DataFrame) -> pd.DataFrame:
    """The layer is picked by how far the ceiling lies above the floor, and never by the value."""
    rows = comparison.dropna(subset=["value", "ceiling", "floor"])
    keys = ["run", "other_run", "position", "measure"]
    room = rows["ceiling"] - rows["floor"]
    # Its ceiling is 1 at every layer, so whole_cka is shown at the layer that cka picks.
    places = [rows[key] for key in ("run", "other_run", "position", "layer")]
    room_of_cka = room.where(rows["measure"] == "cka").groupby(places).transform("max")
    room = room.where(rows["measure"] != "whole_cka", room_of_cka.fillna(-1))
    best = room.groupby([rows[key] for key in keys], sort=False).idxmax()
    return rows.loc[best, [*keys, "layer", "value", "ceiling", "floor"]]


def _holders(appearance: pd.DataFrame, verdicts: list[str]) -> str:
    runs, found = appearance["run"].unique(), appearance[appearance["verdict"].isin(verdicts)]
    holders = found["run"].unique()
    if len(holders) in (0, len(runs)):
        return f"{'all' if len(holders) else 'none'} of them"
    return f"{len(holders)} of them, first in {holders[0]}"


def _likeness(comparison: pd.DataFrame) -> Iterator[str]:
    best = at_best_layers(comparison)
    openings = {
        "cka": "the label's subspaces have a CKA of",
        "cosine": "their principal angles have a mean cosine of",
        "probe": "one model's probe reads the other with a score of",
        "swap": "one model's subspace, swapped in the other, has an effect of",
    }
    clauses = []
    for measure, words in openings.items():
        if len(rows := where(best, measure=measure)):
            value, ceiling, floor = (
                spanned(rows[column], "{:z.2f}") for column in ("value", "ceiling", "floor")
            )
            clauses.append(f"{words} {value} (ceiling {ceiling}, floor {floor})")
    reference = comparison["other_run"].iloc[0]
    if clauses:
        geometry = " and ".join(clauses[:2])
        yield f"Beside {reference}, at the clearest layers, {geometry}."
    if clauses[2:]:
        yield f"There, {' and '.join(clauses[2:])}."


def _strips(axes: Axes, rows: pd.DataFrame, runs: list[str], colours: str, low: float) -> None:
    """A layer's cell reaches back to the studied layer before it, so that any depths line up."""
    axes.set_facecolor(NO_VALUE)
    for run, layers in rows.groupby("run", sort=False):
        layers, place = layers.sort_values("layer"), runs.index(run)
        edges, values = np.r_[0, layers["share_of_depth"]], layers["value"].to_numpy()[None]
        mesh = axes.pcolormesh(
            edges, [place - 0.47, place + 0.47], values, cmap=colours, vmin=low, vmax=1
        )
    if len(rows):
        axes.figure.colorbar(mesh, ax=axes, pad=0.02, aspect=12)
    name_rows(axes, runs)
    axes.set_xlim(0, 1)
    axes.spines[:].set_visible(False)


def appearance_figure(appearance: pd.DataFrame) -> Figure:
    runs, positions = appearance["run"].unique().tolist(), appearance["position"].unique()
    kinds = [("probe", "Read", "Blues", appearance["chance"].iloc[0])]
    if "subspace" in set(appearance["measure"]):
        kinds.append(("subspace", "Swapped", "RdBu_r", -1))
    figure, grid = panels(len(kinds) * len(positions), len(kinds), sharex=True, sharey=True)
    figure.set_size_inches(9, 0.5 + len(positions) * (0.5 + 0.25 * len(runs)))
    cells = [(position, *kind) for position in positions for kind in kinds]
    for axes, (position, measure, title, colours, low) in zip(grid, cells, strict=True):
        rows = where(appearance, position=position, measure=measure)
        _strips(axes, rows, runs, colours, low)
        remark = " (estimated)" if rows["estimated"].any() else ""
        axes.set_title(f"{title} at {position}{remark}", loc="left")
    for axes in grid[-len(kinds) :]:
        axes.set_xlabel("Share of the depth")
    return figure


def _curves(rows: pd.DataFrame) -> Figure:
    named = pd.concat(where(rows, measure=key).assign(name=name) for key, name in _MEASURES.items())
    figure, parts = facets(named, ["name"], columns=3)
    for axes, found in parts:
        curve(axes, found, "layer", **line("between the models", BLUE, "o"))
        curve(axes, found, "layer", "ceiling", **line("ceiling", "black", dashes="--"))
        curve(axes, found, "layer", "floor", **line("floor", GREY, dashes=":"))
        axes.set_xlabel("Layer")
    return figure


def opening(tables: Tables) -> Opening:
    appearance = tables["appearance"]
    runs = appearance["run"].unique()
    first = f"Of {len(runs)} models, the label can be read in "
    first += _holders(appearance, [*READABLE, TRIVIAL, USED_TOGETHER])
    if "subspace" in set(appearance["measure"]):
        first += f", and is used in {_holders(appearance, [USED, USED_TOGETHER])}"
    answer = [f"{first}."]
    if "comparison" in tables:
        answer += _likeness(tables["comparison"])
    facts = {
        "models": listed(appearance["model"]),
        "variable": appearance["variable"].iloc[0],
        "part": appearance["part"].iloc[0],
    }
    return Opening(answer, facts, ("appearance", partial(appearance_figure, appearance)), _CAPTION)


def sections(tables: Tables) -> Iterator[Section]:
    yield Section(
        "Where the variable appears",
        "The verdicts are those of each run. The highest values are picked on the test groups, and "
        "so run a little high.",
        summary(tables["appearance"]),
    )
    if "comparison" in tables:
        comparison = tables["comparison"]
        yield Section(
            "How alike the models hold it",
            "In each row, the probe or the subspace of the other run is tried in the run. The "
            "table comparison.csv has every layer, and each principal angle.",
            at_best_layers(comparison),
        )
        shown = comparison[comparison["run"] != comparison["other_run"].iloc[0]]
        pairs = list(shown.groupby(["run", "other_run", "position"], sort=False))
        for (run, other, position), rows in pairs[:: -(-len(pairs) // _MOST_DRAWN_PAIRS)]:
            yield Section(
                f"{run} beside {other}, at {position}",
                "A line that meets its ceiling shows two models that hold the label as alike as "
                "one model does on two halves of the table.",
                figure=(f"likeness_{unique_slug(f'{run}-{position}')}", partial(_curves, rows)),
            )
    yield Section("Method", _METHOD)


PRESENTATION = Presentation(opening, sections)
