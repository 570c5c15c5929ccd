"""Patch the last token on the fastest path that is shown to be right for the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from llm_bridge.forward.batches import in_batches, is_out_of_memory
from llm_bridge.forward.hooks import input_device, rows_per_call, to_device
from llm_bridge.forward.paths import (
    Logits,
    Prompts,
    Vectors,
    copied_cache,
    plain_hooks,
    shared_prefix,
)
from llm_bridge.loading.models import Model, Tokenizer, find_blocks, text_config, tokenize
from llm_bridge.loading.prompts import PromptFormat
from stats.errors import InputError

Path = Callable[[Model, Prompts, Sequence[int], Vectors], Logits]
VectorsFor = Callable[[int], Float[np.ndarray, "variant width"]]

_TOLERANCE = 1e-3
_VARIANTS_PER_CALL = 384  # attention along the sequence axis is quadratic in these


@dataclass(frozen=True)
class PathChoice:
    """The path used, its largest logit error in the check, and why faster ones were not used."""

    name: str
    error: float
    rejected: dict[str, str]


@dataclass(frozen=True)
class Patched:
    prompt: int
    clean: Float[Tensor, " vocab"]
    variants: Float[Tensor, "variant vocab"]
    path: PathChoice


def _run(path: Path, model: Model, prompts: Prompts, layers: list[int], vectors: Vectors) -> Logits:
    parts: list[Logits] = []
    for start in range(0, len(layers), _VARIANTS_PER_CALL):
        variants = slice(start, start + _VARIANTS_PER_CALL)
        logits = path(model, prompts, layers[variants], vectors[:, variants])
        parts.append(logits[:, 1:] if parts else logits)
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def exceeds_window(model: Model, length: int) -> bool:
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None
    return window is not None and 0 < window < length


def logit_tolerance(model: Model, truth: Float[Tensor, "*row vocab"]) -> float:
    """How far a fast path may lie from plain hooks."""
    return max(_TOLERANCE, 4 * torch.finfo(model.dtype).eps * truth.abs().max().item())


def _choose_path(
    model: Model, prompts: Prompts, layers: list[int], vectors: Vectors
) -> tuple[Path, PathChoice, Logits]:
    """Try each path on the real first batch, and compare its longest prompt with plain hooks."""
    # Each layer's last variant lies farthest from the prefix, where local attention goes wrong.
    last_of_layer = {layer: row for row, layer in enumerate(layers)}
    rows = list(last_of_layer.values())
    truth = plain_hooks(model, prompts[:1], list(last_of_layer), vectors[:1, rows])[0].float()
    if not truth.isfinite().all():
        raise InputError(f"The logits are not finite in {model.dtype}. Use the dtype float32.")
    rejected = {}
    for path in (shared_prefix, copied_cache):
        # Half precision's rounding could hide a window from the comparison.
        if path is shared_prefix and exceeds_window(model, len(prompts[0])):
            rejected[path.__name__] = "a prompt is longer than the model's attention window"
            continue
        try:
            logits = _run(path, model, prompts, layers, vectors)
            checked = logits[0, [0, *(row + 1 for row in rows)]]
            error = (checked.float() - truth).abs().max().item()
        except Exception as failure:  # a family can refuse these inputs with any exception
            if is_out_of_memory(failure):
                raise
            rejected[path.__name__] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            continue
        if error <= logit_tolerance(model, truth):
            return path, PathChoice(path.__name__, error, rejected), logits
        rejected[path.__name__] = f"logits differ from plain hooks by {error:.2g}"
    choice = PathChoice(plain_hooks.__name__, 0.0, rejected)
    return plain_hooks, choice, _run(plain_hooks, model, prompts, layers, vectors)


class _Reach(NamedTuple):
    length: int
    variants: int
    layers: frozenset[int]

    def covers(self, other: "_Reach") -> bool:
        within = other.length <= self.length and other.variants <= self.variants
        return within and other.layers <= self.layers


class Patcher:
    """Patches one unchanging model, and checks the fastest path again only for a call that has
    longer prompts, more variants or other layers than one that passed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._passed: dict[_Reach, PathChoice] = {}

    def __call__(
        self, prompts: Prompts, layers: Int[np.ndarray, " variant"], vectors_for: VectorsFor
    ) -> Iterator[Patched]:
        """Each prompt's float32 logits, longest prompt first. Only one batch is held at a time."""
        model, depth = self._model, len(find_blocks(self._model))
        if len(layers) == 0 or layers.min() < 0 or layers.max() >= depth:
            raise InputError(f"Give each variant a layer from 0 to {depth - 1}.")
        order = np.argsort(layers, kind="stable")
        in_order = (np.diff(layers) >= 0).all()
        restore = slice(None) if in_order else np.argsort(order).tolist()
        ascending = layers[order].tolist()
        reach = _Reach(max(map(len, prompts), default=0), len(layers), frozenset(ascending))
        chosen: list[tuple[Path, PathChoice]]
        chosen = [
            (shared_prefix, own) for known, own in self._passed.items() if known.covers(reach)
        ]

        def work(batch: list[int]) -> Logits:
            stacked = np.stack([vectors_for(prompt)[order] for prompt in batch], dtype=np.float32)
            vectors = to_device(torch.from_numpy(stacked), input_device(model))
            inputs = (model, [prompts[prompt] for prompt in batch], ascending, vectors)
            if chosen:
                return _run(chosen[0][0], *inputs).float()
            path, choice, logits = _choose_path(*inputs)
            chosen.append((path, choice))
            if path is shared_prefix:
                self._passed[reach] = choice
            return logits.float()

        sizes = [len(ids) + len(layers) for ids in prompts]
        for batch, logits in in_batches(sizes, rows_per_call(model), work):
            for prompt, own in zip(batch, logits, strict=True):
                yield Patched(prompt, own[0], own[1:][restore], chosen[0][1])


def patch_prompts(
    model: Model, prompts: Prompts, layers: Int[np.ndarray, " variant"], vectors_for: VectorsFor
) -> Iterator[Patched]:
    return Patcher(model)(prompts, layers, vectors_for)


def patched_logits(
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    layers: int | Sequence[int],
    vectors: Float[np.ndarray, "variant width"],
    *,
    bos: str = "tokenizer",
    chat_template: bool = False,
    suffix: str = "",
) -> Float[np.ndarray, "variant vocab"]:
    """Next-token logits of `text`, once for each row of `vectors`.

    Variant i replaces the last token's output of block `layers[i]` with `vectors[i]`. One layer
    stands for all variants, and one vector for a single variant. The options are `extract`'s.
    """
    vectors = np.atleast_2d(vectors)
    width = text_config(model).hidden_size
    if vectors.shape[1:] != (width,) or not np.isfinite(vectors).all():
        raise InputError(f"Expected finite vectors [variant, {width}], got shape {vectors.shape}.")
    if np.size(layers) not in (1, len(vectors)):
        raise InputError(f"There are {len(vectors)} vectors but {np.size(layers)} layers.")
    form = PromptFormat(bos=bos, chat_template=chat_template, suffix=suffix)
    prompts = tokenize(model, tokenizer, [text], form)
    each = np.broadcast_to(layers, len(vectors))
    (result,) = patch_prompts(model, prompts, each, lambda prompt: vectors)
    return result.variants.cpu().numpy()
