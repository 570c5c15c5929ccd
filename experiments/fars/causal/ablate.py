"""Remove the concept or form subspace from the last token, beside random ones of equal variance."""

from collections.abc import Sequence

import numpy as np

import stats
from experiments.fars.causal.donors import Rows
from experiments.fars.causal.effects import Measured, Recording, Variant, measure_variants
from experiments.fars.causal.patch import concept_basis
from experiments.fars.design import PARTS, Design
from experiments.fars.settings import Settings
from experiments.run_folder.pieces import Keep, keep_nothing
from stats.checks import Matrix
from stats.subspace import variance_matched_bases


def _variants(
    x: Matrix, design: Design, targets: Rows, layer: int, settings: Settings
) -> list[Variant]:
    bases = {"fars": concept_basis(x, design, slice(None), settings.k)}
    if len(design.forms) > 1:
        bases["form"] = stats.centroid_pca(x, design.form).basis
    variants = [
        Variant(layer, name, stats.ablate(x[targets], basis)) for name, basis in bases.items()
    ]
    if not settings.controlled:
        return variants
    mean = x.mean(axis=0)
    for name, basis in bases.items():
        variants.append(Variant(layer, f"{name}_mean", stats.ablate(x[targets], basis, mean)))
    if design.why_no_controls or len(targets) < PARTS:
        return variants
    # Centred on the form's own mean: the overall mean would also remove what marks the form.
    in_form, other_forms = x[targets], design.form != design.form[targets[0]]
    rng = np.random.default_rng([settings.seed, layer])
    vectors = np.empty((1 + settings.random_draws, *in_form.shape), dtype=np.float32)
    for part in np.unique(design.part[targets]):
        held_out = concept_basis(x, design, other_forms & (design.part != part), settings.k)
        scored = design.part[targets] == part
        matched = variance_matched_bases(
            in_form, held_out, settings.random_draws, rows=scored, seed=rng
        )
        for index, basis in enumerate([held_out, *matched]):
            vectors[index, scored] = stats.ablate(in_form[scored], basis, in_form.mean(axis=0))
    return [
        *variants,
        Variant(layer, "fars_held_out", vectors[0]),
        *(
            Variant(layer, "equal_variance", ablated, draw)
            for draw, ablated in enumerate(vectors[1:])
        ),
    ]


def ablate_form(
    recording: Recording,
    form: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    design, activations = recording.design, recording.activations
    targets = design.rows_of(form)
    variants = [
        variant
        for layer in layers
        for variant in _variants(
            activations[:, layer].astype(np.float64), design, targets, layer, settings
        )
    ]
    table, path = measure_variants(recording, targets, variants, keep)
    table.insert(0, "form", form)
    return table, path
