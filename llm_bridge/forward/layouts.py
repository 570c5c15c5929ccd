"""Three ways to lay texts, and edited variants of them, into one call of a model.

A *slot* is a place `[row, column]` in that call. A text's *tail* runs from its first mark to its
end: no edit changes what comes before it. In an encoder, the whole text is the tail.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from llm_bridge.forward.state import input_device, to_device
from llm_bridge.loading.models import Model
from stats.inputs import Inputs, Ragged

Slots = Int[np.ndarray, "row_and_column variant token"]
Cache = dict[str, Any]
"""Earlier tokens' keys and values, under the name of the argument that takes them."""

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # by family and version
_NO_TEXT = -1


@dataclass(frozen=True)
class TailCopies:
    """Copies of the tails, which join the sequence one after another as it rises."""

    tails: Int[Tensor, "batch tail"]
    """The columns that are copied."""
    after_layers: Sequence[int]
    """For each copy, the last layer that it skips. They ascend."""
    start: int
    """The column of the first copy."""


@dataclass(frozen=True)
class Layout:
    arguments: dict[str, Any]
    marks: Slots
    answering: Slots
    contrasts: Int[np.ndarray, "answer wanted"] | None
    """The only tokens whose logits are wanted, if there are foils."""
    tail_copies: TailCopies | None = None

    @property
    def batch(self) -> int:
        return len(self.arguments["input_ids"])


def accepted_inputs(model: Model) -> Any:
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(unwrapped.forward).parameters


def cache_argument(model: Model) -> str:
    accepted = accepted_inputs(model)
    return next((name for name in _CACHE_ARGUMENTS if name in accepted), "cache")


def cache_of(model: Model, ids: Sequence[int]) -> Cache:
    if not len(ids):
        return {}
    accepted = accepted_inputs(model)
    arguments = {"input_ids": pad_right([ids], input_device(model)), "use_cache": True}
    if "logits_to_keep" in accepted:
        arguments["logits_to_keep"] = 1
    output = model(**arguments)
    return {
        cache_argument(model): next(output[name] for name in _CACHE_ARGUMENTS if name in output)
    }


def pad_right(texts: Ragged, device: torch.device) -> Int[Tensor, "batch seq"]:
    """Pad with each text's own last token: no pad token is needed, and no position moves."""
    longest = max(map(len, texts))
    rows = [[*ids, *[ids[-1]] * (longest - len(ids))] for ids in texts]
    return to_device(torch.tensor(rows), device)


def _layout(
    arguments: dict[str, Any],
    inputs: Inputs,
    locate: Callable[[np.ndarray, np.ndarray], Any],
    tail_copies: TailCopies | None = None,
) -> Layout:
    """`locate(texts, positions)` gives rows and columns."""

    def slots(texts: np.ndarray, positions: Ragged) -> Slots:
        rows, columns = locate(texts, np.array([at for text in positions for at in text], int))
        return np.stack(np.broadcast_arrays(np.atleast_2d(rows), columns))

    answering = [inputs.answering(text) for text in range(len(inputs))]
    contrasts = None if inputs.foils is None else inputs.contrasts
    marks = slots(inputs.text_of_mark, inputs.marks)
    answers = slots(inputs.text_of_answer, answering)
    return Layout(arguments, marks, answers, contrasts, tail_copies)


def whole_texts(model: Model, inputs: Inputs, variants: int = 1) -> Layout:
    """A row for each variant of each text, with its prefix. It is right for any causal model."""
    texts = [[*inputs.prefix, *ids] for ids in inputs.ids] * variants
    ids = pad_right(texts, input_device(model))
    # Causal attention never sees the padding, and without a mask it takes its fused kernel.
    mask = None
    flags = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
    if flags != {True} or len(texts) == 1:
        real = torch.arange(ids.shape[1]) < torch.tensor([len(text) for text in texts])[:, None]
        mask = to_device(real.long(), ids.device)
    # Columns count from the end, because some wrappers put tokens of their own in front.
    start = len(inputs.prefix) - ids.shape[1]
    arguments = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    firsts = len(inputs) * np.arange(variants)[:, None]
    return _layout(arguments, inputs, lambda rows, positions: (firsts + rows, start + positions))


def tails_after_cache(model: Model, text: Inputs, start: int, cache: Cache, count: int) -> Layout:
    """One text from position `start` on, in a row for each of `count` variants. `cache` holds
    what comes before."""
    ids = pad_right([text.ids[0][start:]], input_device(model)).repeat(count, 1)
    copies = copy.deepcopy(cache)
    for copied in copies.values():
        copied.reorder_cache(torch.zeros_like(ids[:, 0]))
    rows = np.arange(count)[:, None]
    arguments = {"input_ids": ids, "use_cache": bool(cache)} | copies
    return _layout(arguments, text, lambda _, positions: (rows, positions - len(text.ids[0])))


