"""`llm-stimuli`: write TriForm to a file, or audit any stimulus table."""

import csv
import io
from collections.abc import Mapping
from dataclasses import astuple, fields
from pathlib import Path

import pandas as pd

from experiments.console import Outcome
from experiments.fars.design import Design
from experiments.fars.options import read_with_notes
from experiments.run_folder.files import atomic
from llm_bridge.stimuli.audit import audit
from llm_bridge.stimuli.stimulus import Stimulus, digest
from llm_bridge.triform import build_triform
from stats.errors import InputError


def audit_stimuli(
    path: Path, columns: Mapping[str, str], encoding: str | None, seed: int
) -> Outcome:
    """Describe a stimulus file's design, and what in it could mislead."""
    file = read_with_notes(path, columns, encoding, unique=False)
    found = audit(file, seed)
    design = Design.of(file.stimuli)
    shape = {
        "stimuli": len(file.stimuli),
        "concepts": len(design.concepts),
        "instances": design.item.max() + 1,
        "forms": len(design.forms),
        "held-out controls": design.why_no_controls
        or f"on {len(design.core[0].concepts)} concepts",
        "hash": digest(file.stimuli)[:12],
    }
    tables = {
        "Design": pd.DataFrame([shape]),
        "Findings": found.findings,
        "Endings by form": found.endings,
        "The concept from character n-grams alone": found.spelling,
    }
    return Outcome({title: table for title, table in tables.items() if len(table)})


def export_stimuli(out: Path, instances: int, seed: int) -> Outcome:
    """Write TriForm as CSV. A file with other content is never overwritten."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out must name a .csv file, not {out}.")
    stimuli = build_triform(instances, seed)
    text = io.StringIO()
    header = [field.name for field in fields(Stimulus)]
    csv.writer(text).writerows([header, *map(astuple, stimuli)])
    # The byte-order mark is what makes Excel read the Chinese and the maths as UTF-8.
    content = text.getvalue().encode("utf-8-sig")
    if out.exists() and out.read_bytes() != content:
        raise InputError(
            f"{out} exists and holds something else. Move it, or choose another --out."
        )
    with atomic(out) as partial:
        partial.write_bytes(content)
    domains = pd.DataFrame(stimuli).groupby("domain", sort=False)
    counts = domains.agg(
        concepts=("concept", "nunique"),
        instances=("instance", "nunique"),
        forms=("form", "nunique"),
        stimuli=("text", "size"),
    )
    return Outcome({f"TriForm: {len(stimuli)} stimuli": counts.reset_index()}, {"stimuli": out})
