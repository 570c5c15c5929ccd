"""Draw a run folder's figures and report from its tables alone."""

from pathlib import Path

from experiments.bench import sections as bench
from experiments.common.console import Outcome
from experiments.common.page import Section, write_page
from experiments.common.runs import RunFolder, open_run
from experiments.fars import sections as fars
from experiments.rasp import sections as rasp
from stats.errors import InputError


def draw_report(run: RunFolder) -> Path:
    tables = run.tables()
    if not tables:
        raise InputError(f"{run.path} has no finished stage. Run its command again first.")
    subjects = [
        name
        for table in tables.values()
        for column in ("task", "model")
        if column in table and "claim" not in table
        for name in table[column].unique()
    ]
    title = f"subspan: {', '.join(dict.fromkeys(subjects or tables))}"
    sections = [section for part in (bench, fars, rasp) for section in part.sections(tables)]
    if "runs" in tables:
        text = "The sweep's jobs. The sections below gather those that are done."
        sections.insert(0, Section("Runs", text, tables["runs"]))
    return write_page(run, title, sections)


def redraw(path: Path) -> Outcome:
    with open_run(path, create=False) as run:
        return Outcome({}, {"report": draw_report(run)})
