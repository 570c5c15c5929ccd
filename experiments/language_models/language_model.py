"""A Hugging Face model under study, loaded when a stage first needs it and not before."""

import gc
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from experiments.console import note
from experiments.language_models.loading import DTYPES, Loading
from experiments.language_models.memory import free_memory, require_memory
from experiments.language_models.source import Source
from experiments.run_folder.folder import RunFolder
from llm_bridge.forward.generation import continue_prompts, editing
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import input_device
from llm_bridge.loading import models
from llm_bridge.loading.hub import model_version
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.inputs import Ragged

_SHARE_FOR_WEIGHTS = 0.1  # of the free memory, for copies of them that multiply faster
_SHARE_TO_RECALL = 0.02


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
    for weights in models.raw_weights(model):
        digest.update(weights.data)
    return digest.hexdigest()


class ModelSource(Source):
    """It holds at most one model that it loaded."""

    def __init__(
        self,
        model: str | Loaded,
        loading: Loading,
        seed: int,
        *,
        encoders: bool = False,
        folder: str | None = None,
    ) -> None:
        """`folder` is where a model is loaded from, if its name does not lead there from here."""
        self._loading, self._seed, self._encoders = loading, seed, encoders
        self._held: dict[str, HookedModel] = {}
        self.given = model if isinstance(model, Loaded) else None
        self.is_loaded = self.given is not None
        if isinstance(model, Loaded):
            self.name = model.name
            self.device = models.choose_device(str(input_device(model.module)))
            dtype = model.module.dtype
        else:
            self.name = model
            self.device = models.choose_device(loading.device)
            on_gpu = loading.dtype == "auto" and self.device.type == "cuda"
            dtype = models.choose_dtype(loading.gpu_dtype if on_gpu else loading.dtype, self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        self._needs_control = False
        self._place = folder or self.name

    @cached_property
    def version(self) -> str:
        if self.given:
            return _fingerprint(self.given.module, self.given.tokenizer)
        return model_version(self._place)

    @property
    def whereabouts(self) -> dict[str, str]:
        is_folder = not self.given and Path(self._place).is_dir()
        return {"folder": str(Path(self._place).resolve())} if is_folder else {}

    def adopt_dtype(self, run: RunFolder, stage: str) -> None:
        """`auto` means the dtype of this model's finished stage, so that work done on a GPU is
        not done again on a CPU."""
        earlier = run.finished.get(stage, {}).get("settings", {})
        asked = self._loading.gpu_dtype if self.device.type == "cuda" else "auto"
        is_open = not self.given and self._loading.dtype == asked == "auto"
        if is_open and earlier.get("model") == self.name and earlier.get("dtype") in DTYPES:
            if earlier["dtype"] != self.dtype:
                note(f"Keeping to {earlier['dtype']}, as in {run.path}. --dtype would change it.")
            self.dtype = earlier["dtype"]

    def expect_control(self) -> None:
        """Room for the untrained control is then checked before the trained model does any work."""
        self._needs_control = True

    def expect_reruns(self, prompts: Ragged) -> None:
        """Their keys and values are kept, if all of them fit."""
        per_token = 2 * self.depth * self.width * getattr(torch, self.dtype).itemsize
        model, needed = self.trained(), per_token * sum(map(len, prompts))
        if needed <= _SHARE_TO_RECALL * self.free_memory() and not self.is_encoder:
            model.recall.expect(prompts, needed)

    @cached_property
    def config(self) -> Any:
        if self.given is None:
            return models.load_config(self._place, encoders=self._encoders)
        if not self._encoders:
            models.require_decoder(self.given.module.config, self.name)
        return self.given.module.config

    @cached_property
    def tokenizer(self) -> models.Tokenizer:
        return self.given.tokenizer if self.given else models.load_tokenizer(self._place)

    @property
    def has_head(self) -> bool:
        return models.has_head(self.trained().module)

    def sites(self, part: str, layers: Sequence[int]) -> list[Site]:
        """By the shape of a model that has no weights."""
        found = Sites(models.build_empty(self.config))
        for layer in layers:
            found.width(Site(layer, part, 0 if part == "head" else None))
        heads: Sequence[int | None] = range(found.heads) if part == "head" else [None]
        return [Site(layer, part, head) for layer in layers for head in heads]

    def generate(
        self, prompts: Ragged, edit: Edit, *, new_tokens: int, temperature: float, seed: int
    ) -> list[list[int]]:
        model = self.trained().module
        with editing(model, edit):
            return continue_prompts(
                model, prompts, new_tokens=new_tokens, temperature=temperature, seed=seed
            )

    def bytes_on_host(self) -> int:
        """Of the one model that this holds at a time. Random weights are never quantised."""
        if self.device.type != "cpu" or self._loading.device_map:
            return 0
        return models.count_parameters(self.config) * getattr(torch, self.dtype).itemsize

    def _require_room(self, *, trained: bool) -> None:
        dtype = getattr(torch, self.dtype)
        if trained:
            what, needed = self.name, models.weight_bytes(self.config, dtype)
        else:  # random weights are never quantised
            what = f"The untrained control of {self.name}"
            needed = models.count_parameters(self.config) * dtype.itemsize
        gpus = [self.device] if self.device.type == "cuda" else []
        if self._loading.device_map:  # random weights are made on the host, then spread
            gpus = [torch.device(at) for at in range(torch.cuda.device_count())] if trained else []
        free = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        if self._loading.device_map or not gpus:
            free += free_memory()
        mend = "Try --dtype bfloat16, --device-map auto or a smaller model."
        require_memory(1.1 * needed, f"{what} in {self.dtype}", mend, free)

    def trained(self) -> HookedModel:
        return self._hold("trained", self._load)

    def untrained(self) -> HookedModel:
        return self._hold("untrained", self._build)

    def _hold(self, kind: str, make: Callable[[], models.Model]) -> HookedModel:
        if kind not in self._held:
            self.release()
            if kind == "untrained" or self._needs_control:
                self._require_room(trained=False)
            self._held[kind] = HookedModel(make(), spare_memory=_SHARE_FOR_WEIGHTS * free_memory())
        return self._held[kind]

    @property
    def _placement(self) -> dict[str, Any]:
        device_map = self._loading.device_map
        return {"device": str(self.device), "dtype": self.dtype, "device_map": device_map}

    def _load(self) -> models.Model:
        if self.given:
            return self.given.module
        self._require_room(trained=True)
        note(f"  Loading {self.name}")
        return models.load_weights(self._place, encoders=self._encoders, **self._placement)

    def _build(self) -> models.Model:
        note(f"  Loading {self.name} with random weights")
        return models.build_untrained(self.config, seed=self._seed, **self._placement)

    def release(self) -> None:
        if self._held:
            self._held.clear()
            gc.collect()
            torch.cuda.empty_cache()
