"""Cross-form patching of one pair of forms: the paper's four methods, and their controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from experiments.console import note
from experiments.fars.causal.donors import Donors, Rows, find_donors
from experiments.fars.causal.effects import Extraction, Measured, Variant, measure_variants
from experiments.fars.causal.subspaces import by_part, concept_basis, held_out_rows, strict_bases
from experiments.fars.design import Design
from experiments.fars.settings import Settings
from experiments.method.controls import as_large_as, random_bases
from experiments.run_folder.pieces import Keep, keep_nothing
from stats.checks import Matrix
from stats.edits import Edit, Intervention, Site, change_of
from stats.subspace import Basis, leading_axes

SHARED_ENDING = "\nEnd."

_LEADING = ["pair", "concept", "instance", "layer", "method", "donor", "overlap", "kl"]


@dataclass(frozen=True)
class Method:
    name: str
    basis: Basis | list[Basis] | None = None
    """None stands for the whole vector, and a list has one for each part of the targets."""
    draw: int = 0
    strict: bool = False
    """Whether its donors are other instances."""
    along: Basis | None = None
    """For a control: the patch is in this subspace, and only as large as that in `basis`."""

    def patch(
        self, site: Site, x: Matrix, design: Design, targets: Rows, donors: Matrix
    ) -> Intervention:
        """`x` has every row's activation at the site, and `donors` one for each target."""
        if not isinstance(self.basis, list):
            return Edit.swap(site, donors, self.basis)
        swap = by_part((Edit.swap(site, donors, basis) for basis in self.basis), design, targets)
        if self.along is None:
            return swap
        directions = change_of(Edit.swap(site, donors, self.along), x[targets])
        return as_large_as(site, change_of(swap, x[targets]), directions)


def _methods(
    x: Matrix, design: Design, donors: Donors, layer: int, settings: Settings
) -> list[Method]:
    fars = concept_basis(x, design, settings.k)
    k, width = fars.shape
    randoms = random_bases(k, width, settings.random_draws, [settings.seed, layer])
    methods = [
        Method("full"),
        Method("fars", fars),
        Method("pca", leading_axes(x, k)),
        *(Method("random", basis, draw) for draw, basis in enumerate(randoms)),
    ]
    if not donors.strict:
        return methods
    others = held_out_rows(design, donors.targets)
    strict = strict_bases(x, design, donors.targets, k)
    return [
        *methods,
        Method("fars_held_out", [concept_basis(x, design, k, rows) for rows in others]),
        Method("pca_held_out", [leading_axes(x[rows], k) for rows in others]),
        Method("full_strict", strict=True),
        Method("fars_strict", strict, strict=True),
        Method("equal_norm", strict, strict=True, along=randoms[0]),
    ]


def _patch(
    extraction: Extraction,
    pair: str,
    donors: Donors,
    methods: Mapping[int, Sequence[Method]],
    keep: Keep,
) -> Measured:
    design, targets, variants = extraction.design, donors.targets, []
    source, target = design.split_pair(pair)
    if unserved := len(design.rows_of(target)) - len(targets):
        note(f"  Leaving out {unserved} of the {target} texts, which lack a donor in {source}")
    for layer, at_layer in methods.items():
        x = extraction.activations[:, layer]
        given = {kind: x[rows] for kind, rows in donors.rows.items()}
        for method, ((donor, strict), rows) in product(at_layer, donors.rows.items()):
            if strict == method.strict:
                patch = method.patch(Site(layer), x, design, targets, given[donor, strict])
                variants.append(Variant(layer, method.name, patch, method.draw, donor, rows))
    table, path = measure_variants(extraction, targets, variants, keep)
    table = table.assign(pair=pair, source=source, target=target)
    return table[[*_LEADING, *table.columns.drop(_LEADING)]], path


def patch_pair(
    extraction: Extraction,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    design, activations = extraction.design, extraction.activations
    donors = find_donors(design, pair, settings)
    methods = {
        layer: _methods(activations[:, layer].astype(np.float64), design, donors, layer, settings)
        for layer in layers
    }
    return _patch(extraction, pair, donors, methods, keep)


def replace_whole(
    extraction: Extraction,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> Measured:
    """Full replacement alone, which needs the activations of only the pair's two forms."""
    donors = find_donors(extraction.design, pair, settings)
    methods = [Method("full"), Method("full_strict", strict=True)]
    return _patch(extraction, pair, donors, dict.fromkeys(layers, methods), keep)
