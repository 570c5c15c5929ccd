"""Run many named edits of the last token, and tabulate what each does to the output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from experiments.fars.design import Activations, Design
from llm_bridge.effects import measure_effects
from llm_bridge.patching import Patched, PathChoice

Rows = Int[np.ndarray, " target"]
Measured = tuple[pd.DataFrame, PathChoice]
Runner = Callable[
    [Sequence[str], Int[np.ndarray, " variant"], Callable[[int], np.ndarray]], Iterator[Patched]
]


@dataclass(frozen=True)
class Edit:
    layer: int
    method: str
    vectors: Float[np.ndarray, "target width"]
    """Each target's new activation."""
    draw: int = 0
    donor: str | None = None
    donor_rows: Rows | None = None


def run_edits(
    runner: Runner, activations: Activations, design: Design, targets: Rows, edits: Sequence[Edit]
) -> Measured:
    """One row for each target and edit, and the path that the model ran on."""
    last = activations.shape[1] - 1
    lenders = {id(e.donor_rows): e.donor_rows for e in edits if e.donor_rows is not None}
    # A donor's whole activation at the last layer gives exactly the donor's own output.
    layers = np.array([edit.layer for edit in edits] + [last] * len(lenders))
    reference = [1 + list(lenders).index(id(e.donor_rows)) for e in edits if lenders]
    labels = pd.DataFrame({"layer": e.layer, "method": e.method, "draw": e.draw} for e in edits)
    changes = {}

    def vectors_for(target: int) -> Float[np.ndarray, "variant width"]:
        vectors = np.stack([edit.vectors[target] for edit in edits])
        clean = activations[targets[target], layers[: len(edits)]]
        changes[target] = np.linalg.norm(vectors - clean, axis=1)
        return np.vstack([vectors, *(activations[rows[target], last] for rows in lenders.values())])

    tables = {}
    for result in runner([design.stimuli[row].text for row in targets], layers, vectors_for):
        target, stimulus = result.prompt, design.stimuli[targets[result.prompt]]
        references = torch.cat([result.clean[None], result.variants[len(edits) :]])
        effects = measure_effects(result.variants[: len(edits)], references)
        columns = {
            "concept": stimulus.concept,
            "instance": stimulus.instance,
            "domain": stimulus.domain,
            "overlap": effects.overlap[:, 0],
            "kl": effects.kl[:, 0],
            "change_norm": changes.pop(target),
        }
        if lenders:
            unpatched = measure_effects(result.clean[None], references)
            lent = [design.stimuli[rows[target]] for rows in lenders.values()]
            columns |= {
                "donor": [edit.donor for edit in edits],
                "donor_concept": [lent[index - 1].concept for index in reference],
                "donor_instance": [lent[index - 1].instance for index in reference],
                "unpatched_overlap": unpatched.overlap[0, reference],
                "donor_shift": unpatched.kl[0, reference] - effects.kl[labels.index, reference],
            }
        tables[target] = labels.assign(**columns)
    table = pd.concat([tables[target] for target in range(len(targets))], ignore_index=True)
    return table, result.path
