"""Load a Hugging Face causal language model, and find its blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from llm_bridge.hub import model_version
from stats.errors import InputError, require_choice

# Any causal LM or tokenizer of transformers, or a wrapper that behaves as one.
Model: TypeAlias = Any
Tokenizer: TypeAlias = Any

_DTYPES = ("auto", "float32", "bfloat16", "float16")


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()  # KL needs float64
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"PyTorch cannot use the device {name!r}. Choose auto, cpu, or a GPU like cuda:0."
        ) from error
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 on a GPU that has it, since float16 overflows, and otherwise float32."""
    require_choice("dtype", name, _DTYPES)
    if name == "auto":
        half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if half else "float32"
    return getattr(torch, name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot load {name!r} as a causal language model: {cause}") from error


def load_config(name: str) -> Any:
    model_version(name)  # says why a name cannot be found, which transformers does not
    with _loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", True
    )
    if encoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = "an encoder" if encoder else f"of the type {config.model_type}"
        raise InputError(f"{name!r} is {kind}, and no causal language model. Name a decoder.")
    return config


def load_model(name: str, *, device: str = "auto", dtype: str = "auto") -> tuple[Model, Tokenizer]:
    """Load a model and its tokenizer by hub name or folder, on CUDA when present.

    Only safetensors weights are read, and no code from the model's repository is run.
    """
    name, place = str(name), choose_device(device)
    with _loading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            config=load_config(name),
            dtype=choose_dtype(dtype, place),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{name!r} has no weights for {missing[0]}, which would be left random. "
            "Name a complete causal language model."
        )
    return model.to(place).eval(), tokenizer


def load_untrained(
    name: str, *, seed: int, device: str = "auto", dtype: str = "auto"
) -> tuple[Model, Tokenizer]:
    """The same shape and tokenizer as `name`, with freshly initialised weights."""
    place = choose_device(device)
    with _loading(name), torch.random.fork_rng(), place:
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            load_config(name), dtype=choose_dtype(dtype, place), trust_remote_code=False
        )
        return model.eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def find_blocks(model: Model) -> nn.ModuleList:
    """The shallowest list under the decoder that has one module a layer."""
    depth = getattr(text_config(model), "num_hidden_layers", None)
    lists = [
        (name.count("."), module)
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not lists:
        raise InputError(f"Cannot find a list of {depth} blocks in {type(model).__name__}.")
    return min(lists, key=lambda found: found[0])[1]


def tokenize(model: Model, tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Token ids under the tokenizer's own BOS policy. Nothing is cut: a long text is refused."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise InputError("Expected a list of strings.")
    if len(texts) == 0:
        raise InputError("There are no texts to run.")
    prompts = tokenizer(list(texts), verbose=False)["input_ids"]
    limit = getattr(text_config(model), "max_position_embeddings", None)
    for row, ids in enumerate(prompts):
        if not ids:
            raise InputError(
                f"Text {row} has no tokens: it is empty, or the tokenizer's files are."
            )
        if limit and 0 < limit < len(ids):
            raise InputError(f"Text {row} has {len(ids)} tokens, and the model takes {limit}.")
    return prompts
