"""A Hugging Face model under study, loaded when a stage first needs it and not before."""

import gc
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from experiments.console import note
from experiments.resources.loading import Loading
from experiments.resources.memory import free_memory, require_memory
from llm_bridge.forward.hooked_model import HookedModel
from llm_bridge.forward.state import input_device
from llm_bridge.loading import models
from llm_bridge.loading.hub import model_version
from llm_bridge.loading.prompts import PromptFormat, TextError, require_runnable
from stats.errors import InputError


class Loaded(NamedTuple):
    """A model that the caller loaded. It stays where it is, beside its untrained control."""

    module: models.Model
    tokenizer: models.Tokenizer
    name: str


def _fingerprint(model: models.Model, tokenizer: models.Tokenizer) -> str:
    """Changes with any weight, with the adapters in use, and with the tokenizer."""
    switches = [
        [
            getattr(module, name, None)
            for name in ("scaling", "_active_adapter", "_disable_adapters")
        ]
        for module in model.modules()
    ]
    words = sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer("a").input_ids
    digest = hashlib.sha256(repr((model.config.to_json_string(), switches, words)).encode())
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise InputError(
                f"{name} is offloaded. Pass the model's name and a device_map instead."
            )
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


class ModelSource:
    """Gives the trained model or its untrained control, and holds at most one that it loaded."""

    def __init__(self, model: str | Loaded, loading: Loading, seed: int) -> None:
        self._loading, self._seed = loading, seed
        self._held: dict[str, HookedModel] = {}
        self.given = model if isinstance(model, Loaded) else None
        if isinstance(model, Loaded):
            self.name, self.version = model.name, _fingerprint(model.module, model.tokenizer)
            self.device, dtype = input_device(model.module), model.module.dtype
        else:
            self.name, self.version = model, model_version(model)
            self.device = models.choose_device(loading.device)
            on_gpu = loading.dtype == "auto" and self.device.type == "cuda"
            dtype = models.choose_dtype(loading.gpu_dtype if on_gpu else loading.dtype, self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        if loading.device_map:
            models.require_accelerate()

    @cached_property
    def config(self) -> Any:
        return self.given.module.config if self.given else models.load_config(self.name)

    @cached_property
    def tokenizer(self) -> models.Tokenizer:
        return self.given.tokenizer if self.given else models.load_tokenizer(self.name)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def depth(self) -> int:
        return self.text_config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.text_config.hidden_size

    def tokenize(self, texts: Sequence[str], form: PromptFormat) -> list[list[int]]:
        """Needs no weights, so a text that is too long is refused before any are loaded."""
        prompts = form.encode(self.tokenizer, texts)
        try:
            require_runnable(prompts, self.text_config)
        except TextError as error:
            start = texts[error.index][:40]
            raise InputError(f"The text that starts {start!r} {error.problem}") from error
        return prompts

    def _require_room(self, *, trained: bool) -> None:
        needed = models.count_parameters(self.config) * getattr(torch, self.dtype).itemsize
        gpus = [self.device] if self.device.type == "cuda" else []
        if self._loading.device_map:  # random weights are made on the host, then spread
            gpus = [torch.device(at) for at in range(torch.cuda.device_count())] if trained else []
        free = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        if self._loading.device_map or not gpus:
            free += free_memory()
        mend = "Try --dtype bfloat16, --device-map auto or a smaller model."
        require_memory(1.1 * needed, f"{self.name} in {self.dtype}", mend, free)

    def trained(self) -> HookedModel:
        if "trained" not in self._held:
            self.release()
            self._held["trained"] = HookedModel(self.given.module if self.given else self._load())
        return self._held["trained"]

    def _load(self) -> models.Model:
        self._require_room(trained=True)
        note(f"  Loading {self.name}")
        return models.load_model(
            self.name,
            device=str(self.device),
            dtype=self.dtype,
            device_map=self._loading.device_map,
        )[0]

    def untrained(self) -> HookedModel:
        """The same architecture with random weights."""
        if "untrained" not in self._held:
            self.release()
            self._require_room(trained=False)
            note(f"  Loading {self.name} with random weights")
            module = models.build_untrained(
                self.config,
                seed=self._seed,
                device=str(self.device),
                dtype=self.dtype,
                device_map=self._loading.device_map,
            )
            self._held["untrained"] = HookedModel(module)
        return self._held["untrained"]

    def release(self) -> None:
        if self._held:
            self._held.clear()
            gc.collect()
            torch.cuda.empty_cache()
