"""Each block's output at the last token of each text."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.hooks import (
    Hidden,
    hooked,
    input_device,
    pad_right,
    rows_per_call,
    to_device,
)
from llm_bridge.forward.kernels import faster_kernels, replaced_forward
from llm_bridge.loading.models import Model, Tokenizer, find_blocks, tokenize
from llm_bridge.loading.prompts import PromptFormat
from stats.errors import InputError

_TEXTS_ON_DEVICE = 512  # the host waits for the device no more often than this


class LastBlockReached(Exception):
    """Ends the forward pass before the final norm and the head."""


class _NotFinite(Exception):
    """Its argument is the first such layer."""


def _at_last_tokens(mlp: nn.Module, rows: Tensor, ends: Tensor) -> Callable[..., Any]:
    """The last block needs its MLP only at the last tokens. The other positions get NaN, which
    shows in the result if the block reads them after all."""
    whole = mlp.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and args[0].ndim == 3:
            last = rows.to(args[0].device), ends.to(args[0].device)
            output = whole(args[0][last][:, None])
            if isinstance(output, Tensor) and output.shape == args[0][:, :1].shape:
                return output.new_full(args[0].shape, torch.nan).index_put_(last, output[:, 0])
        return whole(*args, **kwargs)

    return forward


def _extract_batch(
    model: Model, prompts: Sequence[Sequence[int]], shortcut: bool
) -> Float[Tensor, "text layer width"]:
    ids, blocks = pad_right(prompts, input_device(model)), find_blocks(model)
    ends = to_device(torch.tensor([len(prompt) - 1 for prompt in prompts]), ids.device)
    rows, captured = torch.arange(len(prompts), device=ids.device), []

    def capture(layer: int, hidden: Hidden) -> Hidden:
        last = hidden[rows.to(hidden.device), ends.to(hidden.device)]
        captured.append(last.to(ids.device, torch.float32))
        if layer == len(blocks) - 1:
            raise LastBlockReached
        return hidden

    # Causal attention never sees the padding, and without a mask it takes its fused kernel.
    causal = {own.is_causal for own in blocks.modules() if hasattr(own, "is_causal")} == {True}
    mask = (
        None if causal else (torch.arange(ids.shape[1], device=ids.device) <= ends[:, None]).long()
    )
    mlp = getattr(blocks[-1], "mlp", None)
    with hooked(model, capture), faster_kernels(model), ExitStack() as stack:
        if (
            shortcut
            and isinstance(mlp, nn.Module)
            and not any(isinstance(own, nn.Conv1d) for own in mlp.modules())
        ):
            stack.enter_context(replaced_forward(mlp, _at_last_tokens(mlp, rows, ends)))
        with suppress(LastBlockReached):
            model(input_ids=ids, attention_mask=mask, use_cache=False)
    return torch.stack(captured, dim=1)


def _extract_all(
    model: Model,
    prompts: Sequence[Sequence[int]],
    on_progress: Callable[[int], None],
    shortcut: bool,
) -> Float[np.ndarray, "text layer width"]:
    def work(rows: list[int]) -> Float[Tensor, "text layer width"]:
        return _extract_batch(model, [prompts[row] for row in rows], shortcut)

    activations, done = np.empty(0, dtype=np.float32), 0
    waiting: dict[int, Tensor] = {}
    for rows, batch in in_batches([len(ids) for ids in prompts], rows_per_call(model), work):
        if activations.size == 0:
            activations = np.empty((len(prompts), *batch.shape[1:]), dtype=np.float32)
        waiting.update(zip(rows, batch, strict=True))
        done += len(rows)
        if batch.is_cpu or len(waiting) >= _TEXTS_ON_DEVICE or done == len(prompts):
            found = activations[list(waiting)] = torch.stack([*waiting.values()]).cpu().numpy()
            if not (finite := np.isfinite(found).all(axis=(0, 2))).all():
                raise _NotFinite(finite.argmin())
            on_progress(len(waiting))
            waiting.clear()
    return activations


def extract_prompts(
    model: Model,
    prompts: Sequence[Sequence[int]],
    on_progress: Callable[[int], None] = lambda count: None,
) -> Float[np.ndarray, "text layer width"]:
    with suppress(_NotFinite):
        return _extract_all(model, prompts, on_progress, shortcut=True)
    try:
        return _extract_all(model, prompts, on_progress, shortcut=False)
    except _NotFinite as layer:
        raise InputError(
            f"Layer {layer} gives values that are not finite in {model.dtype}. "
            "Half precision can overflow: use the dtype bfloat16 or float32."
        ) from None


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
