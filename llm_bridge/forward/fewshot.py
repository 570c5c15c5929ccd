"""Read and erase activations in many short queries that follow one prefix of worked examples.

The fast path runs the prefix once, and lays the queries end to end after its cache, each seeing
only the prefix and itself. It runs the layers below an erasure once, and is checked against whole
prompts first.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from llm_bridge.forward.batches import in_batches, is_out_of_memory
from llm_bridge.forward.extraction import LastBlockReached
from llm_bridge.forward.hooks import (
    Hidden,
    OutputEdit,
    hooked,
    input_device,
    pad_right,
    rows_per_call,
)
from llm_bridge.forward.kernels import faster_kernels, replaced_forward
from llm_bridge.forward.patching import exceeds_window, logit_tolerance
from llm_bridge.forward.paths import accepted_inputs, additive_mask, run_prefix
from llm_bridge.loading.models import Model, find_blocks, text_config
from llm_bridge.loading.offsets import Query
from llm_bridge.loading.prompts import require_runnable
from stats.erasure import Eraser
from stats.errors import InputError

Places = Int[Tensor, " token"]  # in the batch's tokens, counted row after row
Edit = tuple[Eraser, bool]
"""An eraser, and whether it applies to a whole query or only to its marks."""


class _Layout(NamedTuple):
    inputs: dict[str, Tensor]
    own: Places
    marks: Places
    answering: Places
    """The tokens that each predict one of `answers`."""
    answers: Int[Tensor, " token"]
    cached: dict[str, Any] | None
    """The prefix's cache, if the queries are packed. Otherwise each row is a whole prompt."""

    @property
    def packed(self) -> bool:
        return self.cached is not None


def _cache_of(model: Model, prefix: list[int]) -> dict[str, Any]:
    return run_prefix(model, torch.tensor([prefix], device=input_device(model))) if prefix else {}


def _run(model: Model, layout: _Layout, **more: Tensor) -> Any:
    """A pass adds to the cache that it is given, so it gets a copy."""
    cache = copy.deepcopy(layout.cached or {})
    return model(**layout.inputs, **more, **cache, use_cache=bool(cache))


def _lay_out(
    model: Model, prefix: list[int], queries: Sequence[Query], cached: dict[str, Any] | None
) -> _Layout:
    tensor = partial(torch.tensor, device=input_device(model))
    fed = [query.ids[:-1] for query in queries]
    if cached is not None:
        starts = np.cumsum([0, *map(len, fed)])[:-1].tolist()
        owner = tensor([number for number, own in enumerate([prefix, *fed]) for _ in own])
        visible = ((owner == 0) | (owner == owner[:, None])).tril()[None, len(prefix) :]
        inputs = {
            "input_ids": tensor([[token for own in fed for token in own]]),
            "position_ids": tensor([[len(prefix) + at for own in fed for at in range(len(own))]]),
            "attention_mask": additive_mask(model, visible),
        }
    else:
        ids = pad_right([prefix + own for own in fed], input_device(model))
        starts = [row * ids.shape[1] + len(prefix) for row in range(len(fed))]
        inputs = {"input_ids": ids}

    def places(within: Callable[[Query], Sequence[int]]) -> Places:
        return tensor(
            [start + at for start, own in zip(starts, queries, strict=True) for at in within(own)]
        )

    return _Layout(
        inputs,
        places(lambda query: range(len(query.ids) - 1)),
        places(lambda query: query.marks),
        places(lambda query: range(query.marks[0], len(query.ids) - 1)),
        tensor([token for query in queries for token in query.ids[query.marks[0] + 1 :]]),
        cached,
    )


def _erasing(layer: int, edit: Edit, layout: _Layout) -> OutputEdit:
    eraser, everywhere = edit

    def erase(at: int, hidden: Hidden) -> Hidden:
        if at != layer:
            return hidden
        read, write, mean = (
            torch.as_tensor(np.array(part, np.float32), device=hidden.device)
            for part in (eraser.read, eraser.write, eraser.mean)
        )
        rows = hidden.flatten(0, 1).clone()
        places = (layout.own if everywhere else layout.marks).to(hidden.device)
        x = rows[places].float()
        rows[places] = (x - (x - mean) @ read.T @ write).to(rows.dtype)
        return rows.view(hidden.shape)

    return erase


def _logits(
    model: Model, layout: _Layout, layer: int, edits: Sequence[Edit]
) -> Iterator[Float[Tensor, "token vocab"]]:
    """Of the answering tokens, under each edit of the output of `layer`."""
    blocks = find_blocks(model)
    outputs: list[Any] = []
    picked = layout.packed and "logits_to_keep" in accepted_inputs(model)
    keep = {"logits_to_keep": layout.answering} if picked else {}
    for edit in edits:
        with ExitStack() as stack:
            if outputs:
                for block in blocks[: layer + 1]:
                    stack.enter_context(replaced_forward(block, lambda *_, **__: outputs[0]))
            elif layout.packed:  # before the erasing hook, so that it keeps the clean output
                stack.enter_context(
                    blocks[layer].register_forward_hook(lambda _, __, out: outputs.append(out))
                )
            stack.enter_context(hooked(model, _erasing(layer, edit, layout)))
            stack.enter_context(faster_kernels(model))
            logits = _run(model, layout, **keep).logits.flatten(0, 1)
        yield logits if picked else logits[layout.answering.to(logits.device)]


