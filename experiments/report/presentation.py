"""Draw a run folder's figures and report from its tables alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from experiments.console import Outcome, note
from experiments.report.page import Opening, Section, Tables, write_page
from experiments.report.wording import listed
from experiments.run_folder.folder import RunFolder
from stats.errors import InputError

OUTDATED = (
    "These results come from an earlier method, whose verdicts could affirm a false claim. Run the "
    "commands that made this folder again: they keep any trained model and saved activations."
)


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
    # A user's variables, in the tables of `ask` and of `compare`.
    names = ("interchange_pairs",) if "programs" in tables else ("examples", "appearance")
    asked = [tables[name]["variable"] for name in names if name in tables]
    variable = f"“{listed(asked[0])}” in " if asked else ""
    return f"subspan: {variable}{', '.join(dict.fromkeys(subjects or list(tables)[:1]))}"


def tables_to_show(run: RunFolder) -> Tables:
    tables = run.tables()
    if not tables:
        raise InputError(f"{run.path} has no finished stage. Run its command again first.")
    for name in run.edited_tables():
        note(f"{run.path / name} has been edited, and is used as it stands.")
    return tables


def with_warning(run: RunFolder, answer: Sequence[str]) -> Sequence[str]:
    return [OUTDATED, *answer] if run.is_outdated else answer


def opening_of(run: RunFolder, study: Presentation, tables: Tables | None = None) -> Opening:
    """The study's opening, after a warning if the folder is outdated."""
    with run.naming_edits():
        opening = study.opening(run.tables() if tables is None else tables)
    return replace(opening, answer=with_warning(run, opening.answer))


def outcome_of(
    run: RunFolder, study: Presentation, tables: Tables, printed: Tables | None = None
) -> Outcome:
    """What a command ends with: some tables, the report's opening, and its path."""
    answer = opening_of(run, study).answer
    return Outcome(tables, {"report": run.report}, answer=answer, printed=printed)


def draw_report(run: RunFolder, study: Presentation, *, pdf: bool = False) -> Path:
    tables = tables_to_show(run)
    opening = opening_of(run, study, tables)
    with run.naming_edits():
        return write_page(run, _title(tables), opening, study.sections(tables), pdf=pdf)
