"""Align the subspaces of several analysed runs, and gather their tables in one folder."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import combinations

import pandas as pd

from experiments.console import progress
from experiments.fars.design import Design
from experiments.fars.geometry.alignment import Side, align
from experiments.fars.geometry.controlled_subspaces import fars_views, read_choices
from experiments.fars.geometry.paper_subspaces import best_layer
from experiments.fars.published import PAIR_SEPARATOR, has_papers_design
from experiments.fars.settings import Settings
from experiments.fars.stages import array_stages
from experiments.fars.stages.derived import saved_spelling
from experiments.fars.verdicts import judge_claims
from experiments.method.checks import evidence_table, read_evidence
from experiments.method.findings import Findings
from experiments.run_folder.folder import RunFolder, Stage
from experiments.study import Study, gather
from stats.errors import InputError


def by_name(runs: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Each run under its model's name, with its folder's added if a model comes twice."""
    if len({run.finished["extract"]["inputs"]["stimuli"] for run in runs}) > 1:
        raise InputError(
            "The runs have different stimuli. Give all one --stimuli, --seed and --instances."
        )
    names = [array_stages.model_name(run) for run in runs]
    return {
        name if names.count(name) == 1 else f"{name} ({run.path})": run
        for name, run in zip(names, runs, strict=True)
    }


def _side(run: RunFolder, design: Design, settings: Settings) -> Side:
    trained = array_stages.activations(run)
    analysis = run.finished["analyze"]
    core, rows = design.core
    views = {}
    if "tables/rank_sweep.csv" not in analysis["outputs"]:
        raise InputError(f"{run.path} has no concept subspace")
    if settings.controlled and "tables/choices.csv" in analysis["outputs"]:
        table = run.table("choices")
        for name in [name for name in array_stages.ARRAYS if name in set(table["features"])]:
            activations = trained if name == "trained" else array_stages.activations(run, name)
            choices = read_choices(table, core, name)
            views[name] = fars_views(activations[rows], core, choices, settings.k)
    return Side(trained[:, best_layer(run.table("subspace"))].astype(float), views)


def ensure_comparison(out: RunFolder, runs: Mapping[str, RunFolder], settings: Settings) -> None:
    """Run the `compare` stage, which aligns every pair of runs, unless it is finished."""

    def measure() -> Findings:
        design, *_ = map(array_stages.extracted_design, runs.values())
        side = cache(lambda name: _side(runs[name], design, settings))

        def aligned(first: str, second: str) -> Findings:
            found = align(side(first), side(second), design, settings)
            pair = first + PAIR_SEPARATOR + second
            tables = {
                name: table.assign(model=first, other_model=second)
                for name, table in found.tables.items()
            }
            return Findings(
                tables | {"alignment_evidence": evidence_table(found.evidence).assign(pair=pair)}
            )

        pairs = list(combinations(runs, 2))
        findings = Findings()
        with progress("Model pairs", len(pairs)) as advance:
            for pair in pairs:
                findings.attempt(f"the alignment of {PAIR_SEPARATOR.join(pair)}", aligned, *pair)
                advance()
        if "skipped" in findings.tables:
            findings.tables["alignment_skipped"] = findings.tables.pop("skipped")
        return findings

    stage = Stage(
        name="compare",
        title="alignment of the models",
        settings=settings.pick("protocol", "k", "permutations", "refits", "resamples"),
        seed=settings.seed,
        inputs={name: run.finished["analyze"]["key"] for name, run in runs.items()},
        tables=["alignment", "alignment_evidence", "alignment_skipped"],
    )
    Study(out).ensure(stage, measure)


def gathered(out: RunFolder, runs: Mapping[str, RunFolder], settings: Settings) -> Findings:
    """The runs' tables, stacked, with the verdicts on each pair's alignment."""
    evidence = out.tables().get("alignment_evidence", pd.DataFrame(columns=["pair"]))
    pairs = evidence.groupby("pair", sort=False)
    # The runs have the same stimuli, so what holds of one's holds of all.
    verdicts = partial(
        judge_claims,
        spelling=max(map(saved_spelling, runs.values()), key=len),
        with_published=has_papers_design(next(iter(runs.values())).table("stimuli")),
    )
    findings = gather((run, {"model": name}) for name, run in runs.items())
    for pair, rows in pairs:
        findings.add(Findings(verdicts(read_evidence(rows), pair, settings).tables))
    return findings
