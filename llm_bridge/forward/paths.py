"""Three ways to compute next-token logits with the last token's activation replaced.

Each takes prompts, each variant's layer (ascending) and each prompt's replacement vectors, and
returns the clean logits followed by those of the variants. All run the model's own forward, so its
final norm, head and logit scaling apply.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from llm_bridge.forward.hooks import Hidden, OutputEdit, hooked, input_device, pad_right, to_device
from llm_bridge.forward.kernels import faster_kernels
from llm_bridge.loading.models import Model

Prompts = Sequence[Sequence[int]]
Vectors = Float[Tensor, "prompt variant width"]
Logits = Float[Tensor, "prompt variant_and_clean vocab"]

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # by family and version
_CACHED_ROWS_PER_CALL = 64  # each row holds a copy of the prefix's cache


def accepted_inputs(model: Model) -> Any:
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(unwrapped.forward).parameters


def _forward(model: Model, keep: int, **inputs: Any) -> Any:
    """A forward pass that runs the head on only the last `keep` positions, where it can."""
    if "logits_to_keep" in accepted_inputs(model):
        inputs["logits_to_keep"] = keep
    return model(**inputs)


def run_prefix(model: Model, ids: Int[Tensor, "1 seq"]) -> dict[str, Any]:
    """The cache of `ids`, under the name of the argument that takes it."""
    argument = next((name for name in _CACHE_ARGUMENTS if name in accepted_inputs(model)), "cache")
    with hooked(model, lambda _, hidden: hidden):
        output = _forward(model, 1, input_ids=ids, use_cache=True)
    return {argument: next(output[name] for name in _CACHE_ARGUMENTS if name in output)}


def _replace_last(layers: Sequence[int], vectors: Float[Tensor, "batch width"]) -> OutputEdit:
    """Row i of the batch gets `vectors[i]` at its last token, after block `layers[i]`."""

    def edit(layer: int, hidden: Hidden) -> Hidden:
        if rows := [row for row, own in enumerate(layers) if own == layer]:
            hidden = hidden.clone()
            hidden[rows, -1] = vectors[rows].to(hidden)
        return hidden

    return edit


def plain_hooks(model: Model, prompts: Prompts, layers: Sequence[int], vectors: Vectors) -> Logits:
    """One whole forward pass a variant: slow, and right for every model."""
    results = []
    for prompt, own in zip(prompts, vectors, strict=True):
        ids = torch.tensor([prompt], device=input_device(model))
        edits = [_replace_last([layer], own[[row]]) for row, layer in enumerate(layers)]
        for edit in (_replace_last([], own), *edits):
            with hooked(model, edit):
                output = _forward(
                    model, 1, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False
                )
            results.append(output.logits[0, -1])
    return torch.stack(results).unflatten(0, (len(prompts), -1))


def copied_cache(model: Model, prompts: Prompts, layers: Sequence[int], vectors: Vectors) -> Logits:
    """Run the prefix once, then the last token of each variant along the batch axis."""
    row_layers = [-1, *layers]  # row 0 is the clean one: no block has that number
    results = []
    for prompt, own in zip(prompts, vectors, strict=True):
        if len(prompt) == 1:
            results.append(plain_hooks(model, [prompt], layers, own[None])[0])
            continue
        ids = torch.tensor([prompt], device=input_device(model))
        ((argument, prefix),) = run_prefix(model, ids[:, :-1]).items()
        row_vectors = torch.cat([own[:1], own])
        for start in range(0, len(row_layers), _CACHED_ROWS_PER_CALL):
            rows = slice(start, start + _CACHED_ROWS_PER_CALL)
            last = ids[:, -1:].repeat(len(row_layers[rows]), 1)
            cache = copy.deepcopy(prefix)
            cache.reorder_cache(torch.zeros_like(last[:, 0]))
            with hooked(model, _replace_last(row_layers[rows], row_vectors[rows])):
                output = _forward(model, 1, input_ids=last, use_cache=True, **{argument: cache})
            results.append(output.logits[:, -1])
    return torch.cat(results).unflatten(0, (len(prompts), -1))


def _first_rows(value: Any, total: int, kept: int) -> Any:
    """Cut a block's argument from `total` positions to `kept`, by the usual layout for its rank."""
    if isinstance(value, tuple):
        return tuple(_first_rows(item, total, kept) for item in value)
    if isinstance(value, Tensor):
        for axis in {1: (0,), 2: (1,), 3: (1,), 4: (2, 3)}.get(value.ndim, ()):
            if value.shape[axis] == total:
                value = value.narrow(axis, 0, kept)
    return value


def additive_mask(
    model: Model, visible: Bool[Tensor, "batch query key"]
) -> Float[Tensor, "batch 1 query key"]:
    """Eager attention would add a boolean mask to its scores as zeros and ones."""
    mask = torch.zeros(visible.shape, dtype=model.dtype, device=visible.device)
    return mask.masked_fill(~visible, torch.finfo(model.dtype).min)[:, None]


def shared_prefix(
    model: Model, prompts: Prompts, layers: Sequence[int], vectors: Vectors
) -> Logits:
    """One pass for all variants, laid along the sequence axis: `prefix, padding, clean, variants`.

    Each variant has the last token's position and sees only the prefix and itself. The sequence
    grows as it rises: a variant joins after its own layer, and costs nothing below it.
    """
    device = input_device(model)
    padded = pad_right(prompts, device)
    clean_end = padded.shape[1]
    total = clean_end + len(layers)
    ids = torch.cat([padded, padded[:, -1:].expand(-1, len(layers))], dim=1)
    slots = torch.arange(total, device=device)
    prefix_lengths = to_device(torch.tensor([len(prompt) - 1 for prompt in prompts]), device)
    positions = torch.minimum(slots, prefix_lengths[:, None])
    visible = (slots < positions[:, :, None]) | (slots == slots[:, None])
    mask = additive_mask(model, visible)

    def joined_below(layer: int) -> int:
        return sum(own < layer for own in layers)

    def shorten(layer: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kept = clean_end + joined_below(layer)
        cut = {name: _first_rows(value, total, kept) for name, value in kwargs.items()}
        return _first_rows(args, total, kept), cut

    def join(layer: int, hidden: Hidden) -> Hidden:
        joining = vectors[:, joined_below(layer) : joined_below(layer + 1)]
        return torch.cat([hidden, joining.to(hidden)], dim=1)

    keep = len(layers) + 1
    with hooked(model, join, before=shorten), faster_kernels(model):
        output = _forward(
            model, keep, input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False
        )
    return output.logits[:, -keep:]
