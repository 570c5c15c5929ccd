"""What a model proves before it is studied: its blocks carry the stream, edits act, and its parts
add up. One that fails is refused by name."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from llm_bridge.forward import layouts
from llm_bridge.forward.passes import AllRead
from llm_bridge.forward.sites import (
    Hidden,
    Sites,
    attention_output,
    hook_block_input,
    hook_output,
    hook_written,
    other_mixer,
    writers,
)
from llm_bridge.forward.state import frozen, input_device
from llm_bridge.loading.models import Model
from stats.edits import Site
from stats.errors import InputError

_IDS = [1, 2, 3]
_TOLERANCE = 1e-3  # of what the parts write
_ROUNDING_STEPS = 2


def require_finite(model: Model, layer: int, is_finite: bool) -> None:
    if not is_finite:
        raise InputError(
            f"Layer {layer} gives values that are not finite in {model.dtype}. "
            "Half precision can overflow: use the dtype bfloat16 or float32."
        )


def require_finite_logits(model: Model, are_finite: bool) -> None:
    if not are_finite:
        raise InputError(f"The logits are not finite in {model.dtype}. Use the dtype float32.")


def require_order(name: str, ran: Sequence[Site], sites: Collection[Site]) -> None:
    """Each site must run once, and each layer's parts before its block. `ran` has them as they
    returned."""
    for site in sites:
        if (count := ran.count(site)) != 1:
            how = f"runs {site} {count} times" if count else f"never calls {site}"
            raise InputError(f"{name} {how}. Each must run once in a pass.")
    for first, second in pairwise(ran):
        if (first.layer, first.part == "block") > (second.layer, second.part == "block"):
            raise InputError(f"{name} runs {first} before {second}. They must run in their order.")


def _keep(kept: list[Hidden], factor: float, hidden: Hidden) -> Hidden:
    """Scales the activations, and keeps the result. A copy, since some blocks add in place."""
    hidden = hidden * factor
    kept.append(hidden.to("cpu", torch.float32, copy=True))
    return hidden


def _run_blocks(model: Model, sites: Sites, ids: list[int]) -> None:
    def stop(hidden: Hidden) -> Hidden:
        raise AllRead  # the head is not needed

    with sites.hook(Site(len(sites.blocks) - 1), stop, 1), suppress(AllRead):
        model(input_ids=layouts.pad_right([ids], input_device(model)), use_cache=False)


def _negated_blocks(
    model: Model, sites: Sites, ids: list[int]
) -> tuple[list[Hidden], list[Hidden]]:
    """Each block's input, and its output, in a pass that negates every output."""
    inputs: list[Hidden] = []
    outputs: list[Hidden] = []
    ran: list[Site] = []
    blocks = [Site(layer) for layer in range(len(sites.blocks))]

    def negate(site: Site, hidden: Hidden) -> Hidden:
        ran.append(site)
        return _keep(outputs, -1, hidden)

    with ExitStack() as undo:
        for site, block in zip(blocks, sites.blocks, strict=True):
            undo.enter_context(hook_block_input(block, partial(_keep, inputs, 1)))
            undo.enter_context(sites.hook(site, partial(negate, site), 1))
        _run_blocks(model, sites, ids)
    require_order(type(model).__name__, ran, blocks)
    return inputs, outputs


def prove_blocks(model: Model, sites: Sites) -> None:
    """Every block must return `[batch, seq, width]`, ending with the text's own tokens, and the
    next one must take it. A soft prompt may come before them. Call this inside `frozen`."""
    inputs, outputs = _negated_blocks(model, sites, _IDS)
    name = type(sites.blocks[0]).__name__
    for hidden in outputs:
        if len(hidden) != 1 or hidden.shape[1] < len(_IDS):
            raise InputError(
                f"{name} returns shape {tuple(hidden.shape)} for one text of {len(_IDS)} tokens. "
                "Only blocks that return [batch, seq, width] are supported."
            )
    for layer, (edited, taken) in enumerate(zip(outputs[:-1], inputs[1:], strict=True)):
        if edited.shape == taken.shape and (edited * taken).sum() < 0:
            raise InputError(
                f"An edit of layer {layer} does not reach the next {name}, so "
                f"{type(model).__name__} cannot be studied."
            )
    if any(hidden.shape[1] > len(_IDS) for hidden in outputs):
        # Causal rows change only from the changed token on, so a later one would be no token.
        changed = _negated_blocks(model, sites, [*_IDS[:-1], 4])[1][0][0] - outputs[0][0]
        distances = changed.norm(dim=1)
        if distances[:-1].max() >= distances[-1] / 2:
            raise InputError(
                f"{type(model).__name__} adds rows after the text, so its last token cannot be "
                "found. Only rows before the text, such as a soft prompt, are supported."
            )


