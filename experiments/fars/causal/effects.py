"""Run many named edits of the last token, and tabulate what each does to the output."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from experiments.fars.causal.donors import Rows
from experiments.fars.design import Activations, Design
from experiments.pages.console import progress
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from llm_bridge.forward.effects import measure_effects
from llm_bridge.forward.patching import Patched, PathChoice

Measured = tuple[pd.DataFrame, PathChoice]
Runner = Callable[
    [Sequence[str], Int[np.ndarray, " variant"], Callable[[int], np.ndarray]], Iterator[Patched]
]

_TARGETS_A_PIECE = 27
_PATH = "path"


@dataclass(frozen=True)
class Edit:
    layer: int
    method: str
    vectors: Float[np.ndarray, "target width"]
    """Each target's new activation."""
    draw: int = 0
    donor: str | None = None
    donor_rows: Rows | None = None


def _measure(
    runner: Runner,
    activations: Activations,
    design: Design,
    targets: Rows,
    edits: Sequence[Edit],
    chosen: range,
) -> Piece:
    """Each measure as `[chosen target, edit]`, and the path that the model ran on as JSON."""
    last, count = activations.shape[1] - 1, len(edits)
    lenders = {id(e.donor_rows): e.donor_rows for e in edits if e.donor_rows is not None}
    # A donor's whole activation at the last layer gives exactly the donor's own output.
    layers = np.array([edit.layer for edit in edits] + [last] * len(lenders))
    reference = [1 + list(lenders).index(id(e.donor_rows)) for e in edits if lenders]

    def vectors_for(prompt: int) -> Float[np.ndarray, "variant width"]:
        donors = (activations[rows[chosen[prompt]], last] for rows in lenders.values())
        return np.vstack([*(edit.vectors[chosen[prompt]] for edit in edits), *donors])

    def change_norm(prompt: int) -> Float[np.ndarray, " edit"]:
        clean = activations[targets[chosen[prompt]], layers[:count]]
        return np.linalg.norm(vectors_for(prompt)[:count] - clean, axis=1)

    texts, found = [design.stimuli[row].text for row in targets[chosen]], {}
    for result in runner(texts, layers, vectors_for):
        references = torch.cat([result.clean[None], result.variants[count:]])
        # The clean output comes last, as a variant that changes nothing.
        parts = (
            measure_effects(own, references) for own in (result.variants[:count], references[:1])
        )
        found[result.prompt] = torch.cat([torch.stack(part) for part in parts], dim=1)
    prompts = range(len(chosen))
    overlap, kl = torch.stack([found[at] for at in prompts], dim=1).cpu().numpy()
    piece = {"overlap": overlap[:, :count, 0], "kl": kl[:, :count, 0]}
    piece["change_norm"] = np.stack([change_norm(at) for at in prompts])
    if lenders:
        piece["unpatched_overlap"] = overlap[:, count, reference]
        piece["donor_shift"] = kl[:, count, reference] - kl[:, np.arange(count), reference]
    return piece | {_PATH: np.frombuffer(json.dumps(asdict(result.path)).encode(), np.uint8)}


def run_edits(
    runner: Runner,
    activations: Activations,
    design: Design,
    targets: Rows,
    edits: Sequence[Edit],
    keep: Keep = keep_nothing,
) -> Measured:
    """One row for each target and edit, and the slowest path that the model ran on."""
    pieces, measure = [], partial(_measure, runner, activations, design, targets, edits)
    with progress("Variants", len(targets) * len(edits)) as advance:
        for start in range(0, len(targets), _TARGETS_A_PIECE):
            chosen = range(start, min(start + _TARGETS_A_PIECE, len(targets)))
            pieces.append(keep(start, partial(measure, chosen)))
            advance(len(chosen) * len(edits))
    paths = [PathChoice(**json.loads(piece.pop(_PATH).tobytes())) for piece in pieces]
    values = {name: np.concatenate([piece[name] for piece in pieces]).ravel() for name in pieces[0]}

    labels = pd.DataFrame(map(vars, design.stimuli))
    each_edit = pd.DataFrame({"layer": e.layer, "method": e.method, "draw": e.draw} for e in edits)
    each_target = labels.loc[targets, ["concept", "instance", "domain"]]
    table = each_target.merge(each_edit, how="cross")[[*each_edit, *each_target]]
    table = table.assign(**{name: values[name] for name in ("overlap", "kl", "change_norm")})
    if lent := [edit.donor_rows for edit in edits if edit.donor_rows is not None]:
        donors = labels.loc[np.stack(lent, axis=1).ravel()]
        table = table.assign(
            donor=[edit.donor for edit in edits] * len(targets),
            donor_concept=donors["concept"].to_numpy(),
            donor_instance=donors["instance"].to_numpy(),
            **{name: values[name] for name in ("unpatched_overlap", "donor_shift")},
        )
    return table, max(paths, key=lambda path: (len(path.rejected), path.error))
