"""Each block's output at the last token of each text."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
from jaxtyping import Float

from llm_bridge.batches import in_batches
from llm_bridge.hooks import Hidden, hooked, input_device, pad_right, rows_per_call
from llm_bridge.models import Model, Tokenizer, find_blocks, tokenize
from llm_bridge.prompts import PromptFormat
from stats.errors import InputError


class _LastBlockReached(Exception):
    """Ends the forward pass before the final norm and the head."""


def _extract_batch(
    model: Model, prompts: Sequence[Sequence[int]]
) -> Float[np.ndarray, "text layer width"]:
    ids = pad_right(prompts, input_device(model))
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=ids.device)
    attended = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
    rows, depth = torch.arange(len(prompts), device=ids.device), len(find_blocks(model))
    captured = []

    def capture(layer: int, hidden: Hidden) -> Hidden:
        last = hidden[rows.to(hidden.device), lengths.to(hidden.device) - 1]
        captured.append(last.to(ids.device, torch.float32))
        if layer == depth - 1:
            raise _LastBlockReached
        return hidden

    with hooked(model, capture), suppress(_LastBlockReached):
        model(input_ids=ids, attention_mask=attended.long(), use_cache=False)
    activations = torch.stack(captured, dim=1).cpu().numpy()
    finite = np.isfinite(activations).all(axis=(0, 2))
    if not finite.all():
        raise InputError(
            f"Layer {finite.argmin()} gives values that are not finite in {model.dtype}. "
            "Half precision can overflow: use the dtype bfloat16 or float32."
        )
    return activations


def extract_prompts(
    model: Model,
    prompts: Sequence[Sequence[int]],
    on_progress: Callable[[int], None] = lambda count: None,
) -> Float[np.ndarray, "text layer width"]:
    def work(rows: list[int]) -> Float[np.ndarray, "text layer width"]:
        return _extract_batch(model, [prompts[row] for row in rows])

    activations = np.empty(0, dtype=np.float32)
    for rows, batch in in_batches([len(ids) for ids in prompts], rows_per_call(model), work):
        if activations.size == 0:
            activations = np.empty((len(prompts), *batch.shape[1:]), dtype=np.float32)
        activations[rows] = batch
        on_progress(len(rows))
    return activations


def extract(
    model: Model,
    tokenizer: Tokenizer,
    texts: list[str],
    *,
    on_progress: Callable[[int], None] = lambda count: None,
    bos: str = "tokenizer",
    chat_template: bool = False,
    suffix: str = "",
) -> Float[np.ndarray, "text layer width"]:
    """Last-token activations as float32, taken before the final norm.

    A text gives the same values alone or in any batch. `on_progress` is told how many texts each
    batch finished. `suffix` is added to every text, which `chat_template` then makes a user's
    turn. `bos` is `tokenizer`, `always` or `never`.
    """
    form = PromptFormat(bos=bos, chat_template=chat_template, suffix=suffix)
    return extract_prompts(model, tokenize(model, tokenizer, texts, form), on_progress)
