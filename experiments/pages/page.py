"""Write `report.html` and its figures: one file, with no script and nothing to fetch."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib
import pandas as pd
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from experiments.console import as_text
from experiments.pages.latex import write_latex
from experiments.pages.lettering import make_drawable
from experiments.pages.plotting import STYLE
from experiments.run_folder.files import atomic, write_text
from experiments.run_folder.folder import REPORT, RunFolder, slug

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    table: pd.DataFrame | None = None
    figure: tuple[str, Callable[[], Figure]] | None = None
    """The figure's file name, and a function that draws it."""
    folded: bool = False
    code: str = ""


@dataclass(frozen=True)
class Opening:
    """A report's first screen. The terminal ends with the same sentences."""

    answer: Sequence[str]
    """Three or four plain sentences."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """What was run, such as the model, a sample text and the layers."""
    figure: tuple[str, Callable[[], Figure]] | None = None
    caption: str = ""


def _save_figure(run: RunFolder, name: str, draw: Callable[[], Figure]) -> str:
    """Write the PNG and the PDF, and return the page's picture as a data URL."""
    files = {kind: f"figures/{slug(name)}.{kind}" for kind in ("png", "pdf")}
    with matplotlib.rc_context(STYLE):
        figure = draw()
        escaped = make_drawable(figure)
        run.make_way(list(files.values()))
        for kind, file in files.items():
            with atomic(run.path / file) as partial:
                figure.savefig(partial, format=kind)
            run.record_derived([file])
            figure.set_layout_engine("none")  # laid out once is enough
        kind, picture = "png", (run.path / files["png"]).read_bytes()
        if escaped:  # the reader's browser may have a font that this machine lacks
            for text, wording in escaped.items():
                text.set_text(wording)
            with warnings.catch_warnings(action="ignore"):
                figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None})
            kind, picture = "svg+xml", drawing.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def write_page(run: RunFolder, title: str, opening: Opening, sections: Iterable[Section]) -> Path:
    sections = list(sections)
    write_latex(run, [(part.title, part.table) for part in sections if part.table is not None])
    blocks = [
        {
            "section": section,
            "table": None if section.table is None else as_text(section.table),
            "image": section.figure and _save_figure(run, *section.figure),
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
        image=opening.figure and _save_figure(run, *opening.figure),
        blocks=blocks,
        stages=run.finished,
    )
    run.make_way([REPORT])
    write_text(run.path / REPORT, page)
    run.record_derived([REPORT])
    return run.path / REPORT
