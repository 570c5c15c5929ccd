"""Patching and extraction as an expert would write them with other tools.

All run without gradients, and compute logits at the last position only, or not at all.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.layouts import pad_right
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import input_device, rows_per_call
from llm_bridge.loading.models import Model, Tokenizer, find_blocks
from stats.edits import Site
from stats.inputs import Ragged as Prompts

Ids = Int[Tensor, "batch seq"]
Place = tuple[int, str]
"""A layer, and `block` for its output or `head` for the outputs of all its heads."""
Write = Callable[[Tensor], None]
"""Changes the activations `[batch, seq, ...]` of a place, in place."""
Forward = Callable[[Ids, Mapping[Place, Write]], Float[Tensor, "batch vocab"]]
"""Gives the last position's logits. The places come in the order in which the model runs them."""


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def with_two_logits(model: Model, tokens: Sequence[int]) -> Model:
    """A copy whose head computes only the logits of an answer and its foil."""
    narrow = copy.deepcopy(model).requires_grad_(False)
    rows = narrow.get_output_embeddings().weight[list(tokens)]
    head = torch.nn.Linear(rows.shape[1], len(rows), bias=False)
    head.weight = torch.nn.Parameter(rows, requires_grad=False)
    narrow.set_output_embeddings(head.eval())
    return narrow


def hooks_forward(model: Model) -> Forward:
    """Edit the blocks' outputs with PyTorch's forward hooks."""
    blocks = find_blocks(model)

    def hook(write: Write, block: Any, inputs: Any, output: Any) -> None:
        write(_hidden(output))

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        with ExitStack() as undo:
            for (layer, _), write in writes.items():
                undo.enter_context(blocks[layer].register_forward_hook(partial(hook, write)))
            return model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]

    return forward


def _traced(model: Model) -> tuple[Any, Callable[[torch.nn.Module], Any]]:
    """A copy of the model under nnsight, and what finds there a module of the original."""
    from nnsight import NNsight

    traced = NNsight(copy.deepcopy(model))
    paths = {module: name.split(".") for name, module in model.named_modules()}
    return traced, lambda module: reduce(getattr, paths[module], traced)


def nnsight_forward(model: Model) -> Forward:
    """Edit inside an nnsight trace."""
    (traced, find), sites = _traced(model), Sites(model)

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        modules = [
            find(sites.module(Site(layer, part, 0 if part == "head" else None)))
            for layer, part in writes
        ]
        with traced.trace(ids, logits_to_keep=1, use_cache=False):
            for module, ((_, part), write) in zip(modules, writes.items(), strict=True):
                write(module.input if part == "head" else _hidden(module.output))
            logits = traced.output.logits[:, -1].save()
        return logits

    return forward


def lens_bridge(model: Model, tokenizer: Tokenizer) -> Any:
    """A copy of the model under TransformerLens."""
    from transformer_lens import TransformerBridge

    return TransformerBridge.boot_transformers(
        model.name_or_path or model.config.model_type,
        hf_model=copy.deepcopy(model),
        tokenizer=copy.deepcopy(tokenizer),
        device=input_device(model),
        dtype=model.dtype,
    )


def lens_forward(model: Model, tokenizer: Tokenizer) -> Forward:
    """Edit with TransformerLens's hooks."""
    bridge, names = lens_bridge(model, tokenizer), {"block": "hook_out", "head": "attn.hook_z"}

    def change(write: Write, hidden: Tensor, hook: Any) -> Tensor:
        write(hidden)
        return hidden

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        hooks = [
            (f"blocks.{layer}.{names[part]}", partial(change, write))
            for (layer, part), write in writes.items()
        ]
        return bridge.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1, use_cache=False)[:, -1]

    return forward


def _replace_last(rows: slice, vectors: Tensor, hidden: Tensor) -> None:
    hidden[rows, -1] = vectors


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
            patches: dict[Place, Write] = {}
            for layer in np.unique(here).tolist():
                rows = slice(*np.searchsorted(here, [layer, layer + 1]).tolist())
                patches[layer, "block"] = partial(_replace_last, rows, variants[start:][rows])
            ids = torch.tensor([prompt] * len(here), device=variants.device)
            logits.append(forward(ids, patches))
    return torch.cat(logits).unflatten(0, (len(prompts), -1)).float().cpu().numpy()


@torch.no_grad()
def patch_each_text(
    model: Model, prompts: Prompts, layer: int, vectors: Float[np.ndarray, "text width"]
) -> Float[np.ndarray, "text vocab"]:
    """One batch, padded on the left so that all the last tokens share a column."""
    longest, device = max(map(len, prompts)), input_device(model)
    ids = torch.tensor([[0] * (longest - len(text)) + list(text) for text in prompts]).to(device)
    padding = torch.tensor([longest - len(text) for text in prompts], device=device)
    positions = torch.arange(longest, device=device) - padding[:, None]
    patches = torch.from_numpy(vectors).to(device, model.dtype)
    with find_blocks(model)[layer].register_forward_hook(
        lambda _, __, output: _replace_last(slice(None), patches, _hidden(output))
    ):
        logits = model(
            ids,
            attention_mask=(positions >= 0).long(),
            position_ids=positions.clamp(min=0),
            logits_to_keep=1,
            use_cache=False,
        ).logits
    return logits[:, -1].float().cpu().numpy()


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
    traced, find = _traced(model)
    blocks = [find(block) for block in find_blocks(model)]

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
