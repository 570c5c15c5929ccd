"""Find a site among a model's modules, and hook it. The names are a guess, which `proof` tests."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from llm_bridge.loading.models import Model, find_blocks, text_config
from stats.edits import EMBEDDING, Site
from stats.errors import InputError
from stats.wrapped import Wrapped, first_of, with_first, with_first_argument

Hidden = Float[Tensor, "batch seq width"]
Change = Callable[[Hidden], Hidden]

_ATTENTION = ("attn", "self_attn", "attention", "self_attention")
_ATTENTION_OUTPUT = ("o_proj", "c_proj", "out_proj", "dense", "out_lin", "Wo")
_OTHER_MIXERS = ("conv", "mamba", "linear_attn")
_MLP = ("mlp", "block_sparse_moe", "feed_forward", "fc2", "ffn", "output")
_MLP_OUTPUT = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "lin2", "dense", "Wo")
_NORM_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")
# Without a norm after the MLP, the second name is that of the norm before it.
_NORM_AFTER_ATTENTION = ("post_self_attn_layernorm", "post_attention_layernorm")
_HEAD_WIDTH = ("v_head_dim", "head_dim", "head_size", "attention_head_size")


def _child(module: nn.Module | None, names: Sequence[str]) -> nn.Module | None:
    children = dict(module.named_children()) if module is not None else {}
    return next((children[name] for name in names if name in children), None)


def attention_output(block: nn.Module) -> nn.Module | None:
    attention = _child(block, _ATTENTION)
    # GPT-Neo wraps one attention in another, and BERT keeps the projection in its `output`.
    inner = _child(attention, (*_ATTENTION, "output"))
    return _child(inner or attention, _ATTENTION_OUTPUT)


def other_mixer(block: nn.Module) -> nn.Module | None:
    """What a hybrid model has in place of attention: a convolution or a recurrence."""
    return _child(block, _OTHER_MIXERS)


def writers(block: nn.Module, part: str) -> list[nn.Module]:
    """The modules whose outputs add up to what `attention` or `mlp` writes, in running order."""
    norm = _child(block, _NORM_AFTER_MLP)
    if part == "attention":
        projection = attention_output(block)
        found = [_child(block, _NORM_AFTER_ATTENTION) if norm and projection else projection]
    elif norm:
        found = [norm]
    else:
        # The last projection, since BLOOM's MLP also adds the residual. Experts have no single one.
        mlp = _child(block, _MLP)
        found = [_child(mlp, _MLP_OUTPUT) or mlp, _child(block, ["shared_mlp"])]
    return [module for module in found if module is not None]


def hook_block_input(block: nn.Module, change: Change) -> RemovableHandle:
    return block.register_forward_pre_hook(
        lambda _, args, kwargs: with_first_argument(change, args, kwargs), with_kwargs=True
    )


def hook_output(
    module: nn.Module, change: Change, batch: int | None, *, prepend: bool = False
) -> RemovableHandle:
    """With `batch`, the output may also be `[batch × seq, width]`, as that of OPT's MLP is."""

    def hook(_: nn.Module, inputs: Any, output: Any) -> Any:
        hidden = first_of(output)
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
        return with_first(output, changed)

    return module.register_forward_hook(hook, prepend=prepend)


def hook_written(
    block: nn.Module, modules: Sequence[nn.Module], change: Change, batch: int
) -> ExitStack:
    """`change` gets what `modules` add to the stream: their sum, which Granite also scales."""
    scale: Any = getattr(block, "residual_multiplier", 1)
    earlier: dict[int, Hidden] = {}

    def keep(at: int, hidden: Hidden) -> Hidden:
        earlier[at] = hidden
        return hidden

    def change_last(hidden: Hidden) -> Hidden:
        if scale == 1 and not earlier:
            return change(hidden)
        written = sum(earlier.values(), hidden) * scale
        return hidden + (change(written) - written) / scale

    hooks = ExitStack()
    for at, module in enumerate(modules[:-1]):
        hooks.enter_context(hook_output(module, partial(keep, at), batch))
    hooks.enter_context(hook_output(modules[-1], change_last, batch))
    return hooks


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

    are_given = False
    """Whether the user named their modules. Nothing else is then assumed of the model's insides."""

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
        found = writers(block, "mlp" if site.part == "mlp" else "attention")
        if not found:
            raise InputError(self._absence(site))
        if site.head is None:
            return found[-1]
        if site.head >= self.heads:
            raise InputError(f"The heads run from 0 to {self.heads - 1}, not {site.head}.")
        projection = attention_output(block)
        assert projection is not None
        return projection

    def _absence(self, site: Site) -> str:
        part, name = "mlp" if site.part == "mlp" else "attention", type(self.blocks[0]).__name__
        layers = [str(layer) for layer, block in enumerate(self.blocks) if writers(block, part)]
        if layers:
            return f"Layer {site.layer} has no {part}. Give --layers {','.join(layers)}."
        return f"Cannot find the part {site.part} in {name}. Use the part block."

    @property
    def heads(self) -> int:
        return self._config.num_attention_heads

    def width(self, site: Site) -> int:
        """A head's is its share of the projection's input, which may differ from its keys'."""
        module: Any = self.module(site)
        if site.part != "head":
            return self._config.hidden_size
        inputs = getattr(module, "in_features", None) or getattr(module, "nx", 0)
        attention = _child(self.blocks[site.layer], _ATTENTION)
        stated = next((vars(attention)[at] for at in _HEAD_WIDTH if at in vars(attention)), None)
        if not inputs or inputs != self.heads * (stated or inputs // self.heads):
            raise InputError(
                f"Cannot divide {type(attention).__name__} into {self.heads} heads. Use the part "
                "attention or block."
            )
        return inputs // self.heads

    def hook(self, site: Site, change: Change, batch: int) -> AbstractContextManager[Any]:
        """Until the result's context ends, `change` replaces the site's activations."""
        module = self.module(site)
        if site.layer == EMBEDDING:
            return hook_block_input(module, change)
        if site.head is not None:
            return _hook_head(module, change, site.head, self.heads)
        if site.part == "block":
            return hook_output(module, change, None)
        block = self.blocks[site.layer]
        return hook_written(block, writers(block, site.part), change, batch)


class GivenSites(Sites):
    """Each is the output of a module that the user named."""

    are_given = True

    def __init__(self, model: Model, wrapped: Wrapped) -> None:
        self._config, self._wrapped, self._modules = text_config(model), wrapped, wrapped.modules()
        self.blocks = nn.ModuleList(self._modules[Site(layer)] for layer in range(wrapped.depth))

    def module(self, site: Site) -> nn.Module:
        self._wrapped.require_site(site)
        return self._modules[Site(max(site.layer, 0), site.part)]

    def hook(self, site: Site, change: Change, batch: int) -> AbstractContextManager[Any]:
        if site.part == "block":
            return super().hook(site, change, batch)
        return hook_output(self.module(site), change, batch)
