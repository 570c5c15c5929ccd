"""Hooks on a model's blocks that leave the model exactly as it came."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from llm_bridge.loading.models import Model, find_blocks
from stats.errors import InputError

Hidden = Float[Tensor, "batch seq width"]
OutputEdit = Callable[[int, Hidden], Hidden]
InputEdit = Callable[[int, tuple[Any, ...], dict[str, Any]], tuple[tuple[Any, ...], dict[str, Any]]]


def _edit_output(edit: OutputEdit, layer: int, block: nn.Module, inputs: Any, output: Any) -> Any:
    wrapped = isinstance(output, tuple | list) and len(output) > 0
    hidden = output[0] if wrapped else output
    if not isinstance(hidden, Tensor) or hidden.ndim != 3:
        found = f"shape {tuple(hidden.shape)}" if isinstance(hidden, Tensor) else type(hidden)
        raise InputError(
            f"{type(block).__name__} returns {found}. Only blocks that return "
            "[batch, seq, width], alone or first in a tuple, are supported."
        )
    edited = edit(layer, hidden)
    return type(output)([edited, *output[1:]]) if wrapped else edited


@contextmanager
def hooked(model: Model, after: OutputEdit, before: InputEdit | None = None) -> Iterator[None]:
    """Inside, the model is in evaluation mode, and `after` replaces each block's output."""
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        for module in model.modules():
            if module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        for layer, block in enumerate(find_blocks(model)):
            undo.enter_context(block.register_forward_hook(partial(_edit_output, after, layer)))
            if before:
                undo.enter_context(
                    block.register_forward_pre_hook(
                        lambda _, args, kwargs, layer=layer: before(layer, args, kwargs),
                        with_kwargs=True,
                    )
                )
        yield


def input_device(model: Model) -> torch.device:
    embeddings = model.get_input_embeddings()
    if embeddings.weight.is_meta:  # offloaded: accelerate brings it in for each call
        return torch.device(embeddings._hf_hook.execution_device)
    return embeddings.weight.device


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def pad_right(prompts: Sequence[Sequence[int]], device: torch.device) -> Int[Tensor, "batch seq"]:
    """Pad with each prompt's own last token: no pad token is needed, and no position moves."""
    longest = max(map(len, prompts))
    rows = [[*ids, *[ids[-1]] * (longest - len(ids))] for ids in prompts]
    return to_device(torch.tensor(rows), device)


def rows_per_call(model: Model) -> int:
    """Enough token rows to fill the matrix units; on a CPU, more only spill out of the cache."""
    return 1024 if input_device(model).type == "cpu" else 4096
