"""The stages that work from a run folder's saved activations, and need no model."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

import stats
from experiments.console import note, progress
from experiments.fars.design import Activations, Design, DesignError, RowCodes
from experiments.fars.geometry import analysis
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.full_space import SURFACE_COLUMNS
from experiments.fars.geometry.spelling import spelling_scores
from experiments.fars.settings import Settings
from experiments.fars.stages.constant_layers import constant_layers, with_layer_numbers
from experiments.method.checks import evidence_table
from experiments.method.findings import Findings
from experiments.run_folder.edited_table import MEND
from experiments.run_folder.folder import RunFolder, Stage, unique_slug
from experiments.study import Study
from llm_bridge.stimuli.stimulus import Stimulus, digest
from stats.errors import InputError

ARRAYS = {"trained": "arrays/activations.safetensors", "untrained": "arrays/untrained.safetensors"}
BASES = "arrays/bases.safetensors"

_MAX_CENTROIDS = 1000


def stage_name(kind: str, label: str) -> str:
    return f"{kind}-{unique_slug(label)}"


def model_name(run: RunFolder) -> str:
    return run.finished["extract"]["settings"]["model"]


def study(run: RunFolder) -> Study:
    return Study(run, {"model": model_name(run)})


def activations(run: RunFolder, features: str = "trained") -> Activations:
    return run.arrays(ARRAYS[features])["activations"]


def design(run: RunFolder) -> Design:
    rows = run.table("stimuli")[["concept", "instance", "form", "text", "domain"]]
    return Design.of([Stimulus(*row) for row in rows.itertuples(index=False)])


def extracted_design(run: RunFolder) -> Design:
    """The design, for work that pairs its rows with the activations."""
    found, extracted = design(run), run.finished["extract"]["inputs"]["stimuli"]
    if "tables/stimuli.csv" in run.edited_tables() and digest(found.stimuli) != extracted:
        raise InputError(
            f"{run.path / 'tables/stimuli.csv'} was sorted or changed, so its rows do not match "
            f"the activations. {MEND}"
        )
    return found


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


def ensure_bases(run: RunFolder, x: Activations, settings: Settings) -> None:
    labels = design(run)
    constant = constant_layers(x, labels)
    layers = [layer for layer in range(x.shape[1]) if layer not in constant]

    def measure() -> Findings:
        for layer, reason in constant.items():
            note(f"  Layer {layer} has no basis: it is {reason}.")
        arrays = {}
        for name, codes, k in (("fars", labels.concept, settings.k), ("form", labels.form, None)):
            if not 2 <= codes.max() + 1 <= _MAX_CENTROIDS:
                note(f"  Skipped the {name} basis: it needs from 2 to {_MAX_CENTROIDS} labels.")
            elif layers:
                arrays[f"{name}_basis"], arrays[f"{name}_mean"] = _bases(x, codes, k, layers)
        return Findings(arrays=arrays)

    stage = Stage(
        name="bases",
        title="fit of the subspaces",
        settings=settings.pick("k") | {"constant_layers": sorted(constant)},
        needs=["extract"],
        arrays=BASES,
    )
    study(run).ensure(stage, measure)


def ensure_spelling(run: RunFolder, settings: Settings) -> None:
    """Every controlled verdict depends on whether spelling alone beats chance."""
    stage = Stage(
        name="spelling", title="test of spelling alone", needs=["extract"], tables=["spelling"]
    )
    if settings.controlled:
        study(run).ensure(stage, lambda: Findings({"spelling": spelling_scores(design(run))}))


def ensure_analysis(
    run: RunFolder, settings: Settings, held: Mapping[str, Activations] = {}
) -> None:
    """`held` has those of the run's activations that are already in memory."""
    ensure_spelling(run, settings)
    labels = design(run)
    held_out = settings.controlled and not labels.why_no_controls
    models = ["trained", "untrained"] if held_out and "untrained" in run.finished else ["trained"]
    features = {name: held[name] if name in held else activations(run, name) for name in models}
    # A model and its control are compared on the same layers.
    constant = constant_layers(features["trained"], labels)
    if "untrained" in features:
        for layer, reason in constant_layers(features["untrained"], labels).items():
            constant.setdefault(layer, f"{reason} in the untrained model")
    layers = _varying(range(features["trained"].shape[1]), constant)
    if constant:
        features = {name: x[:, layers] for name, x in features.items()}

    def measure() -> Findings:
        table, findings = run.table("stimuli"), Findings()
        surface = table[SURFACE_COLUMNS].to_numpy(float) if "tokens" in table else None
        for layer in sorted(constant):
            findings.skip(f"layer {layer}", f"it is {constant[layer]}")
        with progress("Analyses", analysis.STEPS * (2 if held_out else 1)) as advance:
            ready = {name: Features.of(x) for name, x in features.items()}
            findings.add(
                analysis.paper_analysis(ready["trained"], labels, surface, settings, advance)
            )
            if settings.controlled:
                findings.add(analysis.controlled_analysis(ready, labels, settings, advance))
        tables = {
            name: with_layer_numbers(found, layers) for name, found in findings.tables.items()
        }
        return Findings(tables | {"analysis_evidence": evidence_table(findings.evidence)})

    names = ("protocol", "k", "alpha", "permutations", "refits", "resamples", "left_out", "splits")
    stage = Stage(
        name="analyze",
        title="analysis of the geometry",
        settings=settings.pick(*names) | {"constant_layers": sorted(constant)},
        seed=settings.seed,
        needs=["extract", *models[1:]],
        tables=analysis.TABLES,
    )
    study(run).ensure(stage, measure)


def ensure_part(run: RunFolder, stage: Stage, measure: Callable[[], Findings]) -> bool:
    """For a stage that the stimuli may not support. Returns whether it has a table."""

    def attempt() -> Findings:
        try:
            return measure()
        except DesignError as error:
            note(f"  Skipped: {error}")
            return Findings(details={"skipped": str(error)})

    return bool(study(run).ensure(stage, attempt)["outputs"])
