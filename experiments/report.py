"""`report`: draw any run folder again, whichever study filled it."""

from collections.abc import Iterator
from pathlib import Path

from experiments.console import Outcome
from experiments.fars.report import sections as fars
from experiments.pages import timings
from experiments.pages.page import Section, Tables
from experiments.pages.report import draw_report
from experiments.rasp.report import sections as rasp
from experiments.run_folder.folder import open_run


def sections_of_any_study(tables: Tables) -> Iterator[Section]:
    if "runs" in tables:
        text = "The sweep's jobs. The sections below gather those that are done."
        yield Section("Runs", text, tables["runs"])
    for study in (timings, fars, rasp):
        yield from study.sections(tables)


def redraw(path: Path) -> Outcome:
    with open_run(path, create=False) as run:
        return Outcome({}, {"report": draw_report(run, sections_of_any_study)})
