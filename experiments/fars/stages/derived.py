"""The tables that follow from a run's finished stages: whole tables, summaries and verdicts."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.fars.causal.answer_summary import summarise_answers
from experiments.fars.causal.summary import summarise_effects
from experiments.fars.geometry.spelling import COLUMNS
from experiments.fars.published import has_papers_design
from experiments.fars.report.sections import PRESENTATION
from experiments.fars.settings import Settings
from experiments.fars.stages.array_stages import model_name, study
from experiments.fars.verdicts import judge_claims
from experiments.method.checks import evidence_table, read_evidence
from experiments.method.findings import Findings
from experiments.report.wording import layer_list
from experiments.run_folder.folder import RunFolder

_PARTS = {
    "patch": "patching",
    "ending": "patching_shared_ending",
    "ablate": "ablation",
    "answer": "answer_patching",
}


def saved_spelling(run: RunFolder) -> pd.DataFrame:
    return run.joined(["spelling"]).reindex(columns=COLUMNS)


def _whole_tables(run: RunFolder) -> dict[str, pd.DataFrame]:
    tables = {
        name: run.joined([stage for stage in run.finished if stage.startswith(f"{kind}-")])
        for kind, name in _PARTS.items()
    }
    return {name: table for name, table in tables.items() if len(table)}


def _skipped(run: RunFolder) -> pd.DataFrame:
    details = {stage: record["details"] for stage, record in run.finished.items()}
    rows = [(stage, found["skipped"]) for stage, found in details.items() if "skipped" in found]
    return pd.DataFrame(rows, columns=["analysis", "reason"])


def derive_tables(run: RunFolder, settings: Settings) -> Findings:
    """Join the finished interventions into whole tables, and judge the claims on all evidence."""
    finished, model, tables = run.finished, model_name(run), _whole_tables(run)
    # The stages' own settings, so that a later command with another preset changes no verdict.
    if sources := [finished[name] for name in ("analyze", "plan") if name in finished]:
        resamples = max(stage["settings"]["resamples"] for stage in sources)
        settings = replace(settings, resamples=resamples, seed=sources[0]["seed"])
    findings = summarise_effects(tables, settings)
    if len(answers := run.joined(["answers"])):
        findings.add(summarise_answers(answers, tables.get("answer_patching"), settings))
    findings.tables["interventions_skipped"] = _skipped(run)
    evidence = findings.evidence
    if len(analysed := run.joined(["analyze"], "analysis_evidence")):
        evidence = read_evidence(analysed) | evidence
    verdicts = judge_claims(
        evidence,
        model,
        settings,
        spelling=saved_spelling(run),
        with_published=has_papers_design(run.table("stimuli")),
        layers=layer_list(finished["plan"]["settings"]["layers"]) if "plan" in finished else "",
    )
    findings.add(verdicts)
    if findings.evidence:
        tables["intervention_evidence"] = evidence_table(findings.evidence)
    return Findings(findings.tables | tables)


def ensure_report(run: RunFolder, settings: Settings) -> Path:
    return study(run).ensure_report(PRESENTATION, partial(derive_tables, run, settings))
