"""Load a Hugging Face language model, and find its blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import UInt8
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoTokenizer,
)
from transformers.initialization import no_init_weights

from llm_bridge.loading.adapters import with_adapter
from llm_bridge.loading.hub import Location, local_file, locate, split_revision
from llm_bridge.loading.prompts import PLAIN, PromptFormat, require_runnable
from stats.errors import InputError, require_choice

# Any causal LM or tokenizer of transformers, or a wrapper that behaves as one.
Model: TypeAlias = Any
Tokenizer: TypeAlias = Any

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
_NO_SAFETENSORS = (
    "no safetensors weights were found, and pickled ones (.bin) are never opened. If you trust "
    "those, load them with transformers, call save_pretrained, and name that folder. If a download "
    "was cut short, connect and run this again."
)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()  # KL needs float64
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(
            f"PyTorch cannot compute in float64 on the device {name!r}, or has no such device. "
            "Choose auto, cpu, or a GPU like cuda:0."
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
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{name} does not fit on the device. Try --dtype bfloat16, --device-map auto or a "
            "smaller model."
        ) from error
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        if "file named model.safetensors" in cause:
            cause = _NO_SAFETENSORS
        raise InputError(f"Cannot load {name!r} as a language model: {cause}") from error


def _source(place: Location) -> dict[str, Any]:
    """Naming the commit keeps all files to one version. It also stops transformers from asking
    the hub to convert pickled weights, which it does for the branch main."""
    source, commit, _ = place
    return {"pretrained_model_name_or_path": source, "revision": commit, "trust_remote_code": False}


def _without_adapter(place: Location) -> Location:
    return locate(place.base) if place.base else place


def load_tokenizer(name: str) -> Tokenizer:
    """An adapter that was saved without one uses its base's."""
    with _loading(name):
        place = locate(name)
        if place.base and not local_file(place, "tokenizer_config.json"):
            return load_tokenizer(place.base)
        config = load_config(place.base, encoders=True) if place.base else None
        return AutoTokenizer.from_pretrained(**_source(place), config=config)


def is_hugging_face(model: Any) -> bool:
    """A user's own module may have a `config` too."""
    return hasattr(getattr(model, "config", None), "get_text_config")


def is_encoder(config: Any) -> bool:
    """Whether it is a masked language model, in which every token sees the whole text."""
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        return False
    return not getattr(config, "is_decoder", type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)


def require_decoder(config: Any, name: str) -> None:
    if is_encoder(config):
        raise InputError(
            f"{name!r} is an encoder, and this needs a causal language model. Name a decoder, or "
            "study the encoder with `subspan ask`."
        )


def load_config(name: str, *, encoders: bool = False) -> Any:
    """Of a causal language model, or with `encoders` also of a masked one."""
    with _loading(name):
        config = AutoConfig.from_pretrained(**_source(_without_adapter(locate(name))))
    if not encoders:
        require_decoder(config, name)
    if _auto_class(config) is None:
        raise InputError(
            f"{name!r} is of the type {config.model_type}, and no causal language model. "
            "Name a decoder."
        )
    return config


def _auto_class(config: Any) -> Any:
    if is_encoder(config):
        return AutoModelForMaskedLM
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    # As Mistral 3, which is a decoder inside a wrapper that also takes images.
    takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if takes_images and not config.is_encoder_decoder else None


def has_head(model: Model) -> bool:
    return model.get_output_embeddings() is not None


def require_head(model: Model) -> None:
    if not has_head(model):
        raise InputError(
            f"This {type(model).__name__} has no language model's head, so it writes nothing and "
            "can only be probed. Name the model with its head."
        )


def _whole_on(place: torch.device) -> dict[str, torch.device] | None:
    """Each tensor then goes straight to a GPU, and a change of dtype needs no room on the host."""
    return None if place.type == "cpu" else {"": place}


@torch.inference_mode(False)  # weights that are made inside it have no gradients
def load_weights(
    name: str, *, device: str, dtype: str, device_map: str | dict | None, encoders: bool
) -> Model:
    """The model of `load_model`, without its tokenizer."""
    place = choose_device(device)
    config, location = load_config(name, encoders=encoders), locate(name)
    with _loading(name):
        source = _source(_without_adapter(location))
        loaded: Any = _auto_class(config).from_pretrained(
            **source,
            # transformers 5.17 would look for an adapter on the branch main.
            adapter_kwargs={"revision": source["revision"]},
            config=config,
            dtype=choose_dtype(dtype, place),
            device_map=device_map or _whole_on(place),
            use_safetensors=True,
            output_loading_info=True,
        )
    model, loading = loaded
    missing, trunk = sorted(loading["missing_keys"]), f"{model.base_model_prefix}."
    is_classifier = any(name.endswith(_OTHER_HEADS) for name in config.architectures or ())
    is_trunk_whole = model.base_model is not model and not any(
        at.startswith(trunk) for at in missing
    )
    if (missing or is_classifier) and is_trunk_whole:
        model = model.base_model  # it has no language model's head, and can still be probed
    elif missing:
        kind = "masked" if is_encoder(config) else "causal"
        raise InputError(
            f"{name!r} has no weights for {missing[0]}, which would be left random. "
            f"Name a complete {kind} language model."
        )
    model.name_or_path = model.config.name_or_path = split_revision(name)[0]  # not the cache's
    if location.base:
        with _loading(name):
            model = with_adapter(model, name, location)
    return model.eval()


