"""The state that a model runs in, and the device that it runs on. Nothing is left changed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llm_bridge.forward.kernels import replaced_forward
from llm_bridge.loading.models import Model, text_config

USUAL_ROWS, _USUAL_WIDTH = 4096, 4096  # a layer's products then take ten times its launches
_MOST_ROWS = 65_536
# For each row: what a forward pass holds, and what each layer saves for a backward one.
_WIDTHS_AT_ONCE, _WIDTHS_FOR_BACKWARD = 40, 24
_COPIES = 3  # a result, and the two steps before it
_LARGEST_VOCABULARY = 2**18  # a wrapped module does not state its own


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


def beside(values: np.ndarray, other: Tensor) -> Tensor:
    """On the device of `other`."""
    return to_device(torch.from_numpy(values), other.device)


def to_host(values: Tensor) -> np.ndarray:
    """This waits for all the work that is queued, so results come back in few, large lots."""
    return values.cpu().numpy()


def _free_bytes(gpu: torch.device) -> int:
    """What PyTorch keeps from earlier batches is free for the next."""
    kept = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + kept


def _bytes_a_row(model: Model, longest: int, gradients: bool) -> int:
    """At worst: every row gets whole logits, and attention makes its scores in full."""
    config = text_config(model)
    depth, width, size = config.num_hidden_layers, config.hidden_size, model.dtype.itemsize
    scores = 4 * getattr(config, "num_attention_heads", 1) * longest
    logits = 4 * min(config.vocab_size, _LARGEST_VOCABULARY)
    cache = 2 * depth * width * size
    saved = depth * (_WIDTHS_FOR_BACKWARD * width * size + scores) if gradients else 0
    return _COPIES * (scores + logits + cache) + _WIDTHS_AT_ONCE * width * size + saved


def rows_per_call(model: Model, longest: int = 1, *, gradients: bool = False) -> int:
    """Enough token rows to fill the matrix units, in up to half of a GPU's free memory. On a CPU,
    more only spill out of the cache. A text takes up to `longest` of them."""
    device = input_device(model)
    if device.type != "cuda":
        return 1024 if device.type == "cpu" else USUAL_ROWS
    gpus = {device, *(weights.device for weights in model.parameters() if weights.is_cuda)}
    fitting = min(map(_free_bytes, gpus)) // (2 * _bytes_a_row(model, longest, gradients))
    # A narrower model needs more rows to outlast its launches. Further ones only add padding.
    enough = USUAL_ROWS * max(1, _USUAL_WIDTH // text_config(model).hidden_size) ** 2
    rows = max(1, min(fitting, enough, _MOST_ROWS))
    # A power of two, so that a little more free memory seldom changes the batches' rounding.
    return 2 ** (rows.bit_length() - 1)
