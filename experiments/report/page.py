"""Write `report.html` and its figures: one file, with no script and nothing to fetch."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pandas as pd
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from experiments.console import as_text
from experiments.report.latex import write_latex
from experiments.report.lettering import make_drawable
from experiments.report.plotting import STYLE, add_legend
from experiments.run_folder.files import atomic, write_text
from experiments.run_folder.folder import REPORT, RunFolder, slug
from experiments.workers import each

Tables = dict[str, pd.DataFrame]
NamedFigure = tuple[str, Callable[[], Figure]]
"""A figure's file name, and a function that draws it."""


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    table: pd.DataFrame | None = None
    figure: NamedFigure | None = None
    folded: bool = False
    code: str = ""


@dataclass(frozen=True)
class Opening:
    """A report's first screen. The terminal ends with the same sentences."""

    answer: Sequence[str]
    """What was found, then the evidence and its controls, then what to run next."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """What was run, such as the model, a sample text and the layers."""
    figure: NamedFigure | None = None
    caption: str = ""


class _Drawn(NamedTuple):
    files: dict[str, bytes]
    """By kind."""
    url: str
    """The page's picture."""


def _render(draw: Callable[[], Figure], kinds: Sequence[str]) -> _Drawn:
    def saved(kind: str, metadata: dict[str, None] | None = None) -> bytes:
        figure.savefig(content := io.BytesIO(), format=kind, metadata=metadata)
        figure.set_layout_engine("none")  # laid out once is enough
        return content.getvalue()

    with matplotlib.rc_context(STYLE):
        figure = draw()
        add_legend(figure)
        escaped = make_drawable(figure)
        files = {kind: saved(kind) for kind in kinds}
        kind, picture = "png", files["png"]
        if escaped:  # the reader's browser may have a font that this machine lacks
            for text, wording in escaped.items():
                text.set_text(wording)
            with warnings.catch_warnings(action="ignore"):
                kind, picture = "svg+xml", saved("svg", {"Date": None})
    return _Drawn(files, f"data:image/{kind};base64,{base64.b64encode(picture).decode()}")


def _save_figures(
    run: RunFolder, figures: Sequence[NamedFigure], kinds: Sequence[str]
) -> dict[NamedFigure, str]:
    """Write each one's files, and return its picture for the page as a data URL."""
    drawn = dict(zip(figures, each(_render, ((draw, kinds) for _, draw in figures)), strict=True))
    for (name, _), (files, _) in drawn.items():
        for kind, content in files.items():
            file = f"figures/{slug(name)}.{kind}"
            run.make_way([file])
            with atomic(run.path / file) as partial:
                partial.write_bytes(content)
            run.record_derived([file])
    return {figure: url for figure, (_, url) in drawn.items()}


def _after(opening: Opening, sections: Iterable[Section]) -> Iterator[Section]:
    """The figure that a report opens with is not shown again."""
    for section in sections:
        if not (opening.figure and section.figure and section.figure[0] == opening.figure[0]):
            yield section
        elif section.table is not None:
            yield replace(section, figure=None)


def write_page(
    run: RunFolder, title: str, opening: Opening, sections: Iterable[Section], *, pdf: bool = False
) -> Path:
    sections = list(_after(opening, sections))
    write_latex(run, [(part.title, part.table) for part in sections if part.table is not None])
    figures = [*(section.figure for section in sections), opening.figure]
    images = _save_figures(run, list(filter(None, figures)), ["png", "pdf"] if pdf else ["png"])
    blocks = [
        {
            "section": section,
            "table": None if section.table is None else as_text(section.table),
            "image": section.figure and images.get(section.figure),
        }
        for section in sections
    ]
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    facts = {**opening.facts, **run.about}
    if edited := run.edited_tables():
        facts["edited after the run"] = ", ".join(edited)
    page = template.render(
        title=title,
        opening=opening,
        facts=facts,
        image=opening.figure and images.get(opening.figure),
        blocks=blocks,
        stages=run.finished,
    )
    run.make_way([REPORT])
    write_text(run.path / REPORT, page)
    run.record_derived([REPORT])
    return run.path / REPORT
