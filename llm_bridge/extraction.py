"""Each block's output at the last token of each text."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from llm_bridge.batches import in_batches
from llm_bridge.hooks import Hidden, hooked, input_device, pad_right, rows_per_call, to_device
from llm_bridge.kernels import faster_kernels, replaced_forward
from llm_bridge.models import Model, Tokenizer, find_blocks, tokenize
from llm_bridge.prompts import PromptFormat
from stats.errors import InputError

_TEXTS_ON_DEVICE = 512  # the host waits for the device no more often than this


class LastBlockReached(Exception):
    """Ends the forward pass before the final norm and the head."""


def _at_last_tokens(mlp: nn.Module, last: Callable[[Hidden], Tensor]) -> Callable[..., Any]:
    """The MLP of each row's last token, given at every position. The last block needs no more."""
    whole = mlp.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and args[0].ndim == 3:
            output = whole(last(args[0])[:, None])
            if isinstance(output, Tensor) and output.ndim == 3:
                return output.expand(-1, args[0].shape[1], -1).clone()
        return whole(*args, **kwargs)

    return forward


def _extract_batch(
    model: Model, prompts: Sequence[Sequence[int]]
) -> Float[Tensor, "text layer width"]:
    ids, blocks = pad_right(prompts, input_device(model)), find_blocks(model)
    ends = to_device(torch.tensor([len(prompt) - 1 for prompt in prompts]), ids.device)
    rows, captured = torch.arange(len(prompts), device=ids.device), []

    def last(hidden: Hidden) -> Float[Tensor, "batch width"]:
        return hidden[rows.to(hidden.device), ends.to(hidden.device)]

    def capture(layer: int, hidden: Hidden) -> Hidden:
        captured.append(last(hidden).to(ids.device, torch.float32))
        if layer == len(blocks) - 1:
            raise LastBlockReached
        return hidden

    with ExitStack() as stack:
        for context in (hooked(model, capture), faster_kernels(model), suppress(LastBlockReached)):
            stack.enter_context(context)
        if isinstance(mlp := getattr(blocks[-1], "mlp", None), nn.Module):
            stack.enter_context(replaced_forward(mlp, _at_last_tokens(mlp, last)))
        # No token sees the padding after it, and without a mask attention takes its fused kernel.
        model(input_ids=ids, use_cache=False)
    return torch.stack(captured, dim=1)


def extract_prompts(
    model: Model,
    prompts: Sequence[Sequence[int]],
    on_progress: Callable[[int], None] = lambda count: None,
) -> Float[np.ndarray, "text layer width"]:
    def work(rows: list[int]) -> Float[Tensor, "text layer width"]:
        return _extract_batch(model, [prompts[row] for row in rows])

    activations, done = np.empty(0, dtype=np.float32), 0
    waiting: dict[int, Tensor] = {}
    for rows, batch in in_batches([len(ids) for ids in prompts], rows_per_call(model), work):
        if activations.size == 0:
            activations = np.empty((len(prompts), *batch.shape[1:]), dtype=np.float32)
        waiting.update(zip(rows, batch, strict=True))
        done += len(rows)
        if len(waiting) >= _TEXTS_ON_DEVICE or done == len(prompts):
            activations[list(waiting)] = _checked(model, torch.stack([*waiting.values()]))
            waiting.clear()
        on_progress(len(rows))
    return activations


def _checked(
    model: Model, found: Float[Tensor, "text layer width"]
) -> Float[np.ndarray, "text layer width"]:
    activations = found.cpu().numpy()
    finite = np.isfinite(activations).all(axis=(0, 2))
    if not finite.all():
        raise InputError(
            f"Layer {finite.argmin()} gives values that are not finite in {model.dtype}. "
            "Half precision can overflow: use the dtype bfloat16 or float32."
        )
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
