"""The stages that work from a run folder's saved activations, and need no model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import stats
from experiments.console import note, progress
from experiments.fars.causal.summary import summarise_effects
from experiments.fars.claims import judge
from experiments.fars.design import Activations, Design
from experiments.fars.geometry import analysis
from experiments.fars.geometry.full_space import SURFACE_COLUMNS
from experiments.fars.settings import Settings
from experiments.method.checks import read_evidence
from experiments.run_folder.files import write_arrays
from experiments.run_folder.folder import RunFolder, Stage
from llm_bridge.stimuli.stimulus import Stimulus

ARRAYS = {"trained": "arrays/activations.safetensors", "untrained": "arrays/untrained.safetensors"}
BASES = "arrays/bases.safetensors"

_MAX_CENTROIDS = 1000
_PARTS = {"patch": "patching", "ending": "patching_shared_ending", "ablate": "ablation"}


def model_name(run: RunFolder) -> str:
    return run.finished["extract"]["settings"]["model"]


def activations(run: RunFolder, features: str = "trained") -> Activations:
    return run.arrays(ARRAYS[features])["activations"]


def design(run: RunFolder) -> Design:
    rows = run.table("stimuli")[["concept", "instance", "form", "text", "domain"]]
    return Design.of([Stimulus(*row) for row in rows.itertuples(index=False)])


def ensure_bases(run: RunFolder, settings: Settings) -> None:
    def compute() -> None:
        layers, labels = activations(run).swapaxes(0, 1), design(run)
        arrays = {}
        for name, codes, k in (("fars", labels.concept, settings.k), ("form", labels.form, None)):
            if not 2 <= codes.max() + 1 <= _MAX_CENTROIDS:
                note(f"  Skipped the {name} basis: it needs from 2 to {_MAX_CENTROIDS} labels.")
                continue
            fits = [stats.centroid_pca(x, codes) for x in layers]
            rank = min(len(fit.basis[:k]) for fit in fits)
            arrays[f"{name}_basis"] = np.stack([fit.basis[:rank] for fit in fits], dtype=np.float32)
            arrays[f"{name}_mean"] = np.stack([fit.mean for fit in fits], dtype=np.float32)
        write_arrays(run.path / BASES, arrays)

    stage = Stage(
        name="bases", settings=settings.pick("k"), seed=0, needs=["extract"], outputs=[BASES]
    )
    run.ensure(stage, compute)


def ensure_analysis(run: RunFolder, settings: Settings) -> None:
    labels = design(run)
    held_out = settings.controlled and not labels.why_no_controls
    models = ["trained", "untrained"] if held_out and "untrained" in run.finished else ["trained"]
    steps = analysis.PAPER_STEPS + (2 * (len(models) + 1) if held_out else 0)

    def compute() -> None:
        features, table = {name: activations(run, name) for name in models}, run.table("stimuli")
        surface = table[SURFACE_COLUMNS].to_numpy(float) if "tokens" in table else None
        with progress("Analyses", steps) as advance:
            findings = analysis.paper_analysis(
                features["trained"], labels, surface, settings, advance
            )
            if settings.controlled:
                findings.add(analysis.controlled_analysis(features, labels, settings, advance))
        findings.write(run, {"model": model_name(run)}, evidence="analysis_evidence")

    names = ("protocol", "k", "alpha", "permutations", "refits", "resamples", "left_out", "splits")
    stage = Stage(
        name="analyze",
        settings=settings.pick(*names),
        seed=settings.seed,
        needs=["extract", *models[1:]],
        outputs=[f"tables/{name}.csv" for name in analysis.TABLES],
    )
    run.ensure(stage, compute)


def derive_tables(run: RunFolder, settings: Settings) -> None:
    """Join the finished interventions into whole tables, and judge the claims on all evidence."""
    finished, model, tables = run.finished, model_name(run), {}
    for kind, name in _PARTS.items():
        records = [record for stage, record in finished.items() if stage.startswith(f"{kind}-")]
        parts = [
            run.table(f"parts/{Path(file).stem}")
            for record in records
            for file in record["outputs"]
        ]
        if parts:
            tables[name] = pd.concat(parts, ignore_index=True)
    # The stages' own settings, so that a later command with another preset changes no verdict.
    if sources := [finished[name] for name in ("analyze", "plan") if name in finished]:
        resamples = max(stage["settings"]["resamples"] for stage in sources)
        settings = replace(settings, resamples=resamples, seed=sources[0]["seed"])
    findings = summarise_effects(tables, settings)
    skipped = [
        {"analysis": stage, "reason": record["details"]["skipped"]}
        for stage, record in finished.items()
        if "skipped" in record["details"]
    ]
    if skipped:
        findings.tables["interventions_skipped"] = pd.DataFrame(skipped)
    written = "tables/analysis_evidence.csv" in finished.get("analyze", {}).get("outputs", ())
    analysed = read_evidence(run.table("analysis_evidence")) if written else {}
    findings.add(judge(analysed | findings.evidence, model, settings))
    findings.tables |= tables
    findings.write(run, {"model": model}, evidence="intervention_evidence", derived=True)