@dataclass
class _Block:
    """What one block did in a pass that halves what its parts write, so that an edit which does
    not act spoils the sum."""

    stream: list[Hidden] = field(default_factory=list)
    """Before and after it."""
    parts: list[Hidden] = field(default_factory=list)
    around_norms: list[Hidden] = field(default_factory=list)
    """The input and the output of each LayerNorm."""
    heads: list[int] = field(default_factory=list)
    """The width of all heads together, each time that they are projected."""

    def watch(self, block: nn.Module, undo: ExitStack) -> None:
        undo.enter_context(hook_block_input(block, partial(_keep, self.stream, 1)))
        # Ahead of any hook of the user's, whose edit is no part of the block.
        undo.enter_context(hook_output(block, partial(_keep, self.stream, 1), None, prepend=True))
        mixer = [module for module in [other_mixer(block)] if module is not None]
        for modules in (writers(block, "attention") or mixer, writers(block, "mlp")):
            if modules:
                halve = partial(_keep, self.parts, 0.5)
                undo.enter_context(hook_written(block, modules, halve, 1))
        for norm in block.modules():
            if isinstance(norm, nn.LayerNorm):
                undo.enter_context(norm.register_forward_hook(self._keep_norm))
        if (projection := attention_output(block)) is not None:
            undo.enter_context(projection.register_forward_pre_hook(self._keep_heads))

    def _keep_norm(self, _: nn.Module, args: Any, output: Hidden) -> None:
        for hidden in (args[0], output):
            _keep(self.around_norms, 1, hidden)

    def _keep_heads(self, _: nn.Module, args: Any) -> None:
        self.heads.append(args[0].shape[-1])

    def adds_up(self, rounding: float) -> bool:
        def is_sum(before: Hidden, parts: list[Hidden], after: Hidden) -> bool:
            if any(x.numel() != before.numel() for x in (*parts, after)):
                return False
            terms = torch.stack([x.reshape(before.shape) for x in (before, *parts, -after)])
            sizes = terms.norm(dim=-1)
            allowed = _TOLERANCE * sizes[1:-1].sum(dim=0) + rounding * sizes.amax(dim=0)
            return not (terms.sum(dim=0).norm(dim=-1) > allowed).any()

        before, after = self.stream
        if is_sum(before, self.parts, after):
            return True
        # BERT and its kin normalise the stream itself, after each part is added.
        steps = [before, *self.around_norms, after]
        return (len(self.parts), len(steps)) == (2, 6) and all(
            map(is_sum, steps[::2], [self.parts[:1], self.parts[1:], []], steps[1::2])
        )


class PartsProof:
    """Of one unchanging model. Its one pass runs when a part is first asked for."""

    def __init__(self, model: Model, sites: Sites) -> None:
        self._model, self._sites = model, sites
        self._blocks: list[_Block] = []
        self._proved: set[tuple[int, str]] = set()

    def _watched(self) -> list[_Block]:
        if not self._blocks:
            blocks = [_Block() for _ in self._sites.blocks]
            with frozen(self._model), ExitStack() as undo:
                for record, block in zip(blocks, self._sites.blocks, strict=True):
                    record.watch(block, undo)
                _run_blocks(self._model, self._sites, _IDS)
            self._blocks = blocks
        return self._blocks

    def require(self, wanted: Iterable[Site]) -> None:
        rounding = _ROUNDING_STEPS * torch.finfo(self._model.dtype).eps
        for site in wanted:
            width = self._sites.width(site)
            is_proved = self._sites.are_given or (site.layer, site.part) in self._proved
            if site.part == "block" or is_proved:
                continue
            block, name = self._watched()[site.layer], type(self._sites.blocks[site.layer]).__name__
            if site.part == "head" and block.heads != [self._sites.heads * width]:
                raise InputError(
                    f"{name} does not project {self._sites.heads} heads of width {width} in layer "
                    f"{site.layer}. Use the part block."
                )
            if site.part != "head" and not block.adds_up(rounding):
                raise InputError(
                    f"The parts that were found in {name} do not add up to what layer "
                    f"{site.layer} changes, so attention and mlp are refused. Use the part block."
                )
            self._proved.add((site.layer, site.part))
