"""Run many named edits of the last token, and tabulate what each does to the output."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from experiments.common.console import progress
from experiments.common.pieces import Keep, Piece, keep_nothing
from experiments.fars.design import Activations, Design
from experiments.fars.donors import Rows
from llm_bridge.effects import measure_effects
from llm_bridge.patching import Patched, PathChoice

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

    found = {}
    for result in runner(
        [design.stimuli[row].text for row in targets[chosen]], layers, vectors_for
    ):
        references = torch.cat([result.clean[None], result.variants[count:]])
        effects = measure_effects(result.variants[:count], references)
        clean = activations[targets[chosen[result.prompt]], layers[:count]]
        own = found[result.prompt] = {
            "overlap": effects.overlap[:, 0],
            "kl": effects.kl[:, 0],
            "change_norm": np.linalg.norm(vectors_for(result.prompt)[:count] - clean, axis=1),
        }
        if lenders:
            unpatched = measure_effects(result.clean[None], references)
            own["unpatched_overlap"] = unpatched.overlap[0, reference]
            own["donor_shift"] = (
                unpatched.kl[0, reference] - effects.kl[np.arange(count), reference]
            )
    piece = {name: np.stack([found[at][name] for at in range(len(chosen))]) for name in own}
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
