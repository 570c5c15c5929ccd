"""Read and patch the last token of texts: the short way in, for a user's own analysis."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from llm_bridge.forward.proofs.structure import require_finite_logits
from llm_bridge.loading.models import Model, Tokenizer, require_head, text_config, tokenize
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.model import HookedModel
from stats.checks import as_numpy
from stats.edits import Edit, Site
from stats.errors import InputError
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
    inputs = Inputs.at_last_tokens(prompts)
    if isinstance(text, str):
        edits = map(Edit.swap, (Site(int(layer)) for layer in each_layer), vectors)
        logits = hooked.logits(inputs, list(edits))[0]
    else:
        at_each_layer = tuple(
            Edit.swap(Site(int(layer)), vectors).only_at(np.equal(each_layer, layer))
            for layer in set(each_layer)
        )
        logits = hooked.logits(inputs, [at_each_layer])[:, 0]
    require_finite_logits(model, bool(np.isfinite(logits).all()))
    return logits
