"""Patching and extraction as an expert would write them with other tools.

All run without gradients, and compute logits at the last position only, or not at all.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.layouts import pad_right
from llm_bridge.forward.state import input_device, rows_per_call
from llm_bridge.loading.models import Model, Tokenizer, find_blocks
from stats.inputs import Ragged as Prompts

Ids = Int[Tensor, "batch seq"]
Forward = Callable[[Ids, dict[int, tuple[slice, Tensor]]], Float[Tensor, "batch vocab"]]
"""Takes, for each layer to patch, some rows of the batch and their new last-token activations."""


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def hooks_forward(model: Model) -> Forward:
    """Patch with PyTorch's forward hooks."""
    blocks = find_blocks(model)

    def write(rows: slice, vectors: Tensor, block: Any, inputs: Any, output: Any) -> None:
        _hidden(output)[rows, -1] = vectors

    def forward(ids: Ids, patches: dict[int, tuple[slice, Tensor]]) -> Tensor:
        with ExitStack() as undo:
            for layer, patch in patches.items():
                undo.enter_context(blocks[layer].register_forward_hook(partial(write, *patch)))
            return model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]

    return forward


def _traced(model: Model) -> tuple[Any, Any]:
    """A copy of the model under nnsight, and its blocks there."""
    from nnsight import NNsight

    path = next(name for name, module in model.named_modules() if module is find_blocks(model))
    traced = blocks = NNsight(copy.deepcopy(model))
    for part in path.split("."):
        blocks = getattr(blocks, part)
    return traced, blocks


def nnsight_forward(model: Model) -> Forward:
    """Patch inside an nnsight trace."""
    traced, blocks = _traced(model)

    def forward(ids: Ids, patches: dict[int, tuple[slice, Tensor]]) -> Tensor:
        with traced.trace(ids, logits_to_keep=1, use_cache=False):
            for layer, (rows, vectors) in patches.items():
                _hidden(blocks[layer].output)[rows, -1] = vectors
            logits = traced.output.logits[:, -1].save()
        return logits

    return forward


def lens_forward(model: Model, tokenizer: Tokenizer) -> Forward:
    """Patch with TransformerLens's hooks."""
    from transformer_lens import TransformerBridge

    bridge = TransformerBridge.boot_transformers(
        model.name_or_path or model.config.model_type,
        hf_model=copy.deepcopy(model),
        tokenizer=copy.deepcopy(tokenizer),
        device=input_device(model),
        dtype=model.dtype,
    )

    def write(rows: slice, vectors: Tensor, hidden: Tensor, hook: Any) -> Tensor:
        hidden[rows, -1] = vectors
        return hidden

    def forward(ids: Ids, patches: dict[int, tuple[slice, Tensor]]) -> Tensor:
        hooks = [(f"blocks.{at}.hook_out", partial(write, *patch)) for at, patch in patches.items()]
        return bridge.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1, use_cache=False)[:, -1]

    return forward


@torch.no_grad()
def patch_in_batches(
    forward: Forward,
    prompts: Prompts,
    layers: Int[np.ndarray, " variant"],
    vectors: Float[Tensor, "prompt variant width"],
    size: int,
) -> Float[np.ndarray, "prompt variant vocab"]:
    """One copy of the prompt for each variant, `size` of them a pass. The layers ascend."""
    logits = []
    for prompt, variants in zip(prompts, vectors, strict=True):
        for start in range(0, len(layers), size):
            here = layers[start : start + size]
            patches = {}
            for layer in np.unique(here).tolist():
                rows = slice(*np.searchsorted(here, [layer, layer + 1]).tolist())
                patches[layer] = rows, variants[start:][rows]
            ids = torch.tensor([prompt] * len(here), device=variants.device)
            logits.append(forward(ids, patches))
    return torch.cat(logits).unflatten(0, (len(prompts), -1)).float().cpu().numpy()


@torch.no_grad()
def extract_by_hooks(model: Model, prompts: Prompts) -> Float[np.ndarray, "text layer width"]:
    """Each block's last-token output, from one pass for each prompt."""
    found: list[Tensor] = []
    with ExitStack() as undo:
        for block in find_blocks(model):
            undo.enter_context(
                block.register_forward_hook(
                    lambda _, __, output: found.append(_hidden(output)[0, -1].clone())
                )
            )
        for ids in prompts:
            batch = torch.tensor([ids], device=input_device(model))
            model(batch, logits_to_keep=1, use_cache=False)
    return torch.stack(found).unflatten(0, (len(prompts), -1)).float().cpu().numpy()


def nnsight_extractor(model: Model) -> Callable[[Prompts], Float[np.ndarray, "text layer width"]]:
    """In batches of similar lengths, as large as ours, and stopping after the last block."""
    traced, blocks = _traced(model)

    @torch.no_grad()
    def last_tokens(prompts: Sequence[Sequence[int]]) -> np.ndarray:
        rows = range(len(prompts))
        ends = [len(ids) - 1 for ids in prompts]
        batch = pad_right(prompts, input_device(model))
        found = []
        with traced.trace(batch, logits_to_keep=1, use_cache=False) as tracer:
            for block in blocks:
                found.append(_hidden(block.output)[rows, ends])
            tracer.stop()
        return torch.stack(found, dim=1).float().cpu().numpy()

    def extract(prompts: Prompts) -> np.ndarray:
        batches = in_batches(
            [len(ids) for ids in prompts],
            rows_per_call(model),
            lambda rows: last_tokens([prompts[row] for row in rows]),
        )
        order, parts = zip(*batches, strict=True)
        return np.concatenate(parts)[np.argsort(np.concatenate(order))]

    return extract
