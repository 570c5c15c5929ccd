"""`llm-stimuli`: write a built-in set to a file, or audit any stimuli."""

from pathlib import Path

import pandas as pd

from experiments.console import Outcome
from experiments.fars.design import Design
from experiments.fars.forewarning import too_few_concepts, what_spelling_does
from experiments.fars.geometry.spelling import spelling_scores
from experiments.fars.options import Options, load_design, read_with_notes
from experiments.fars.report import views
from experiments.run_folder.files import atomic
from llm_bridge.stimuli.audit import audit
from llm_bridge.stimuli.reader import StimulusFile
from llm_bridge.stimuli.stimulus import digest
from stats.errors import InputError


def _as_file(options: Options) -> StimulusFile:
    """A built-in set has the rows that it would have in its export."""
    if not options.built_in:
        return read_with_notes(options, unique=False)
    design = load_design(options)
    rows = list(range(2, len(design.stimuli) + 2))
    return StimulusFile(list(design.stimuli), rows, [], [], dict(design.answers))


def _audit(options: Options) -> Outcome:
    """Describe the design of some stimuli, and what in it could mislead."""
    file = _as_file(options)
    found = audit(file, options.seed)
    design = Design.of(file.stimuli)
    shape = {
        "stimuli": len(file.stimuli),
        "concepts": len(design.concepts),
        "instances": design.item.max() + 1,
        "forms": len(design.forms),
        "answers": len(file.answers),
        "held-out controls": design.why_no_controls
        or f"on {len(design.core[0].concepts)} concepts",
        "hash": digest(file.stimuli)[:12],
    }
    scores = spelling_scores(design)
    tables = {
        "Design": pd.DataFrame([shape]),
        "Findings": found.findings,
        "Endings by form": found.endings,
        "The concept from character n-grams alone": found.spelling,
        "Spelling in the place of a model, on a new form": views.spelling(scores),
    }
    answer = [*what_spelling_does(scores), *too_few_concepts(design)]
    return Outcome({title: table for title, table in tables.items() if len(table)}, answer=answer)


def _export(options: Options, out: Path) -> Outcome:
    """Write a built-in set as CSV. A file with other content is never overwritten."""
    if not options.built_in:
        raise InputError("--out exports a built-in set. An audit writes nothing.")
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out must name a .csv file, not {out}.")
    design = load_design(options)
    table = pd.DataFrame(design.stimuli)
    if design.answers:
        table["answer"] = [design.answers[row] for row in design.stimuli]
    if not table["domain"].any():
        table = table.drop(columns="domain")
    # The byte-order mark is what makes Excel read the Chinese and the maths as UTF-8.
    content = table.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")
    if out.exists() and out.read_bytes() != content:
        raise InputError(
            f"{out} exists and holds something else. Move it, or choose another --out."
        )
    with atomic(out) as partial:
        partial.write_bytes(content)
    counts = table.groupby("domain" if "domain" in table else "form", sort=False).agg(
        concepts=("concept", "nunique"),
        instances=("instance", "nunique"),
        forms=("form", "nunique"),
        stimuli=("text", "size"),
    )
    title = f"{options.built_in.title}: {len(table)} stimuli"
    return Outcome({title: counts.reset_index()}, {"stimuli": out})


def stimuli_command(options: Options, out: Path | None) -> Outcome:
    if options.stimuli is not None and out is None:
        return _audit(options)
    return _export(options, out or Path("triform.csv"))
