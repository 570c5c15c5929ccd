"""The model under study, loaded when a stage first needs it and not before."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int

from experiments.common.console import note, progress
from experiments.fars.design import Activations
from experiments.fars.settings import Settings
from llm_bridge import models
from llm_bridge.extraction import extract
from llm_bridge.hub import model_version
from llm_bridge.patching import Patched, patch_prompts


class Subject:
    """At most one set of weights, trained or untrained, is in memory at a time."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._seed = name, settings.seed
        self.version = model_version(name)
        self.device = models.choose_device(settings.device)
        on_gpu = settings.dtype == "auto" and self.device.type == "cuda"
        dtype = models.choose_dtype(settings.gpu_dtype if on_gpu else settings.dtype, self.device)
        self.dtype = str(dtype).removeprefix("torch.")
        self._loaded: dict[bool, tuple[models.Model, models.Tokenizer]] = {}

    @cached_property
    def depth(self) -> int:
        return models.load_config(self.name).get_text_config(decoder=True).num_hidden_layers

    def load(self, *, trained: bool = True) -> tuple[models.Model, models.Tokenizer]:
        if trained not in self._loaded:
            self.release()
            note(f"  Loading {self.name}{'' if trained else ' with random weights'}")
            options = {"device": str(self.device), "dtype": self.dtype}
            self._loaded[trained] = (
                models.load_model(self.name, **options)
                if trained
                else models.load_untrained(self.name, seed=self._seed, **options)
            )
        return self._loaded[trained]

    def release(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return models.tokenize(*self.load(), list(texts))

    def extract(self, texts: Sequence[str], *, trained: bool = True) -> Activations:
        model, tokenizer = self.load(trained=trained)
        with progress("Extracting", len(texts)) as advance:
            return extract(model, tokenizer, list(texts), on_progress=advance)

    def patch(
        self,
        texts: Sequence[str],
        layers: Int[np.ndarray, " variant"],
        vectors_for: Callable[[int], Float[np.ndarray, "variant width"]],
    ) -> Iterator[Patched]:
        prompts = self.tokenize(texts)
        with progress("Variants", len(texts) * len(layers)) as advance:
            for result in patch_prompts(self.load()[0], prompts, layers, vectors_for):
                advance(len(layers), result.path.name)
                yield result
