"""Run the head of a half-precision model in float32.

In bfloat16, logits near 100 lie 0.5 apart, which is more than many patches move them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from llm_bridge.forward.kernels import replaced_forward

_WORDS_AT_ONCE = 8192  # a float32 copy of a whole vocabulary can take gigabytes


def _linear(
    x: Float[Tensor, "*row width"], weight: Float[Tensor, "vocab width"], bias: Tensor | None = None
) -> Float[Tensor, "*row vocab"]:
    def product(x: Tensor, words: Tensor) -> Tensor:
        return x.float() @ words.float().T

    # A backward pass makes each float32 copy again, and so never holds them all.
    run = partial(checkpoint, product, use_reentrant=False) if x.requires_grad else product
    parts = [run(x, words) for words in weight.split(_WORDS_AT_ONCE)]
    return torch.cat(parts, dim=-1) + (0 if bias is None else bias)


class _Float32Products(TorchFunctionMode):
    """It catches the product itself, so a head may be offloaded or wrapped in an adapter."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_plain = func is nn.functional.linear and type(args[1]) in (Tensor, nn.Parameter)
        return (_linear if is_plain else func)(*args, **(kwargs or {}))


@contextmanager
def in_float32(head: nn.Module) -> Iterator[None]:
    half = head.forward

    def forward(*args: Any) -> Any:
        with _Float32Products():
            return half(*args)

    with replaced_forward(head, forward):
        yield
