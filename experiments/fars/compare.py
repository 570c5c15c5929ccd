"""Align the subspaces of several analysed runs, and gather their tables in one folder."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pandas as pd

from experiments.common.console import progress
from experiments.common.runs import RunFolder, Stage
from experiments.common.verdicts import evidence_table, read_evidence
from experiments.fars import stored
from experiments.fars.alignment import Side, align
from experiments.fars.claims import judge
from experiments.fars.design import Design
from experiments.fars.findings import Findings
from experiments.fars.in_sample import best_layer
from experiments.fars.out_of_sample import fars_views, hidden_form_choices
from experiments.fars.published import PAIR_SEPARATOR
from experiments.fars.settings import Settings
from stats.errors import InputError


def by_name(runs: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Each run under its model's name, with its folder's added if a model comes twice."""
    if len({run.finished["extract"]["inputs"]["stimuli"] for run in runs}) > 1:
        raise InputError("The runs have different stimuli. Use one --seed and --instances for all.")
    names = [stored.model_name(run) for run in runs]
    return {
        name if names.count(name) == 1 else f"{name} ({run.path})": run
        for name, run in zip(names, runs, strict=True)
    }


def _side(run: RunFolder, design: Design, settings: Settings) -> Side:
    trained, views = stored.activations(run), {}
    if settings.controlled and "untrained" in run.finished["analyze"]["needs"]:
        table = run.table("choices")
        for name, own in (
            ("trained", trained),
            ("untrained", stored.activations(run, "untrained")),
        ):
            choices = hidden_form_choices(table, design, name)
            views[name] = dict(fars_views(own, design, choices, settings.k))
    return Side(trained[:, best_layer(run.table("subspace"))].astype(float), views)


def ensure_comparison(out: RunFolder, runs: Mapping[str, RunFolder], settings: Settings) -> None:
    def compute() -> None:
        design = stored.design(next(iter(runs.values())))
        sides = {name: _side(run, design, settings) for name, run in runs.items()}
        pairs, findings = list(combinations(sides, 2)), Findings()
        with progress("Model pairs", len(pairs)) as advance:
            for first, second in pairs:
                found = align(sides[first], sides[second], design, settings)
                tables = {
                    "alignment": found.tables["alignment"].assign(model=first, other_model=second),
                    "alignment_evidence": evidence_table(found.evidence).assign(
                        pair=first + PAIR_SEPARATOR + second
                    ),
                }
                findings.add(Findings(tables))
                advance()
        for name, table in findings.tables.items():
            out.write_table(name, table)

    stage = Stage(
        name="compare",
        settings=settings.pick("protocol", "k", "permutations", "refits", "resamples"),
        seed=settings.seed,
        inputs={name: run.finished["analyze"]["key"] for name, run in runs.items()},
        outputs=["tables/alignment.csv", "tables/alignment_evidence.csv"],
    )
    out.ensure(stage, compute)


def gather_tables(out: RunFolder, runs: Mapping[str, RunFolder], settings: Settings) -> None:
    findings = Findings()
    for name, run in runs.items():
        findings.add(Findings({key: own.assign(model=name) for key, own in run.tables().items()}))
    evidence: pd.DataFrame = out.table("alignment_evidence")
    for pair, rows in evidence.groupby("pair", sort=False):
        findings.add(judge(read_evidence(rows), pair, settings))
    for name, table in findings.tables.items():
        out.write_table(name, table, derived=True)
