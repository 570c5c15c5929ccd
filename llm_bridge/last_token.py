"""Read and patch the last token of texts: the short way in, for a user's own analysis."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.kernels import faster_kernels
from llm_bridge.forward.layouts import whole_texts
from llm_bridge.forward.passes import logits_with_one_patch_each
from llm_bridge.forward.proofs.agreement import relative_error, tolerance
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import frozen, rows_per_call
from llm_bridge.loading.models import Model, Tokenizer, require_head, text_config, tokenize
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.model import HookedModel
from stats.checks import as_numpy
from stats.edits import Edit, Site
from stats.errors import InputError, is_out_of_memory
from stats.inputs import Inputs, Ragged


def read_last_tokens(
    model: HookedModel, prompts: Ragged, on_progress: Callable[[int], None] = lambda count: None
) -> Float[np.ndarray, "text layer width"]:
    """Each block's output."""
    sites = [Site(layer) for layer in range(model.depth)]
    found = model.read(Inputs.at_last_tokens(prompts), sites, on_progress)
    return np.stack([found[site] for site in sites], axis=1)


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
    return read_last_tokens(
        HookedModel(model), tokenize(model, tokenizer, texts, form), on_progress
    )


def _one_patch_each(
    model: Model,
    sites: Sites,
    prompts: Ragged,
    layers: Sequence[int],
    vectors: Float[np.ndarray, "text width"],
) -> Float[np.ndarray, "text vocab"]:
    """No two texts share work, so they only run in batches. A batch is kept if one short text
    gives the same logits alone, and otherwise each of its texts runs alone."""
    lowest_checked = len(sites.blocks)

    def run(texts: list[int], *, fast: bool) -> Float[Tensor, "text vocab"]:
        inputs = Inputs.at_last_tokens([prompts[text] for text in texts])
        layout = whole_texts(model, replace(inputs, answers=[[0]] * len(texts)))
        each_layer = [layers[text] for text in texts]
        with faster_kernels(model) if fast else nullcontext():
            return logits_with_one_patch_each(
                model, sites, layout, each_layer, vectors[texts], shortcut=fast
            )

    def agrees(texts: list[int], found: Float[Tensor, "text vocab"]) -> bool:
        """A high patch would hide whatever went wrong below it, so a lower one is checked anew."""
        nonlocal lowest_checked
        witness = min(texts, key=lambda text: (layers[text], len(prompts[text])))
        if layers[witness] < lowest_checked:
            alone = run([witness], fast=False)
            error = relative_error(found[None, [texts.index(witness)]], alone[None], alone[None])
            if not error <= tolerance(model.dtype):
                return False
            if len(prompts[witness]) < len(prompts[texts[0]]):  # so padding was put to the test
                lowest_checked = layers[witness]
        return bool(found.sum().isfinite())

    def checked(texts: list[int]) -> Float[Tensor, "text vocab"]:
        try:
            if agrees(texts, found := run(texts, fast=True)):
                return found
        except Exception as failure:  # a family can refuse a batch with any exception
            if is_out_of_memory(failure):
                raise
        return torch.cat([run([text], fast=False) for text in texts])

    sizes = [len(ids) for ids in prompts]
    with frozen(model):
        # Short texts differ much in length, so small batches spare more padding than they cost.
        batches = in_batches(sizes, rows_per_call(model) // 2, checked)
        order, parts = zip(*((texts, found.cpu()) for texts, found in batches), strict=True)
    logits = torch.cat(parts)[np.argsort(np.concatenate(order))]
    if not logits.sum().isfinite():
        raise InputError(f"The logits are not finite in {model.dtype}. Use the dtype float32.")
    return logits.numpy()


def patched_logits(
    model: Model,
    tokenizer: Tokenizer,
    text: str | Sequence[str],
    layers: int | Sequence[int],
    vectors: Float[np.ndarray, "variant width"],
    *,
    bos: str = "tokenizer",
    chat_template: bool = False,
    suffix: str = "",
) -> Float[np.ndarray, "variant vocab"]:
    """Next-token logits of `text`, once for each row of `vectors`.

    Variant i replaces the last token's output of block `layers[i]` with `vectors[i]`. One layer
    stands for all variants, and one vector for a single variant. With a list of texts, text i has
    variant i alone, and they run in batches. The options are `extract`'s.
    """
    vectors, named = np.atleast_2d(as_numpy(vectors, "vectors")), as_numpy(layers, "layers")
    width = text_config(model).hidden_size
    if vectors.shape[1:] != (width,) or not np.isfinite(vectors).all():
        raise InputError(f"Expected finite vectors [variant, {width}], got shape {vectors.shape}.")
    if named.size not in (1, len(vectors)):
        raise InputError(f"There are {len(vectors)} vectors but {named.size} layers.")
    form = PromptFormat(bos=bos, chat_template=chat_template, suffix=suffix)
    prompts = tokenize(model, tokenizer, [text] if isinstance(text, str) else list(text), form)
    if not isinstance(text, str) and len(prompts) != len(vectors):
        raise InputError(
            f"There are {len(prompts)} texts but {len(vectors)} vectors. Give one each."
        )
    require_head(model)
    hooked, each_layer = HookedModel(model), np.broadcast_to(named.ravel(), len(vectors)).tolist()
    if not each_layer or any(layer not in range(hooked.depth) for layer in each_layer):
        raise InputError(f"Give each variant a layer from 0 to {hooked.depth - 1}, not {layers}.")
    if not isinstance(text, str):
        return _one_patch_each(model, hooked.sites, prompts, [*map(int, each_layer)], vectors)
    edits = [
        Edit.swap(Site(int(layer)), vector)
        for layer, vector in zip(each_layer, vectors, strict=True)
    ]
    ((_, logits),) = hooked.logits(Inputs.at_last_tokens(prompts), edits)
    return logits[:, 0].cpu().numpy()