def load_model(
    name: str,
    *,
    device: str = "auto",
    dtype: str = "auto",
    device_map: str | dict | None = None,
    encoders: bool = False,
) -> tuple[Model, Tokenizer]:
    """Load a model and its tokenizer by folder or hub `name[@revision]`, on CUDA when present.

    A PEFT adapter is loaded onto the base that it names. `device_map` is that of transformers, and
    spreads a large model over devices. `encoders` admits masked language models. A checkpoint
    without a head gives a model that can only be read. Only safetensors weights are opened, and no
    code from the model's repository is run.
    """
    name = str(name)
    model = load_weights(name, device=device, dtype=dtype, device_map=device_map, encoders=encoders)
    return model, load_tokenizer(name)


def _from_config(config: Any, dtype: torch.dtype, place: torch.device) -> Model:
    with place:  # a copy, because building a model writes to its configuration
        return _auto_class(config).from_config(
            deepcopy(config), dtype=dtype, trust_remote_code=False
        )


def build_empty(config: Any) -> Model:
    """The model's modules and shapes, without loading or allocating any weights."""
    return _from_config(config, torch.float32, torch.device("meta"))


def count_parameters(config: Any) -> int:
    return build_empty(config).num_parameters()


def _bits_a_weight(config: Any) -> int | None:
    """In the linear layers of a quantised checkpoint. The formats name it in different ways."""
    quantisation = getattr(config, "quantization_config", None)
    if not quantisation:
        return None
    settings = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    is_8_bit = settings.get("load_in_8bit") or "fp8" in str(settings.get("quant_method"))
    return settings.get("bits") or (8 if is_8_bit else 4)


def weight_bytes(config: Any, dtype: torch.dtype) -> int:
    """Of the loaded checkpoint. If it is quantised, only the blocks' matrices are."""
    model, bits = build_empty(config), _bits_a_weight(config)
    if bits is None:
        return model.num_parameters() * dtype.itemsize
    packed = sum(part.numel() for part in find_blocks(model).parameters() if part.ndim > 1)
    return (model.num_parameters() - packed) * dtype.itemsize + packed * bits // 8


def _drawn_once(build: Callable[[], Model]) -> Model | None:
    """Usually PyTorch draws each weight, and the family draws it again. None if the family's own
    rule leaves one out."""
    with no_init_weights():
        model = build()
    for weights in model.parameters():
        weights.data.view(-1)[:1] = torch.nan
    model.init_weights()
    is_whole = not any(weights.data.view(-1)[:1].isnan().any() for weights in model.parameters())
    return model if is_whole else None


def build_untrained(
    config: Any, *, seed: int, device: str, dtype: str, device_map: str | None = None
) -> Model:
    place = choose_device(device)
    with torch.random.fork_rng(), _loading("The untrained control"):
        torch.manual_seed(seed)
        start = torch.device("cpu") if device_map else place
        build = partial(_from_config, config, choose_dtype(dtype, place), start)
        model = (_drawn_once(build) or build()).eval()
    if device_map:
        from accelerate import dispatch_model, infer_auto_device_map

        whole = [*{type(block).__name__ for block in find_blocks(model)}]
        whole += model._no_split_modules or ()
        return dispatch_model(model, infer_auto_device_map(model, no_split_module_classes=whole))
    return model


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """A quantised model's state also holds packed tensors, tuples of them, and dtypes."""
    if isinstance(value, tuple):
        for part in value:
            yield from _plain_tensors(part)
    elif isinstance(value, torch.Tensor):
        is_packed = value.is_quantized or type(value) not in (torch.Tensor, torch.nn.Parameter)
        yield value.dequantize() if is_packed else value


def raw_weights(model: Model) -> Iterator[UInt8[np.ndarray, " byte"]]:
    for name, value in model.state_dict().items():
        for tensor in _plain_tensors(value):
            if tensor.is_meta:
                raise InputError(
                    f"{name} is offloaded. Pass the model's name and a device_map instead."
                )
            yield tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def find_blocks(model: Model) -> nn.ModuleList:
    """The shallowest list under the decoder, or in an encoder, that has one module a layer."""
    depth = getattr(text_config(model), "num_hidden_layers", None)
    stack = model if is_encoder(model.config) else model.get_decoder()
    lists = [
        (name.count("."), module)
        for name, module in stack.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    ]
    if not lists:
        raise InputError(f"Cannot find a list of {depth} blocks in {type(model).__name__}.")
    return min(lists, key=lambda found: found[0])[1]


def tokenize(
    model: Model, tokenizer: Tokenizer, texts: list[str], form: PromptFormat = PLAIN
) -> list[list[int]]:
    """Token ids. Nothing is cut: a long text is refused."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise InputError("Expected a list of strings.")
    if len(texts) == 0:
        raise InputError("There are no texts to run.")
    prompts = form.encode(tokenizer, texts)
    require_runnable(prompts, text_config(model))
    return prompts
