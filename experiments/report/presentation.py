"""Draw a run folder's figures and report from its tables alone."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from experiments.console import note
from experiments.report.page import Opening, Section, Tables, write_page
from experiments.run_folder.folder import RunFolder
from stats.errors import InputError


class Presentation(NamedTuple):
    """How one study shows its tables."""

    opening: Callable[[Tables], Opening]
    sections: Callable[[Tables], Iterable[Section]]


def _title(tables: Tables) -> str:
    subjects = [
        name
        for table in tables.values()
        for column in ("task", "model")
        if column in table and "claim" not in table
        for name in table[column].unique()
    ]
    return f"subspan: {', '.join(dict.fromkeys(subjects or list(tables)[:1]))}"


def tables_to_show(run: RunFolder) -> Tables:
    tables = run.tables()
    if not tables:
        raise InputError(f"{run.path} has no finished stage. Run its command again first.")
    for name in run.edited_tables():
        note(f"{run.path / name} has been edited, and is used as it stands.")
    return tables


def draw_report(run: RunFolder, study: Presentation) -> Path:
    tables = tables_to_show(run)
    with run.naming_edits():
        return write_page(run, _title(tables), study.opening(tables), study.sections(tables))
