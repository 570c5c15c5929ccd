"""Remove the concept or form subspace from the last token, beside random ones of equal variance."""

from collections.abc import Sequence

import numpy as np

from experiments.fars.causal.donors import Rows
from experiments.fars.causal.effects import Extraction, Measured, Variant, measure_variants
from experiments.fars.causal.subspaces import by_part, concept_basis, held_out_rows, label_basis
from experiments.fars.design import PARTS, Design
from experiments.fars.settings import Settings
from experiments.run_folder.pieces import Keep, keep_nothing
from stats.checks import Matrix
from stats.edits import Edit, Site
from stats.erasure import Eraser
from stats.subspace import variance_matched_bases


def _variants(
    x: Matrix, design: Design, targets: Rows, layer: int, settings: Settings
) -> list[Variant]:
    site, bases = Site(layer), {"fars": concept_basis(x, design, settings.k)}
    if len(design.forms) > 1:
        bases["form"] = label_basis(x, design.form, design)
    erasers = {name: Eraser.along(basis) for name, basis in bases.items()}
    if settings.controlled:
        erasers |= {f"{name}_mean": Eraser.along(at, x.mean(axis=0)) for name, at in bases.items()}
    variants = [Variant(layer, name, Edit.erase(site, eraser)) for name, eraser in erasers.items()]
    if not settings.controlled or design.why_no_controls or len(targets) < PARTS:
        return variants

    # Centred on the form's own mean: the overall mean would also remove what marks the form.
    in_form = x[targets]
    rng = np.random.default_rng([settings.seed, layer])
    draws = settings.random_draws
    edits = [[Edit(site)] * PARTS for _ in range(1 + draws)]
    for part in np.unique(design.part[targets]):
        held_out = concept_basis(x, design, settings.k, held_out_rows(design, targets)[part])
        scored = design.part[targets] == part
        matched = variance_matched_bases(in_form, held_out, draws, rows=scored, seed=rng)
        for of_draw, basis in zip(edits, [held_out, *matched], strict=True):
            of_draw[part] = Edit.erase(site, Eraser.along(basis, in_form.mean(axis=0)))
    own, *controls = (by_part(of_draw, design, targets) for of_draw in edits)
    variants.append(Variant(layer, "fars_held_out", own))
    return variants + [
        Variant(layer, "equal_variance", at, draw) for draw, at in enumerate(controls)
    ]


def ablate_form(
    extraction: Extraction,
    form: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    design, activations = extraction.design, extraction.activations
    targets = design.rows_of(form)
    variants = [
        variant
        for layer in layers
        for variant in _variants(
            activations[:, layer].astype(np.float64), design, targets, layer, settings
        )
    ]
    table, path = measure_variants(extraction, targets, variants, keep)
    table.insert(0, "form", form)
    return table, path