def _additive_mask(
    model: Model, visible: Bool[Tensor, "batch query key"]
) -> Float[Tensor, "batch 1 query key"]:
    """Eager attention would add a boolean mask to its scores as zeros and ones."""
    mask = torch.zeros(visible.shape, dtype=model.dtype, device=visible.device)
    return mask.masked_fill(~visible, torch.finfo(model.dtype).min)[:, None]


def _first_position(model: Model) -> int:
    """RoBERTa and its kin number their positions from after the padding token's id."""
    embeddings = getattr(getattr(model, "roberta", None), "embeddings", None)
    return 0 if embeddings is None else embeddings.padding_idx + 1


def _offsets(sizes: Int[np.ndarray, " text"], one_row: bool) -> tuple[np.ndarray, int]:
    """The column at which each text's stretch starts, and the columns that all of them need."""
    if not one_row:
        return np.zeros_like(sizes), sizes.max()
    # The first text is the one that is checked. It lies last, where local attention goes wrong.
    return sizes.sum() - sizes.cumsum(), sizes.sum()


def packed(
    model: Model,
    inputs: Inputs,
    after_layers: Sequence[int],
    cache: Cache,
    known: Int[np.ndarray, " text"] | None = None,
) -> Layout:
    """All variants in one row: the text, then a copy of its tail for each of `after_layers`.

    A copy sees the text before the tail, and itself. The last variant needs no copy, since it
    edits the text's own tail once the others have left it. With a prefix, whose cache would have
    to be repeated for each row, all the texts share one row. With `known`, the cache instead has a
    row for each text, which holds that many tokens from before it.
    """
    one_row, copies = bool(len(inputs.prefix)), len(after_layers)
    lengths = np.array([len(ids) for ids in inputs.ids])
    firsts = np.array(inputs.tail_starts)
    row_of = np.zeros_like(lengths) if one_row else np.arange(len(inputs))
    starts, width = _offsets(lengths, one_row)
    tail_starts, tail_width = _offsets(lengths - firsts, one_row)
    total = width + copies * tail_width

    def locate(texts: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        in_tail = positions - firsts[texts]
        copy_starts = width + tail_width * np.arange(copies)[:, None]
        original = starts[texts] + positions
        copied = np.where(in_tail >= 0, copy_starts + tail_starts[texts] + in_tail, original)
        return row_of[texts], np.vstack([copied, original])

    texts = np.repeat(np.arange(len(inputs)), lengths)
    positions = np.concatenate([np.arange(length) for length in lengths])
    rows, columns = locate(texts, positions)
    table = np.zeros((4, row_of.max() + 1, total), dtype=np.int64)
    table[0] = _NO_TEXT
    described = [texts, positions, np.concatenate(inputs.ids), positions < firsts[texts]]
    table[:, rows, columns] = np.stack(described)[:, None]
    device = input_device(model)
    text, position, ids, before_tail = to_device(torch.from_numpy(table), device)

    variant = (torch.arange(total, device=device) - width).div(tail_width, rounding_mode="floor")
    variant = variant.clamp(min=-1)
    visible = text[:, :, None] == text[:, None]
    if inputs.masks is None:
        visible &= position[:, :, None] >= position[:, None]
    visible &= before_tail[:, None].bool() | (variant[:, None] == variant)
    known = np.full(len(ids), len(inputs.prefix)) if known is None else known
    cached = to_device(torch.from_numpy(known), device)[:, None]
    sees_cache = torch.arange(int(known.max()), device=device) < cached
    visible = torch.cat([sees_cache[:, None].expand(-1, total, -1), visible], dim=2)
    arguments = {
        "input_ids": ids,
        "position_ids": position + cached + _first_position(model),
        "attention_mask": _additive_mask(model, visible),
        "use_cache": bool(cache),
    }
    tail_copies = None
    if copies:
        tails, in_tail = np.zeros((len(ids), tail_width), np.int64), positions >= firsts[texts]
        tails[rows[in_tail], columns[0, in_tail] - width] = columns[-1, in_tail]
        tail_copies = TailCopies(
            to_device(torch.from_numpy(tails), device), after_layers, int(width)
        )
    return _layout(arguments | cache, inputs, locate, tail_copies)
