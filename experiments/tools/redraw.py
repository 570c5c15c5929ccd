"""`report`: draw any run folder again, whichever study filled it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.ask.program.report import sections as program
from experiments.ask.report import sections as table
from experiments.console import Outcome
from experiments.fars.report import sections as fars
from experiments.rasp.report import sections as rasp
from experiments.report import timings
from experiments.report.page import Opening, Section, Tables
from experiments.report.presentation import Presentation, draw_report, outcome_of
from experiments.run_folder.folder import open_run
from experiments.tools.calibrate import report as calibration
from experiments.tools.compare import report as comparison


def _study(tables: Tables) -> Presentation:
    if "program_graph" in tables:
        return program.PRESENTATION
    if "examples" in tables:
        return table.PRESENTATION
    if "appearance" in tables:
        return comparison.PRESENTATION
    if "calibration" in tables:
        return calibration.PRESENTATION
    if "bench" in tables:
        return timings.PRESENTATION
    is_of_tasks = any("task" in rows for name, rows in tables.items() if name != "runs")
    return rasp.PRESENTATION if is_of_tasks else fars.PRESENTATION


def _opening(tables: Tables) -> Opening:
    if "runs" not in tables:
        return _study(tables).opening(tables)
    states = tables["runs"]["state"]
    done = states.eq("done").sum()
    jobs = f"Of the sweep's jobs, {done} finished and {len(states) - done} failed"
    if not done:
        return Opening([f"{jobs}, so there are no results.", "The table Runs says why."])
    opening = _study(tables).opening(tables)
    return replace(opening, answer=[f"{jobs}.", *opening.answer])


def _sections(tables: Tables) -> Iterator[Section]:
    if "runs" in tables:
        text = "The sweep's jobs. The sections below gather those that are done."
        yield Section("Runs", text, tables["runs"])
    yield from _study(tables).sections(tables)


ANY_STUDY = Presentation(_opening, _sections)


def redraw(path: Path) -> Outcome:
    with open_run(path, create=False) as run:
        if run.edited_tables():  # a report of edited tables must not outlast the edits
            run.forget_derived()
        draw_report(run, ANY_STUDY, pdf=True)
        return outcome_of(run, ANY_STUDY, {})
