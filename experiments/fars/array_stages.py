"""The stages that work from a run folder's saved activations, and need no model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

import stats
from experiments.console import note, progress
from experiments.fars.causal.summary import summarise_effects
from experiments.fars.claims import judge
from experiments.fars.constant_layers import constant_layers, with_layer_numbers
from experiments.fars.design import Activations, Design, RowCodes
from experiments.fars.geometry import analysis
from experiments.fars.geometry.full_space import SURFACE_COLUMNS
from experiments.fars.settings import Settings
from experiments.method.checks import read_evidence
from experiments.method.findings import Findings
from experiments.run_folder.files import write_arrays
from experiments.run_folder.folder import RunFolder, Stage
from llm_bridge.stimuli.stimulus import Stimulus
from stats.errors import InputError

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


def _leaving_out(constant: Collection[int]) -> dict[str, Any]:
    """As a stage's setting. It is listed only when set, so that other runs keep their keys."""
    return {"constant_layers": sorted(constant)} if constant else {}


def _varying(layers: Sequence[int], constant: dict[int, str]) -> list[int]:
    kept = [layer for layer in layers if layer not in constant]
    if not kept:
        raise InputError(
            f"Every layer to study is constant: layer {layers[0]} is {constant[layers[0]]}. "
            "Give other layers, or texts that differ."
        )
    return kept


def layers_to_patch(run: RunFolder, layers: Sequence[int]) -> list[int]:
    """Those of `layers` in which a subspace can be fitted."""
    constant = constant_layers(activations(run), design(run))
    kept = _varying(layers, constant)
    for layer in sorted(set(layers) - set(kept)):
        note(f"Leaving layer {layer} out of patching and ablation: it is {constant[layer]}.")
    return kept


def _bases(
    x: Activations, codes: RowCodes, k: int | None, layers: Sequence[int]
) -> tuple[Float[np.ndarray, "layer k width"], Float[np.ndarray, "layer width"]]:
    """Any other layer has a basis of zeros, so that each keeps its index."""
    fits = [stats.centroid_pca(x[:, layer], codes) for layer in layers]
    rank = min(len(fit.basis[:k]) for fit in fits)
    basis, mean = np.zeros((x.shape[1], rank, x.shape[2]), np.float32), x.mean(axis=0)
    basis[layers] = [fit.basis[:rank] for fit in fits]
    mean[layers] = [fit.mean for fit in fits]
    return basis, mean


def ensure_bases(run: RunFolder, settings: Settings) -> None:
    x, labels = activations(run), design(run)
    constant = constant_layers(x, labels)
    layers = [layer for layer in range(x.shape[1]) if layer not in constant]

    def compute() -> None:
        for layer, reason in constant.items():
            note(f"  Layer {layer} has no basis: it is {reason}.")
        arrays = {}
        for name, codes, k in (("fars", labels.concept, settings.k), ("form", labels.form, None)):
            if not 2 <= codes.max() + 1 <= _MAX_CENTROIDS:
                note(f"  Skipped the {name} basis: it needs from 2 to {_MAX_CENTROIDS} labels.")
            elif layers:
                arrays[f"{name}_basis"], arrays[f"{name}_mean"] = _bases(x, codes, k, layers)
        write_arrays(run.path / BASES, arrays)

    stage = Stage(
        name="bases",
        settings=settings.pick("k") | _leaving_out(constant),
        seed=0,
        needs=["extract"],
        outputs=[BASES],
    )
    run.ensure(stage, compute)


def ensure_analysis(run: RunFolder, settings: Settings) -> None:
    labels = design(run)
    held_out = settings.controlled and not labels.why_no_controls
    models = ["trained", "untrained"] if held_out and "untrained" in run.finished else ["trained"]
    steps = analysis.PAPER_STEPS + (2 * (len(models) + 1) if held_out else 0)
    features = {name: activations(run, name) for name in models}
    # A model and its control are compared on the same layers.
    constant = constant_layers(features["trained"], labels)
    if "untrained" in features:
        for layer, reason in constant_layers(features["untrained"], labels).items():
            constant.setdefault(layer, f"{reason} in the untrained model")
    layers = _varying(range(features["trained"].shape[1]), constant)
    if constant:
        features = {name: x[:, layers] for name, x in features.items()}

    def compute() -> None:
        table, findings = run.table("stimuli"), Findings()
        surface = table[SURFACE_COLUMNS].to_numpy(float) if "tokens" in table else None
        for layer in sorted(constant):
            findings.skip(f"layer {layer}", f"it is {constant[layer]}")
        with progress("Analyses", steps) as advance:
            findings.add(
                analysis.paper_analysis(features["trained"], labels, surface, settings, advance)
            )
            if settings.controlled:
                findings.add(analysis.controlled_analysis(features, labels, settings, advance))
        findings.tables = {
            name: with_layer_numbers(found, layers) for name, found in findings.tables.items()
        }
        findings.write(run, {"model": model_name(run)}, evidence="analysis_evidence")

    names = ("protocol", "k", "alpha", "permutations", "refits", "resamples", "left_out", "splits")
    stage = Stage(
        name="analyze",
        settings=settings.pick(*names) | _leaving_out(constant),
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
