"""Find a site among a model's modules, and hook it. One rule by name serves every family."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from llm_bridge.loading.models import Model, find_blocks, text_config
from stats.edits import EMBEDDING, Site
from stats.errors import InputError

Hidden = Float[Tensor, "batch seq width"]
Change = Callable[[Hidden], Hidden]

_ATTENTION = ("attn", "self_attn", "attention", "self_attention")
_ATTENTION_OUTPUT = ("o_proj", "c_proj", "out_proj", "dense", "out_lin", "Wo")
_MLP = ("mlp", "block_sparse_moe", "feed_forward", "fc2", "ffn", "output")
_MLP_OUTPUT = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "lin2", "dense", "Wo")


def _child(module: nn.Module | None, names: Sequence[str]) -> nn.Module | None:
    children = dict(module.named_children()) if module is not None else {}
    return next((children[name] for name in names if name in children), None)


def _attention_output(block: nn.Module) -> nn.Module | None:
    attention = _child(block, _ATTENTION)
    # GPT-Neo wraps one attention in another, and BERT keeps the projection in its `output`.
    inner = _child(attention, (*_ATTENTION, "output"))
    return _child(inner or attention, _ATTENTION_OUTPUT)


def _mlp_output(block: nn.Module) -> nn.Module | None:
    """The last projection, since BLOOM's MLP also adds the residual. Experts have no single one."""
    mlp = _child(block, _MLP)
    return _child(mlp, _MLP_OUTPUT) or mlp


def _hook_block_input(block: nn.Module, change: Change) -> RemovableHandle:
    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    return block.register_forward_pre_hook(hook, with_kwargs=True)


def _hook_output(module: nn.Module, change: Change, batch: int | None) -> RemovableHandle:
    """With `batch`, the output may also be `[batch × seq, width]`, as that of OPT's MLP is."""

    def hook(_: nn.Module, inputs: Any, output: Any) -> Any:
        wrapped = isinstance(output, tuple | list) and len(output) > 0
        hidden = output[0] if wrapped else output
        if isinstance(hidden, Tensor) and hidden.ndim == 3:
            changed = change(hidden)
        elif isinstance(hidden, Tensor) and hidden.ndim == 2 and batch:
            changed = change(hidden.unflatten(0, (batch, -1))).flatten(0, 1)
        else:
            found = f"shape {tuple(hidden.shape)}" if isinstance(hidden, Tensor) else type(hidden)
            raise InputError(
                f"{type(module).__name__} returns {found}. Only blocks that return "
                "[batch, seq, width], alone or first in a tuple, are supported."
            )
        return type(output)([changed, *output[1:]]) if wrapped else changed

    return module.register_forward_hook(hook)


def _hook_head(projection: nn.Module, change: Change, head: int, heads: int) -> RemovableHandle:
    def hook(_: nn.Module, args: Any) -> Any:
        slices = list(args[0].chunk(heads, dim=-1))
        changed = change(slices[head])
        if changed is slices[head]:
            return None
        slices[head] = changed
        return (torch.cat(slices, dim=-1), *args[1:])

    return projection.register_forward_pre_hook(hook)


class Sites:
    """The places of one model that can be read and edited."""

    def __init__(self, model: Model) -> None:
        self.blocks = find_blocks(model)
        self._config = text_config(model)

    def module(self, site: Site) -> nn.Module:
        """The module whose input or output is the site. A site that is not there is refused."""
        if site.layer >= len(self.blocks):
            raise InputError(f"The layers run from 0 to {len(self.blocks) - 1}, not {site.layer}.")
        block = self.blocks[max(site.layer, 0)]
        if site.part == "block":
            return block
        module = _mlp_output(block) if site.part == "mlp" else _attention_output(block)
        if module is None:
            raise InputError(
                f"Cannot find the part {site.part} in {type(block).__name__}. Use the part block."
            )
        if site.head is not None and site.head >= self.heads:
            raise InputError(f"The heads run from 0 to {self.heads - 1}, not {site.head}.")
        return module

    @property
    def heads(self) -> int:
        return self._config.num_attention_heads

    def width(self, site: Site) -> int:
        self.module(site)
        if site.part != "head":
            return self._config.hidden_size
        return getattr(self._config, "head_dim", None) or self._config.hidden_size // self.heads

    def hook(self, site: Site, change: Change, batch: int) -> RemovableHandle:
        """Until the handle is removed, `change` replaces the site's activations."""
        module = self.module(site)
        if site.layer == EMBEDDING:
            return _hook_block_input(module, change)
        if site.head is not None:
            return _hook_head(module, change, site.head, self.heads)
        return _hook_output(module, change, None if site.part == "block" else batch)
