"""`wrap`, which imports only the framework that the module is of."""

import sys
from collections.abc import Iterable
from typing import Any

from stats.errors import InputError
from stats.wrapped import Wrapped


def _is_module_of(net: Any, package: str) -> bool:
    return package in sys.modules and isinstance(net, sys.modules[package].Module)


def wrap(
    net: Any,
    *,
    blocks: Iterable[Any],
    attention: Iterable[Any] | None = None,
    mlp: Iterable[Any] | None = None,
    untrained: Any = None,
) -> Wrapped:
    """A PyTorch or Flax NNX module, from token ids to logits, as a model for `ask` and `steer`.

    `blocks` are its modules whose outputs are the residual stream. `attention` and `mlp` are those
    whose outputs each block adds to it. `untrained` is the control, which is otherwise a copy with
    fresh weights. The module is left as it came.
    """
    parts = {"block": blocks, "attention": attention, "mlp": mlp}
    if _is_module_of(net, "torch.nn"):
        from llm_bridge.wrapped import WrappedTorch

        return WrappedTorch(net, parts, untrained)
    if _is_module_of(net, "flax.nnx"):
        from jax_rasp.wrapped import WrappedFlax

        return WrappedFlax(net, parts, untrained)
    raise InputError(f"wrap takes a torch.nn.Module or a flax.nnx.Module, not {net!r:.60}.")
