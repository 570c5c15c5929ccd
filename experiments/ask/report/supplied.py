"""The part of a report that sets a supplied direction beside the label's own subspace."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from experiments.ask.method.site_checks import site_name
from experiments.ask.method.verdicts import FROM_READ_OUT
from experiments.ask.report.answer import (
    ORIGINS,
    best_first,
    filled_in,
    finding,
    on_the_task,
    place_name,
    with_note,
)
from experiments.ask.report.shape import kind_of, score_name
from experiments.console import with_interval
from experiments.method.together import JOINER, TOGETHER
from experiments.method.verdicts import DECODABLE, REVERSED, USED
from experiments.report.cells import without_empty_columns
from experiments.report.page import NamedFigure, Section, Tables
from experiments.report.plotting import BLUE, GREY, VERMILION, curve, line, null_line, panels
from experiments.report.wording import capitalised
from experiments.run_folder.files import where
from experiments.run_folder.folder import unique_slug

CAPTION = (
    "The supplied direction beside the label's own subspace, on test groups. A cosine of 1 means "
    "that one lies within the other. The label's probe sees the whole vector. An effect of 1 "
    "reverses the model's choice, and in the last layer it shows no use. Bars are 95% intervals."
)
_AS_RANDOM = (
    "{model} is not shown to hold {variable} in {part} more than in a random one, nor to use it."
)
_COLUMNS = {
    "supplied_probe": "its probe",
    "probe": "label's probe",
    "supplied": "its shift",
    "shift": "label's shift",
    "supplied_swap": "its swap",
    "subspace": "label's swap",
    "supplied_erased": "its erasure",
    "erased": "label's erasure",
}
_THEIRS, _OURS = line("supplied direction", VERMILION, "o"), line("label's own", BLUE, "x")


def is_supplied(tables: Tables) -> bool:
    return "own_verdicts" in tables


def of_label(tables: Tables) -> Tables:
    """As they would be without the direction."""
    return tables | {"verdicts": tables["own_verdicts"]} if is_supplied(tables) else tables


def _leading(tables: Tables) -> pd.Series:
    return best_first(tables["verdicts"].sort_values("effect", ascending=False)).iloc[0]


def _about(tables: Tables, verdict: pd.Series) -> pd.Series:
    """Its row in the table `supplied`. Of a joint verdict, that of its first site."""
    position = verdict["position"]
    if position not in set(tables["supplied"]["position"]):
        position = position.split(JOINER)[0]
    return where(tables["supplied"], position=position, layer=verdict["layer"]).iloc[0]


def _side_by_side(tables: Tables, verdict: pd.Series) -> list[str]:
    about = _about(tables, verdict)
    here = where(tables["sites"], position=about["position"], layer=about["layer"])
    found, chance = here.set_index("measure")["value"], tables["examples"]["chance"].iloc[0]
    shown = ("{:z.2f}" if kind_of(tables) else "{:.0%}").format
    reader = "its frozen threshold" if about["frozen"] else "a probe along it"
    sentences = [
        f"In {site_name(about)} {place_name(tables, about['position'])}, its cosine with the "
        f"label's own subspace is {about['cosine']:.2f}, where a random one has "
        f"{about['random_cosine']:.2f}.",
        f"On held-out texts, the {score_name(tables)} of {reader} is "
        f"{shown(found['supplied_probe'])}, and that of a probe of the whole vector "
        f"{shown(found['probe'])}, where chance is {shown(chance)}.",
    ]
    if verdict["cause"] == TOGETHER:
        checks = where(tables["supplied_together_checks"], position=verdict["position"])
        own = where(checks, measure="own")["value"].iloc[0]
        where_it_acts, theirs = f"in {site_name(verdict)} together", verdict["effect"]
    elif "supplied" in found:
        where_it_acts, theirs, own = "there", found["supplied"], found["shift"]
    else:
        return sentences
    return [
        *sentences,
        f"A shift along it {where_it_acts} moves the answer by {theirs:z.2f}, and one in the "
        f"label's own subspace by {own:z.2f}. An effect of 1 reverses the choice.",
    ]


def _verdict(tables: Tables, verdict: pd.Series) -> str:
    origin = f" {capitalised(ORIGINS[verdict['origin']])}." if verdict["verdict"] == USED else ""
    return with_note(tables, verdict) + origin


def answer(tables: Tables) -> list[str]:
    verdicts, leading = tables["verdicts"], _leading(tables)
    name = tables["supplied"]["direction"].iloc[0]
    within = name if name.startswith("the ") else f"the direction {name}"
    striking = verdicts[(verdicts["verdict"] == REVERSED) | (verdicts["origin"] == FROM_READ_OUT)]
    others = striking[striking["position"] != leading["position"]].head(1)
    random = where(tables["supplied_checks"], position=leading["position"], rival="random_probe")
    is_as_random = leading["verdict"] == DECODABLE and not random["passed"].all()
    own = best_first(tables["own_verdicts"])["verdict"].iloc[0]
    return [
        filled_in(_AS_RANDOM if is_as_random else finding(tables, leading["part"]), tables, within),
        _verdict(tables, leading),
        *_side_by_side(tables, leading),
        *(_verdict(tables, row) for _, row in others.iterrows()),
        f"At these layers, the label's own subspace earns at best the verdict “{own}”.",
        on_the_task(tables),
    ]


def facts(tables: Tables) -> dict[str, str]:
    about = _about(tables, _leading(tables))
    features = f", features {about['features'].replace(',', ', ')}" if about["features"] else ""
    frozen = ", frozen" if about["frozen"] else ""
    return {"direction": f"{about['direction']}{features}, of rank {about['rank']}{frozen}"}


def _figure(tables: Tables, position: str) -> Figure:
    about, sites = (where(tables[name], position=position) for name in ("supplied", "sites"))
    comparisons = [("supplied_probe", "probe", capitalised(score_name(tables)))]
    if "supplied" in set(sites["measure"]):
        comparisons.append(("supplied", "shift", "Effect of a shift"))
    figure, (likeness, *others) = panels(1 + len(comparisons), sharex=True)
    curve(likeness, about, "layer", "cosine", **_THEIRS)
    curve(likeness, about, "layer", "random_cosine", **line("random direction", GREY, ".", "--"))
    likeness.set(title="Cosine with the label's own", xlabel="Layer", ylim=(-0.05, 1.05))
    for axes, (theirs, ours, title) in zip(others, comparisons, strict=True):
        for measure, style, offset in ((theirs, _THEIRS, -0.05), (ours, _OURS, 0.05)):
            rows = where(sites, measure=measure)
            axes.plot(rows["layer"] + offset, rows["value"], **style)
            axes.vlines(rows["layer"] + offset, rows["low"], rows["high"], style["color"], lw=1)
        chance = tables["examples"]["chance"].iloc[0] if ours == "probe" else 0
        axes.axhline(chance, **null_line("chance"))
        axes.set(title=title, xlabel="Layer")
    likeness.set_xlim(sites["layer"].min() - 0.6, sites["layer"].max() + 0.6)
    return figure


def _named_figure(tables: Tables, position: str, suffix: str) -> NamedFigure:
    return f"supplied_{unique_slug(position)}{suffix}", partial(_figure, tables, position)


def leading_figure(tables: Tables) -> NamedFigure:
    return _named_figure(tables, _about(tables, _leading(tables))["position"], "")


def supplied_sections(tables: Tables, suffix: str) -> Iterator[Section]:
    text = (
        "A swap takes the source's coordinates in the subspace, and an erasure sets them to the "
        "labels' common mean. Unembedding is the share of the shift that lies along the answers' "
        "unembedding, from 0 for a random direction to 1."
    )
    shown = None if suffix else _about(tables, _leading(tables))["position"]
    for position, about in tables["supplied"].groupby("position", sort=False):
        sites = where(tables["sites"], position=position)
        cells = sites.assign(cell=with_interval(sites)).pivot(
            index="layer", columns="measure", values="cell"
        )
        table = without_empty_columns(about.filter(["layer", "features", "cosine", "unembedding"]))
        table = table.join(cells.filter(_COLUMNS).rename(columns=_COLUMNS), on="layer")
        figure = None if position == shown else _named_figure(tables, position, suffix)
        yield Section(f"Side by side at {position}{suffix}", text, table, figure)
        text = ""  # once is enough
