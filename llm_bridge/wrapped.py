"""A user's own PyTorch module, made to look enough like a Hugging Face model for `HookedModel`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers import PreTrainedConfig

from llm_bridge.forward.sites import GivenSites, Hidden, hook_block_input, hook_output
from llm_bridge.forward.state import frozen, uncompiled
from llm_bridge.loading.models import raw_weights
from llm_bridge.model import HookedModel
from stats.checks import as_numpy
from stats.edits import Site
from stats.errors import InputError
from stats.wrapped import Draw, Hook, Ids, Shape, SiteHook, Wrapped, first_of, logits_of, with_first


def plain_config(depth: int, **known: int) -> Any:
    """By default it sets no limit on a text's length or its ids."""
    values: dict[str, Any] = {"num_hidden_layers": depth, "vocab_size": sys.maxsize} | known
    return PreTrainedConfig(**values)


class _Adapter(nn.Module):
    """It takes no mask, since padding lies on the right and the module is proved to be causal."""

    def __init__(self, wrapped: "WrappedTorch", shape: Shape) -> None:
        super().__init__()
        self.net, self._by_token = wrapped.net, shape.by_token
        self.config = plain_config(wrapped.depth, hidden_size=shape.width)
        self.dtype = wrapped.first_weight.dtype
        self._last_block = wrapped.modules()[Site(wrapped.depth - 1)]
        self._embeddings = SimpleNamespace(weight=wrapped.first_weight)  # it tells the device
        # A pass keeps only the answering slots of a head's input. This stands where that can start.
        self._head = nn.Identity()

    def get_input_embeddings(self) -> Any:
        return self._embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self._head

    def forward(self, input_ids: Int[Tensor, "batch seq"], **_: Any) -> Any:
        if not self._by_token:
            return SimpleNamespace(logits=self._head(logits_of(self.net(input_ids))))
        shape: list[int] = []

        def apart(stream: Hidden) -> Hidden:
            wanted = self._head(stream)
            shape[:] = wanted.shape[:2]
            return wanted.flatten(0, 1)[:, None]

        with hook_output(self._last_block, apart, None):
            logits = logits_of(self.net(input_ids))
        return SimpleNamespace(logits=logits.reshape(*shape, logits.shape[-1]))


class WrappedTorch(Wrapped):
    def _named_modules(self, net: Any) -> Iterator[tuple[str, Any]]:
        return net.named_modules() if isinstance(net, nn.Module) else iter(())

    @contextmanager
    def _hook(self, module: nn.Module, on_input: Hook | None, on_output: Hook) -> Iterator[None]:
        def after(_: nn.Module, args: Any, output: Any) -> Any:
            return with_first(output, on_output(first_of(output)))

        with uncompiled(), module.register_forward_hook(after), ExitStack() as undo:
            if on_input:
                undo.enter_context(hook_block_input(module, on_input))
            yield

    @property
    def first_weight(self) -> Tensor:
        for weights in self.net.parameters():
            if weights.is_floating_point() and not weights.is_meta:
                return weights
        raise InputError(f"{self.name} has no weights on a device.")

    @property
    def placement(self) -> tuple[str, str]:
        return str(self.first_weight.device), str(self.first_weight.dtype).removeprefix("torch.")

    def array_like(self, values: np.ndarray, like: Tensor) -> Tensor:
        return like.new_tensor(np.ascontiguousarray(values))

    def logits(self, ids: Ids, on_input: SiteHook, on_output: SiteHook) -> Any:
        with frozen(self.net), self.hooked(on_input, on_output):
            return logits_of(self.net(torch.tensor(ids, device=self.first_weight.device)))

    def weights(self) -> Iterator[np.ndarray]:
        return raw_weights(self.net)

    @torch.inference_mode(False)
    def redrawn(self, draw: Draw) -> Self:
        net = deepcopy(self.net)
        for weights in net.parameters():
            if not weights.is_floating_point():
                raise InputError(f"It has weights of {weights.dtype}, which cannot be drawn.")
            weights.data = self.array_like(draw(as_numpy(weights)), weights)
            weights.grad = None
        return self.around(net)

    def model(self, shape: Shape) -> HookedModel:
        adapter = _Adapter(self, shape)
        return HookedModel(adapter, sites=GivenSites(adapter, self))
