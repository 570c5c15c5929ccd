"""The state that a model runs in, and the device that it runs on. Nothing is left changed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llm_bridge.forward.kernels import replaced_forward
from llm_bridge.loading.models import Model


def uncompiled() -> AbstractContextManager[None]:
    """Inside, a compiled model runs its Python code. Its graph would ignore new hooks."""
    return torch.compiler.set_stance("force_eager")


def _offloaded_layers(model: Model) -> Iterator[nn.Module]:
    """Those that accelerate brings in for each call. No hook of ours lies inside them."""
    head = model.get_output_embeddings()
    for module in model.modules():
        is_offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
        if is_offloaded and module is not head and not any(True for _ in module.children()):
            yield module


@contextmanager
def frozen(model: Model, *, gradients: bool = False) -> Iterator[None]:
    """Inside, dropout is off and hooks act. With `gradients`, they reach activations but no
    weight."""
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.set_grad_enabled(gradients))
        for module in model.modules():
            if module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        for weights in model.parameters() if gradients else ():
            if weights.requires_grad and not weights.is_inference():
                weights.requires_grad_(False)
                undo.callback(weights.requires_grad_, True)
        # The backward pass fetches their weights again, and so never holds them all.
        for layer in _offloaded_layers(model) if gradients else ():
            again = partial(checkpoint, layer.forward, use_reentrant=False)
            undo.enter_context(replaced_forward(layer, again))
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


def to_host(values: Tensor) -> np.ndarray:
    """This waits for all the work that is queued, so results come back in few, large lots."""
    return values.cpu().numpy()


def rows_per_call(model: Model) -> int:
    """Enough token rows to fill the matrix units; on a CPU, more only spill out of the cache."""
    return 1024 if input_device(model).type == "cpu" else 4096
