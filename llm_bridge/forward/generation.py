"""Edit a model while it generates, through its own `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import GenerationConfig

from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.edits import apply_edits, stack_edits
from llm_bridge.forward.proofs.structure import PartsProof
from llm_bridge.forward.sites import Hidden, Sites
from llm_bridge.forward.state import frozen, input_device, rows_per_call, uncompiled
from llm_bridge.loading.models import Model, Tokenizer, is_hugging_face, require_head
from stats.edits import Edit
from stats.errors import InputError
from stats.inputs import Ragged

_COLDEST = 1e-6  # below this temperature sampling is greedy, and would overflow


def _record_last(module: nn.Module) -> None:
    """transformers fills `hidden_states` by hooks that stay after their first use. They must come
    after an edit to show it, and all other hooks keep their order."""
    hooks: Any = module._forward_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__module__", "").startswith("transformers."):
            hooks.move_to_end(key)


@contextmanager
def editing(model: Model, edit: Edit) -> Iterator[None]:
    """Inside, every call of the model has the edit at every position.

    No position is special, so a cache, padding and beams need no bookkeeping.
    """
    if not is_hugging_face(model):
        raise InputError(f"Give a loaded Hugging Face model or a wrapped one, not {model!r:.60}.")
    sites = Sites(model)
    edit.require_fit(1, sites.width(edit.site))
    ready = stack_edits([edit], 1, input_device(model))  # not again for each new token

    def change(hidden: Hidden) -> Hidden:
        return apply_edits(hidden, ready).to(hidden.dtype)

    PartsProof(model, sites).require([edit.site])
    with uncompiled(), sites.hook(edit.site, change, batch=1):
        _record_last(sites.module(edit.site))
        yield


def _end_tokens(model: Model) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else np.ravel(ends).tolist()


@contextmanager
def _plain_decoding(model: Model) -> Iterator[None]:
    """Of the settings that the model was saved with, only its end tokens hold inside. `generate`
    would fill any setting that it is not given from those."""
    plain = GenerationConfig(eos_token_id=_end_tokens(model) or None)
    with ExitStack() as undo:
        for module in model.modules():  # an adapter's wrapper has its own
            if "generation_config" in vars(module):
                undo.callback(setattr, module, "generation_config", module.generation_config)
                module.generation_config = plain
        yield


def _continue_batch(
    model: Model, prompts: Ragged, new_tokens: int, temperature: float, rows: list[int]
) -> list[list[int]]:
    ends, longest = _end_tokens(model), max(len(prompts[row]) for row in rows)
    padding = ends[0] if ends else 0
    ids = [[padding] * (longest - len(prompts[row])) + list(prompts[row]) for row in rows]
    mask = [[at >= longest - len(prompts[row]) for at in range(longest)] for row in rows]
    sampling = {"temperature": temperature, "top_k": 0} if temperature >= _COLDEST else {}
    written = model.generate(
        input_ids=torch.tensor(ids, device=input_device(model)),
        attention_mask=torch.tensor(mask, dtype=torch.long, device=input_device(model)),
        max_new_tokens=new_tokens,
        pad_token_id=padding,
        do_sample=bool(sampling),
        **sampling,
    )
    continuations = []
    for tokens in written[:, longest:].tolist():
        end = next((at + 1 for at, token in enumerate(tokens) if token in ends), len(tokens))
        continuations.append(tokens[:end])
    return continuations


def continue_prompts(
    model: Model, prompts: Ragged, *, new_tokens: int, temperature: float, seed: int
) -> list[list[int]]:
    """Each prompt's new tokens, up to and with an end token. A temperature of 0 is greedy, and any
    other samples from the whole vocabulary."""
    require_head(model)
    sizes = [len(ids) + new_tokens for ids in prompts]
    found: dict[int, list[int]] = {}
    work = partial(_continue_batch, model, prompts, new_tokens, temperature)
    with frozen(model), _plain_decoding(model), torch.random.fork_rng():
        torch.manual_seed(seed)
        for rows, continuations in in_batches(sizes, 2 * rows_per_call(model), work):
            found.update(zip(rows, continuations, strict=True))
    return [found[row] for row in range(len(prompts))]


def continuation_text(tokenizer: Tokenizer, prompt: Sequence[int], continuation: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space that a text starts with."""
    before, whole, alone = tokenizer.batch_decode(
        [list(prompt), [*prompt, *continuation], continuation], skip_special_tokens=True
    )
    return whole.removeprefix(before) if whole.startswith(before) else alone
