"""Faster ways to compute the same values, put in place of a model's own while it runs."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from llm_bridge.loading.models import Model

_WORDS_AT_ONCE = 2048
_MANY_ROWS = 32
_USUAL_ROWS = 1024
_ROWS_FOR_A_COPY = 256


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
    if not x.is_cpu or x.dtype != torch.float32 or x.requires_grad:
        return nn.functional.gelu(x, approximate="tanh")
    slope = (8 / np.pi) ** 0.5
    return (
        torch.addcmul(torch.tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)
    )


@cache
def _describe_processor() -> str:
    try:
        return Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        return platform.processor()


def prefers_onednn() -> bool:
    """PyTorch's float32 products go to MKL, which leaves AVX-512 unused on AMD's processors. On
    Intel's, MKL is the faster."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in _describe_processor()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


def onednn_linear(
    x: Float[Tensor, "*row inputs"], weight: Float[Tensor, "outputs inputs"], bias: Tensor | None
) -> Float[Tensor, "*row outputs"]:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _own_weight(layer: Any) -> Float[Tensor, "outputs inputs"]:
    return layer.weight.T if type(layer) is Conv1D else layer.weight


class ArrangedWeights:
    """Copies of weights in oneDNN's own layout, which it otherwise makes anew for each product.
    They take up to `room` bytes."""

    def __init__(self, room: float = 0) -> None:
        self._room = room
        self._copies: dict[nn.Module, Tensor] = {}

    def of(self, layer: Any) -> Float[Tensor, "outputs inputs"]:
        """The layer's own weights, if there is no room for a copy."""
        weight = _own_weight(layer)
        if layer not in self._copies and weight.nbytes <= self._room:
            self._room -= weight.nbytes
            self._copies[layer] = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return self._copies.get(layer, weight)


class _FrozenProduct(torch.autograd.Function):
    """oneDNN's product has no backward pass. This one reaches the input, and not the weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Any, weights: ArrangedWeights) -> Tensor:
        context.layer = layer
        return onednn_linear(x, weights.of(layer), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ _own_weight(context.layer), None, None


def _by_onednn(
    layer: Any, weights: ArrangedWeights, x: Float[Tensor, "*row inputs"]
) -> Float[Tensor, "*row outputs"]:
    if x.dtype != torch.float32 or x.ndim < 2 or x.numel() == 0:
        return type(layer).forward(layer, x)
    if x.requires_grad:
        return _FrozenProduct.apply(x, layer, weights)
    return onednn_linear(x, weights.of(layer), layer.bias)


def _is_plain_on_cpu(module: nn.Module) -> bool:
    """Quantised weights are of a subclass, which has its own products."""
    weight = module.weight if type(module) in (nn.Linear, Conv1D) else None
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


def _is_trained(module: nn.Module) -> bool:
    return any(weights.requires_grad for weights in module.parameters())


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


def _head_by_onednn(
    head: nn.Linear, weights: ArrangedWeights, x: Float[Tensor, "*row width"]
) -> Float[Tensor, "*row vocab"]:
    """A copy of the vocabulary's weights is large, and pays only for many rows."""
    has_many_rows = x.numel() >= _ROWS_FOR_A_COPY * x.shape[-1]
    return _by_onednn(head, weights, x) if has_many_rows else _head_in_parts(head, x)


@contextmanager
def faster_kernels(model: Model, weights: ArrangedWeights | None = None) -> Iterator[None]:
    """A module that is subclassed or already wrapped is left alone. So is a linear layer whose
    weights are being trained."""
    head, onednn = model.get_output_embeddings(), prefers_onednn()
    has_gradients = torch.is_grad_enabled()
    weights = weights or ArrangedWeights()
    with ExitStack() as undo:
        for module in model.modules():
            if "forward" in vars(module):
                continue
            if type(module) is NewGELUActivation:
                undo.enter_context(replaced_forward(module, _gelu))
            elif not _is_plain_on_cpu(module) or (has_gradients and _is_trained(module)):
                continue
            elif module is head and type(head) is nn.Linear and not has_gradients:
                by_onednn = partial(_head_by_onednn, head, weights)
                forward = by_onednn if onednn else partial(_head_in_parts, head)
                undo.enter_context(replaced_forward(head, forward))
            elif onednn and module is not head:
                undo.enter_context(replaced_forward(module, partial(_by_onednn, module, weights)))
        yield
