"""The tables that follow from a run's finished stages: whole tables, summaries and verdicts."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from experiments.fars.causal.answer_summary import summarise_answers
from experiments.fars.causal.summary import summarise_effects
from experiments.fars.geometry.spelling import no_scores
from experiments.fars.published import has_papers_design
from experiments.fars.settings import Settings, is_outdated
from experiments.fars.stages.array_stages import model_name
from experiments.fars.verdicts import judge
from experiments.method.checks import Evidence, read_evidence
from experiments.report.wording import layer_list
from experiments.run_folder.folder import RunFolder

_PARTS = {
    "patch": "patching",
    "ending": "patching_shared_ending",
    "ablate": "ablation",
    "answer": "answer_patching",
}
_REDONE_BY = {"analyze": "llm-analyze", "plan": "llm-patch"}


def _stage_table(run: RunFolder, stage: str, name: str) -> pd.DataFrame | None:
    is_written = f"tables/{name}.csv" in run.finished.get(stage, {}).get("outputs", ())
    return run.table(name) if is_written else None


def saved_spelling(run: RunFolder) -> pd.DataFrame:
    scores = _stage_table(run, "spelling", "spelling")
    return no_scores() if scores is None else scores


def _whole_tables(run: RunFolder) -> dict[str, pd.DataFrame]:
    tables = {}
    for kind, name in _PARTS.items():
        parts = [
            run.table(f"parts/{Path(file).stem}")
            for stage, record in run.finished.items()
            if stage.startswith(f"{kind}-")
            for file in record["outputs"]
        ]
        if parts:
            tables[name] = pd.concat(parts, ignore_index=True)
    return tables


def _skipped(run: RunFolder) -> pd.DataFrame:
    reasons = {
        stage: record["details"]["skipped"]
        for stage, record in run.finished.items()
        if "skipped" in record["details"]
    }
    for stage, command in _REDONE_BY.items():
        if is_outdated(run.finished, stage):
            reasons[f"the verdicts of {command}"] = (
                f"its method has been corrected since. Run {command} again"
            )
    return pd.DataFrame({"analysis": reasons.keys(), "reason": reasons.values()})


def _still_valid(evidence: Evidence, run: RunFolder, stage: str) -> Evidence:
    """The paper's own numbers outlast a correction of the controls."""
    if not is_outdated(run.finished, stage):
        return evidence
    return {name: measure for name, measure in evidence.items() if name.startswith("paper/")}


def derive_tables(run: RunFolder, settings: Settings) -> None:
    """Join the finished interventions into whole tables, and judge the claims on all evidence."""
    finished, model, tables = run.finished, model_name(run), _whole_tables(run)
    # The stages' own settings, so that a later command with another preset changes no verdict.
    if sources := [finished[name] for name in ("analyze", "plan") if name in finished]:
        resamples = max(stage["settings"]["resamples"] for stage in sources)
        settings = replace(settings, resamples=resamples, seed=sources[0]["seed"])
    findings = summarise_effects(tables, settings)
    if (answers := _stage_table(run, "answers", "answers")) is not None:
        findings.add(summarise_answers(answers, tables.get("answer_patching"), settings))
    findings.tables["interventions_skipped"] = _skipped(run)
    evidence = _still_valid(findings.evidence, run, "plan")
    if (analysed := _stage_table(run, "analyze", "analysis_evidence")) is not None:
        evidence = _still_valid(read_evidence(analysed), run, "analyze") | evidence
    verdicts = judge(
        evidence,
        model,
        settings,
        spelling=saved_spelling(run),
        with_published=has_papers_design(run.table("stimuli")),
        layers=layer_list(finished["plan"]["settings"]["layers"]) if "plan" in finished else "",
    )
    findings.add(verdicts)
    findings.tables |= tables
    findings.write(run, {"model": model}, evidence="intervention_evidence", derived=True)
