"""The model under study, loaded when a stage first needs it and not before."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from experiments.common.console import note, progress
from experiments.common.memory import free_memory, require_memory
from experiments.common.pieces import Keep, keep_nothing
from experiments.fars.design import Activations
from experiments.fars.settings import Settings
from llm_bridge import models
from llm_bridge.extraction import extract_prompts
from llm_bridge.hooks import input_device
from llm_bridge.hub import model_version
from llm_bridge.patching import Patched, patch_prompts
from llm_bridge.prompts import PromptFormat, TextError, require_runnable
from stats.errors import InputError

_TEXTS_A_PIECE = 128


class Subject:
    """At most one set of weights, trained or untrained, is in memory at a time."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        self.version = model_version(name)
        self.device = models.choose_device(settings.device)
        on_gpu = settings.dtype == "auto" and self.device.type == "cuda"
        dtype = models.choose_dtype(settings.gpu_dtype if on_gpu else settings.dtype, self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        self._loaded: dict[bool, models.Model] = {}
        if settings.device_map:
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
        if self._settings.device_map:  # random weights are made on the host, then spread
            gpus = [torch.device(at) for at in range(torch.cuda.device_count() * trained)]
        free = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        free += free_memory() if self._settings.device_map or not gpus else 0
        mend = "Try --dtype bfloat16, --device-map auto or a smaller model."
        require_memory(1.1 * needed, f"{self.name} in {self.dtype}", mend, free)

    def load(self, *, trained: bool = True) -> tuple[models.Model, models.Tokenizer]:
        if trained not in self._loaded:
            self.release()
            self._require_room(trained)
            note(f"  Loading {self.name}{'' if trained else ' with random weights'}")
            options: dict[str, Any] = {"device": str(self.device), "dtype": self.dtype}
            options["device_map"] = self._settings.device_map
            self._loaded[trained] = (
                models.load_model(self.name, **options)[0]
                if trained
                else models.build_untrained(self.config, seed=self._settings.seed, **options)
            )
        return self._loaded[trained], self.tokenizer

    def release(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Needs no weights, so a text that is too long is refused before any are loaded."""
        form = PromptFormat(**self._settings.pick("bos", "chat_template", "suffix"))
        prompts = form.encode(self.tokenizer, texts)
        try:
            require_runnable(prompts, self.config.get_text_config(decoder=True))
        except TextError as error:
            start = texts[error.index][:40]
            raise InputError(f"The text that starts {start!r} {error.problem}") from error
        return prompts

    def extract(
        self, texts: Sequence[str], *, trained: bool = True, keep: Keep = keep_nothing
    ) -> Activations:
        """The pieces are the same in every run, so that a resumed one gives the same values."""
        prompts, activations = self.tokenize(texts), np.empty(0, dtype=np.float32)
        order = np.argsort([-len(ids) for ids in prompts], kind="stable")
        model = self.load(trained=trained)[0]
        with progress("Extracting", len(texts)) as advance:
            for start in range(0, len(order), _TEXTS_A_PIECE):
                rows = order[start : start + _TEXTS_A_PIECE]

                def compute(rows: np.ndarray = rows) -> dict[str, np.ndarray]:
                    return {"x": extract_prompts(model, [prompts[row] for row in rows])}

                piece = keep(start, compute)["x"]
                if start == 0:
                    activations = np.empty((len(texts), *piece.shape[1:]), dtype=np.float32)
                activations[rows] = piece
                advance(len(rows))
        return activations

    def patch(
        self,
        texts: Sequence[str],
        layers: Int[np.ndarray, " variant"],
        vectors_for: Callable[[int], Float[np.ndarray, "variant width"]],
    ) -> Iterator[Patched]:
        return patch_prompts(self.load()[0], self.tokenize(texts), layers, vectors_for)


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


class LoadedSubject(Subject):
    """A model that the caller loaded. It stays where it is, beside its untrained control."""

    def __init__(
        self, model: models.Model, tokenizer: models.Tokenizer, name: str, settings: Settings
    ) -> None:
        self.name, self._settings, self._model, self._loaded = name, settings, model, {}
        self.config, self.tokenizer = model.config, tokenizer
        self.version = _fingerprint(model, tokenizer)
        self.device, self.dtype = input_device(model), str(model.dtype).removeprefix("torch.")

    def load(self, *, trained: bool = True) -> tuple[models.Model, models.Tokenizer]:
        if not trained:
            return super().load(trained=False)
        self.release()
        return self._model, self.tokenizer
