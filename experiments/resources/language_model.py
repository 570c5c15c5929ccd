"""A Hugging Face model under study, loaded when a stage first needs it and not before."""

import gc
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from experiments.pages.console import note
from experiments.resources.memory import free_memory, require_memory
from llm_bridge.loading import models
from llm_bridge.loading.hub import model_version
from stats.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Loading:
    seed: int
    device: str = "auto"
    dtype: str = "auto"
    gpu_dtype: str = "auto"
    device_map: str | None = None


class LanguageModel:
    """At most one set of weights, trained or untrained, is in memory at a time."""

    def __init__(self, name: str, loading: Loading) -> None:
        self.name, self._loading = name, loading
        self.version = model_version(name)
        self.device = models.choose_device(loading.device)
        on_gpu = loading.dtype == "auto" and self.device.type == "cuda"
        dtype = models.choose_dtype(loading.gpu_dtype if on_gpu else loading.dtype, self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        self._loaded: dict[bool, models.Model] = {}
        if loading.device_map:
            models.require_accelerate()

    @cached_property
    def config(self) -> Any:
        return models.load_config(self.name)

    @cached_property
    def tokenizer(self) -> models.Tokenizer:
        return models.load_tokenizer(self.name)

    @property
    def depth(self) -> int:
        return self.config.get_text_config(decoder=True).num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.get_text_config(decoder=True).hidden_size

    def _require_room(self, trained: bool) -> None:
        needed = models.count_parameters(self.config) * getattr(torch, self.dtype).itemsize
        gpus = [self.device] if self.device.type == "cuda" else []
        if self._loading.device_map:  # random weights are made on the host, then spread
            gpus = [torch.device(at) for at in range(torch.cuda.device_count() * trained)]
        free = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        free += free_memory() if self._loading.device_map or not gpus else 0
        mend = "Try --dtype bfloat16, --device-map auto or a smaller model."
        require_memory(1.1 * needed, f"{self.name} in {self.dtype}", mend, free)

    def load(self, *, trained: bool = True) -> tuple[models.Model, models.Tokenizer]:
        if trained not in self._loaded:
            self.release()
            self._require_room(trained)
            note(f"  Loading {self.name}{'' if trained else ' with random weights'}")
            options: dict[str, Any] = {"device": str(self.device), "dtype": self.dtype}
            options["device_map"] = self._loading.device_map
            self._loaded[trained] = (
                models.load_model(self.name, **options)[0]
                if trained
                else models.build_untrained(self.config, seed=self._loading.seed, **options)
            )
        return self._loaded[trained], self.tokenizer

    def release(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()


def choose_layers(text: str | None, depth: int, count: int) -> list[int]:
    if text is None:
        return np.unique(np.linspace(0, depth - 1, count).round().astype(int)).tolist()
    if text.strip() == "all":
        return list(range(depth))
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) < depth for part in parts):
        raise InputError(
            f"--layers takes all, or a comma list from 0 to {depth - 1}, not {text!r}."
        )
    return sorted({int(part) for part in parts})
