"""Remove the concept or form subspace from the last token, beside random ones of equal variance."""

from collections.abc import Sequence

import numpy as np

import stats
from experiments.fars.causal.donors import Rows
from experiments.fars.causal.effects import Edit, Measured, Runner, run_edits
from experiments.fars.causal.patch import concept_basis
from experiments.fars.design import PARTS, Activations, Design
from experiments.fars.settings import Settings
from experiments.run_folder.pieces import Keep, keep_nothing
from stats.checks import Matrix
from stats.subspace import variance_matched_bases


def _edits(x: Matrix, design: Design, targets: Rows, layer: int, settings: Settings) -> list[Edit]:
    bases = {"fars": concept_basis(x, design, slice(None), settings.k)}
    if len(design.forms) > 1:
        bases["form"] = stats.centroid_pca(x, design.form).basis
    edits = [Edit(layer, name, stats.ablate(x[targets], basis)) for name, basis in bases.items()]
    if not settings.controlled:
        return edits
    mean = x.mean(axis=0)
    for name, basis in bases.items():
        edits.append(Edit(layer, f"{name}_mean", stats.ablate(x[targets], basis, mean)))
    if design.why_no_controls or len(targets) < PARTS:
        return edits
    # Centred on the form's own mean: the overall mean would also remove what marks the form.
    own = x[targets]
    rng = np.random.default_rng([settings.seed, layer])
    vectors = np.empty((1 + settings.random_draws, *own.shape), dtype=np.float32)
    for part in np.unique(design.part[targets]):
        held_out = concept_basis(x, design, design.part != part, settings.k)
        scored = design.part[targets] == part
        matched = variance_matched_bases(
            own, held_out, settings.random_draws, rows=scored, seed=rng
        )
        for index, basis in enumerate([held_out, *matched]):
            vectors[index, scored] = stats.ablate(own[scored], basis, own.mean(axis=0))
    return [
        *edits,
        Edit(layer, "fars_held_out", vectors[0]),
        *(Edit(layer, "equal_variance", own, draw) for draw, own in enumerate(vectors[1:])),
    ]


def ablate_form(
    runner: Runner,
    activations: Activations,
    design: Design,
    form: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    targets = design.rows_of(form)
    edits = [
        edit
        for layer in layers
        for edit in _edits(
            activations[:, layer].astype(np.float64), design, targets, layer, settings
        )
    ]
    table, path = run_edits(runner, activations, design, targets, edits, keep)
    table.insert(0, "form", form)
    return table, path
