"""Run many named edits of the last token, and tabulate what each does to the output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from experiments.console import progress
from experiments.fars.causal.donors import Rows
from experiments.fars.design import Activations, Design
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from llm_bridge.forward.effects import measure_effects
from llm_bridge.forward.paths import PathChoice
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.inputs import Inputs

Measured = tuple[pd.DataFrame, PathChoice]

_TARGETS_A_PIECE = 27
_PATH = "path"


@dataclass(frozen=True)
class Recording:
    """A model, and the tokens and activations of a design's stimuli in it, by row."""

    model: HookedModel
    design: Design
    prompts: Mapping[int, Sequence[int]]
    activations: Activations


@dataclass(frozen=True)
class Variant:
    """One method at one layer, for every target."""

    layer: int
    method: str
    vectors: Float[np.ndarray, "target width"]
    """Each target's new activation. Held-out methods fit another subspace for each part of the
    targets, so the model is handed the result and not a basis."""
    draw: int = 0
    donor: str | None = None
    donor_rows: Rows | None = None


def _measure(
    recording: Recording, targets: Rows, variants: Sequence[Variant], chosen: slice
) -> Piece:
    """Each measure as `[chosen target, variant]`, and the path that the model ran on as JSON."""
    activations, rows, count = recording.activations, targets[chosen], len(variants)
    last = Site(activations.shape[1] - 1)
    lent = [variant.donor_rows for variant in variants if variant.donor_rows is not None]
    donors = {id(donor_rows): donor_rows for donor_rows in lent}
    edits = [Edit.swap(Site(variant.layer), variant.vectors[chosen]) for variant in variants]
    # The references: the clean output, then each donor's, which its last activation gives exactly.
    edits.append(Edit(last))
    edits += [Edit.swap(last, activations[lenders[chosen], -1]) for lenders in donors.values()]

    inputs, found = Inputs.at_last_tokens([recording.prompts[row] for row in rows]), {}
    for text, logits in recording.model.logits(inputs, edits):
        found[text] = torch.stack(measure_effects(logits[: count + 1, 0], logits[count:, 0]))
    overlap, kl = torch.stack([found[text] for text in range(len(rows))], dim=1).cpu().numpy()
    changes = (variant.vectors[chosen] - activations[rows, variant.layer] for variant in variants)
    piece = {
        "overlap": overlap[:, :count, 0],
        "kl": kl[:, :count, 0],
        "change_norm": np.stack([np.linalg.norm(change, axis=1) for change in changes], axis=1),
    }
    if donors:
        reference = [1 + list(donors).index(id(donor_rows)) for donor_rows in lent]
        piece["unpatched_overlap"] = overlap[:, count, reference]
        piece["donor_shift"] = kl[:, count, reference] - kl[:, np.arange(count), reference]
    assert recording.model.path is not None
    path = json.dumps(asdict(recording.model.path))
    return piece | {_PATH: np.frombuffer(path.encode(), np.uint8)}


def measure_variants(
    recording: Recording, targets: Rows, variants: Sequence[Variant], keep: Keep = keep_nothing
) -> Measured:
    """One row for each target and variant, and the slowest path that the model ran on."""
    pieces = []
    with progress("Variants", len(targets) * len(variants)) as advance:
        for start in range(0, len(targets), _TARGETS_A_PIECE):
            chosen = slice(start, start + _TARGETS_A_PIECE)
            pieces.append(keep(start, partial(_measure, recording, targets, variants, chosen)))
            advance(len(targets[chosen]) * len(variants))
    paths = [PathChoice(**json.loads(piece.pop(_PATH).tobytes())) for piece in pieces]
    values = {name: np.concatenate([piece[name] for piece in pieces]).ravel() for name in pieces[0]}

    labels = pd.DataFrame(map(vars, recording.design.stimuli))
    each_variant = pd.DataFrame(
        {"layer": variant.layer, "method": variant.method, "draw": variant.draw}
        for variant in variants
    )
    each_target = labels.loc[targets, ["concept", "instance", "domain"]]
    table = each_target.merge(each_variant, how="cross")[[*each_variant, *each_target]]
    table = table.assign(overlap=values["overlap"], kl=values["kl"])
    table["change_norm"] = values["change_norm"]
    if lent := [variant.donor_rows for variant in variants if variant.donor_rows is not None]:
        donors = labels.loc[np.stack(lent, axis=1).ravel()]
        table = table.assign(
            donor=[variant.donor for variant in variants] * len(targets),
            donor_concept=donors["concept"].to_numpy(),
            donor_instance=donors["instance"].to_numpy(),
            unpatched_overlap=values["unpatched_overlap"],
            donor_shift=values["donor_shift"],
        )
    return table, max(paths, key=lambda path: (len(path.rejected), path.error))