def _read(
    model: Model, layout: _Layout, layers: Sequence[int]
) -> Float[Tensor, "token layer width"]:
    found = []

    def keep(hidden: Hidden) -> None:
        found.append(
            hidden.flatten(0, 1)[layout.marks.to(hidden.device)].to(
                layout.marks.device, torch.float32
            )
        )

    def before(layer: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if layer == 0:
            keep(args[0] if args else kwargs["hidden_states"])
        return args, kwargs

    def after(layer: int, hidden: Hidden) -> Hidden:
        if layer in layers:
            keep(hidden)
        if layer == layers[-1]:
            raise LastBlockReached
        return hidden

    with hooked(model, after, before), faster_kernels(model), suppress(LastBlockReached):
        _run(model, layout)
    return torch.stack(found, dim=1)


def nothing_erased(width: int) -> Edit:
    return Eraser(np.zeros((0, width)), np.zeros((0, width)), np.zeros(width)), False


@dataclass
class PackingCheck:
    """Whether one model's fast path has passed so far, and for prompts of up to how many tokens."""

    passed: bool = True
    length: int = 0


class FewShot:
    def __init__(self, model: Model, check: PackingCheck) -> None:
        self._model, self._check = model, check

    def _packing_agrees(self, prefix: list[int], queries: Sequence[Query]) -> bool:
        """The longest query comes last, where it lies farthest from the prefix."""
        model = self._model
        if exceeds_window(model, len(prefix) + len(queries[-1].ids)):
            return False
        layer, edit = len(find_blocks(model)) // 2, nothing_erased(text_config(model).hidden_size)
        (truth,) = _logits(model, _lay_out(model, prefix, queries[-1:], None), layer, [edit])
        if not truth.isfinite().all():
            raise InputError(f"The logits are not finite in {model.dtype}. Use the dtype float32.")
        try:
            layout = _lay_out(model, prefix, queries, _cache_of(model, prefix))
            _, found = _logits(model, layout, layer, [edit, edit])
        except Exception as failure:  # a family can refuse these inputs with any exception
            if is_out_of_memory(failure):
                raise
            return False
        return (found[-len(truth) :] - truth).abs().max().item() <= logit_tolerance(model, truth)

    def _in_batches(
        self, prefix: list[int], queries: Sequence[Query], work: Callable[[_Layout], Tensor]
    ) -> Iterator[tuple[list[int], Tensor]]:
        model, longest = self._model, max(queries, key=lambda query: len(query.ids))
        try:
            require_runnable([prefix + longest.ids], text_config(model))
        except InputError as error:
            cause = str(error).replace("Text 0", "A prompt")
            raise InputError(f"{cause} Lower the shots or test_length.") from error
        # Attention over a pack is quadratic in its length, and some models cap that length.
        budget = min(rows_per_call(model) // 2, 2048)
        if self._check.passed and len(prefix) + len(longest.ids) > self._check.length:
            self._check.length = len(prefix) + len(longest.ids)
            others = list(queries[: max(1, budget // len(longest.ids) - 1)])
            self._check.passed = self._packing_agrees(prefix, [*others, longest])
        sizes = [len(query.ids) + (0 if self._check.passed else len(prefix)) for query in queries]
        cached = _cache_of(model, prefix) if self._check.passed else None

        def run(numbers: list[int]) -> Tensor:
            return work(_lay_out(model, prefix, [queries[at] for at in numbers], cached))

        return in_batches(sizes, budget, run)

    def activations(
        self, prefix: list[int], queries: Sequence[Query], layers: Sequence[int]
    ) -> Float[np.ndarray, "token layer width"]:
        """At each mark, query by query: the first block's input, then each of `layers` (rising)."""
        found: dict[int, Tensor] = {}
        for numbers, x in self._in_batches(
            prefix, queries, partial(_read, self._model, layers=layers)
        ):
            found.update(
                zip(numbers, x.split([len(queries[at].marks) for at in numbers]), strict=True)
            )
        return torch.cat([found[at] for at in range(len(queries))]).cpu().numpy()

    def matches(
        self, prefix: list[int], queries: Sequence[Query], layer: int, edits: Sequence[Edit]
    ) -> Bool[np.ndarray, "edit query"]:
        """Whether greedy decoding would write each whole answer, under each edit of `layer`."""

        def work(layout: _Layout) -> Bool[Tensor, "edit token"]:
            each = _logits(self._model, layout, layer, edits)
            return torch.stack(
                [own.argmax(dim=-1).to(layout.answers) == layout.answers for own in each]
            )

        found: dict[int, Tensor] = {}
        for numbers, right in self._in_batches(prefix, queries, work):
            sizes = [len(queries[at].ids) - 1 - queries[at].marks[0] for at in numbers]
            found.update(
                zip(numbers, (own.all(dim=1) for own in right.split(sizes, dim=1)), strict=True)
            )
        return torch.stack([found[at] for at in range(len(queries))], dim=1).cpu().numpy()
