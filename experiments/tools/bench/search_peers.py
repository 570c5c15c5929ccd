"""Distributed alignment search at one site, as an expert would run it with other tools.

The model is frozen, and its head gives only the two logits that the loss needs.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from experiments.tools.bench.hook_peers import Ids, lens_bridge
from llm_bridge.loading.models import Model, Tokenizer, find_blocks
from stats.subspace import Basis


class Pairs(NamedTuple):
    bases: Ids
    sources: Ids
    targets: Int[Tensor, " batch"]
    """Which of the two logits should lead after the swap."""


class Budget(NamedTuple):
    pairs: int
    epochs: int
    batch: int
    rate: float


Search = Callable[[int, int, Pairs, Budget], Basis]
"""Takes a layer and a position, and gives one direction."""


def lens_search(model: Model, tokenizer: Tokenizer) -> Search:
    from transformer_lens.tools.analysis.interchange import fit_das

    bridge = lens_bridge(model, tokenizer).eval()

    def search(layer: int, position: int, pairs: Pairs, budget: Budget) -> Basis:
        positions = torch.full((budget.pairs,), position)
        found = fit_das(
            bridge,
            f"blocks.{layer}.hook_out",
            pairs.bases[: budget.pairs],
            pairs.sources[: budget.pairs],
            pairs.targets[: budget.pairs],
            lambda ids: bridge(ids, use_cache=False)[:, -1],
            rank=1,
            base_positions=positions,
            source_positions=positions,
            epochs=budget.epochs,
            batch_size=budget.batch,
            lr=budget.rate,
        )
        return found.basis.T.double().cpu().numpy()

    return search


def pyvene_search(model: Model) -> Search:
    """The sources' activations are collected once, and not again in each step."""
    import pyvene

    model = copy.deepcopy(model)

    def search(layer: int, position: int, pairs: Pairs, budget: Budget) -> Basis:
        torch.manual_seed(0)
        place = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
        kind = {"intervention_type": pyvene.LowRankRotatedSpaceIntervention}
        wrapped = pyvene.IntervenableModel(place | kind, model)
        wrapped.set_device(model.device)
        (intervention,) = wrapped.interventions.values()
        optimizer = torch.optim.Adam(intervention.parameters(), lr=budget.rate)
        read: list[Tensor] = []
        with (
            torch.no_grad(),
            find_blocks(model)[layer].register_forward_hook(
                lambda _, __, output: read.append(output[:, position : position + 1])
            ),
        ):
            model(pairs.sources[: budget.pairs], use_cache=False)
        rng = np.random.default_rng(0)
        for _ in range(budget.epochs):
            for rows in torch.from_numpy(rng.permutation(budget.pairs)).split(budget.batch):
                _, output = wrapped(
                    {"input_ids": pairs.bases[rows]},
                    unit_locations={"base": position},
                    source_representations=read[0][rows],
                    use_cache=False,
                )
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(output.logits[:, -1], pairs.targets[rows])
                loss.backward()
                optimizer.step()
        return intervention.rotate_layer.weight.detach().T.double().cpu().numpy()

    return search
