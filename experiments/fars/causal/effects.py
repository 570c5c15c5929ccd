"""Run many named edits of the last token, and tabulate what each does to the output."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from experiments.console import progress
from experiments.fars.causal.donors import Rows
from experiments.fars.design import Activations, Design
from experiments.method.intervene import Conditions, Interventions, Metric, intervene
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from llm_bridge.forward.effects import measure_effects
from llm_bridge.forward.paths import PathChoice
from llm_bridge.model import HookedModel
from stats.edits import CLEAN, Edit, Intervention, Site, at_marks, change_of
from stats.inputs import Inputs

Measured = tuple[pd.DataFrame, PathChoice]

_PATH = "path"


@dataclass(frozen=True)
class Extraction:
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
    intervention: Intervention
    draw: int = 0
    donor: str | None = None
    donor_rows: Rows | None = None


def divergence(inputs: Inputs, references: Sequence[Intervention]) -> Metric:
    """The top-ten overlap and the KL divergence of the next token, from each reference's."""

    def reduce(logits: torch.Tensor) -> Float[torch.Tensor, "intervention 2 reference"]:
        count = len(logits) - len(references)
        return torch.stack(measure_effects(logits[:count], logits[count:]), dim=1)

    def measure(
        model: Any, each: Interventions
    ) -> Float[np.ndarray, "intervention text 2 reference"]:
        return model.logits(inputs, [*each, *references], reduce).swapaxes(0, 1)

    return measure


def in_pieces(
    rows: Rows, measure: Callable[[Rows], Piece], keep: Keep, size: int = 27, title: str = "Texts"
) -> list[Piece]:
    """`measure` on `size` of the rows at a time, so that a stage can resume."""
    pieces = []
    with progress(title, len(rows)) as advance:
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            pieces.append(keep(start, partial(measure, chosen)))
            advance(len(chosen))
    return pieces


def _measure(
    extraction: Extraction, targets: Rows, variants: Sequence[Variant], chosen: Rows
) -> Piece:
    """Each measure as `[chosen target, variant]`, and the path that the model ran on as JSON."""
    activations, rows = extraction.activations, targets[chosen]
    lent = [variant.donor_rows for variant in variants if variant.donor_rows is not None]
    donors, last = {id(each): each for each in lent}, Site(activations.shape[1] - 1)
    # The references: the clean output, then each donor's, which its last activation gives exactly.
    references = [CLEAN, *(Edit.swap(last, activations[at[chosen], -1]) for at in donors.values())]
    inputs = Inputs.at_last_tokens([extraction.prompts[row] for row in rows])
    edited: list[Intervention] = [at_marks(variant.intervention, chosen) for variant in variants]
    conditions: Conditions[str] = {"edited": edited, "clean": CLEAN}
    found = intervene(extraction.model, divergence(inputs, references), conditions)
    overlap, kl = found["edited"].transpose(2, 1, 0, 3)
    clean_overlap, clean_kl = found["clean"].swapaxes(0, 1)

    changes = map(change_of, edited, (activations[rows, variant.layer] for variant in variants))
    norms = np.stack([np.linalg.norm(change, axis=1) for change in changes], axis=1)
    piece = {"overlap": overlap[..., 0], "kl": kl[..., 0], "change_norm": norms.astype(np.float32)}
    if donors:
        own = [1 + list(donors).index(id(each)) for each in lent]
        piece["unpatched_overlap"] = clean_overlap[:, own]
        piece["donor_shift"] = clean_kl[:, own] - kl[:, np.arange(len(variants)), own]
    assert extraction.model.path is not None
    path = json.dumps(asdict(extraction.model.path))
    return piece | {_PATH: np.frombuffer(path.encode(), np.uint8)}


def measure_variants(
    extraction: Extraction, targets: Rows, variants: Sequence[Variant], keep: Keep = keep_nothing
) -> Measured:
    """One row for each target and variant, and the slowest path that the model ran on."""
    measure = partial(_measure, extraction, targets, variants)
    pieces = in_pieces(np.arange(len(targets)), measure, keep)
    paths = [PathChoice(**json.loads(piece.pop(_PATH).tobytes())) for piece in pieces]
    values = {name: np.concatenate([piece[name] for piece in pieces]).ravel() for name in pieces[0]}

    labels = pd.DataFrame(map(vars, extraction.design.stimuli))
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
