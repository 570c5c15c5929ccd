"""Faster ways to compute the same values, put in place of a model's own while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from llm_bridge.models import Model

_WORDS_AT_ONCE = 2048
_MANY_ROWS = 32


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")  # accelerate puts its own there
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def _gelu(x: Float[Tensor, "*row hidden"]) -> Float[Tensor, "*row hidden"]:
    """GPT-2's GELU, which transformers spells in eight passes. A CPU's sigmoid is far faster than
    its tanh, and (1 + tanh u) / 2 is sigmoid(2u)."""
    if not x.is_cpu or x.dtype != torch.float32:
        return nn.functional.gelu(x, approximate="tanh")
    slope = (8 / np.pi) ** 0.5
    return (
        torch.addcmul(torch.tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)
    )


def _head_in_parts(head: nn.Linear, x: Float[Tensor, "*row width"]) -> Float[Tensor, "*row vocab"]:
    """MKL runs one product over a whole vocabulary at half its usual rate."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) < _MANY_ROWS or x.dtype != torch.float32:
        return nn.Linear.forward(head, x)
    # NumPy asks for huge pages, which spares thousands of page faults.
    logits = torch.from_numpy(np.empty((len(rows), len(head.weight)), np.float32))
    parts = head.weight.split(_WORDS_AT_ONCE), logits.split(_WORDS_AT_ONCE, dim=1)
    for words, out in zip(*parts, strict=True):
        torch.mm(rows, words.T, out=out)
    return (logits if head.bias is None else logits.add_(head.bias)).unflatten(0, x.shape[:-1])


@contextmanager
def faster_kernels(model: Model) -> Iterator[None]:
    """For use without gradients. A module that is subclassed or already wrapped is left alone."""
    head = model.get_output_embeddings()
    with ExitStack() as undo:
        for module in model.modules():
            if "forward" in vars(module):
                continue
            if type(module) is NewGELUActivation:
                undo.enter_context(replaced_forward(module, _gelu))
            elif module is head and type(head) is nn.Linear and head.weight.is_cpu:
                undo.enter_context(replaced_forward(head, partial(_head_in_parts, head)))
        yield
