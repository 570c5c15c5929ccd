"""The state that a model runs in, and the device that it runs on. Nothing is left changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from llm_bridge.loading.models import Model


@contextmanager
def frozen(model: Model, *, gradients: bool = False) -> Iterator[None]:
    """Inside, dropout is off. With `gradients`, they reach activations but no weight."""
    with ExitStack() as undo:
        undo.enter_context(torch.set_grad_enabled(gradients))
        for module in model.modules():
            if module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        for weights in model.parameters() if gradients else ():
            if weights.requires_grad:
                weights.requires_grad_(False)
                undo.callback(weights.requires_grad_, True)
        yield


def input_device(model: Model) -> torch.device:
    embeddings = model.get_input_embeddings()
    if embeddings.weight.is_meta:  # offloaded: accelerate brings it in for each call
        return torch.device(embeddings._hf_hook.execution_device)
    return embeddings.weight.device


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def rows_per_call(model: Model) -> int:
    """Enough token rows to fill the matrix units; on a CPU, more only spill out of the cache."""
    return 1024 if input_device(model).type == "cpu" else 4096
