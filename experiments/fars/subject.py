"""The model of a FARS study: its texts' tokens, activations and patches."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int

from experiments.fars.design import Activations
from experiments.fars.settings import Settings
from experiments.pages.console import progress
from experiments.resources.language_model import LanguageModel, Loading
from experiments.run_folder.pieces import Keep, keep_nothing
from llm_bridge.forward.extraction import extract_prompts
from llm_bridge.forward.hooks import input_device
from llm_bridge.forward.patching import Patched, Patcher
from llm_bridge.loading import models
from llm_bridge.loading.prompts import PromptFormat, TextError, require_runnable
from stats.errors import InputError

_TEXTS_A_PIECE = 128


def _loading(settings: Settings) -> Loading:
    return Loading(**settings.pick(*Loading.__dataclass_fields__))


class Subject(LanguageModel):
    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, _loading(settings))
        self._settings = settings

    @cached_property
    def _patcher(self) -> Patcher:
        return Patcher(self.load()[0])

    def release(self) -> None:
        vars(self).pop("_patcher", None)  # it holds the weights
        super().release()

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
        return self._patcher(self.tokenize(texts), layers, vectors_for)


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
        self.config, self.tokenizer, self._loading = model.config, tokenizer, _loading(settings)
        self.version = _fingerprint(model, tokenizer)
        self.device, self.dtype = input_device(model), str(model.dtype).removeprefix("torch.")

    def load(self, *, trained: bool = True) -> tuple[models.Model, models.Tokenizer]:
        if not trained:
            return super().load(trained=False)
        if self._loaded:
            self.release()
        return self._model, self.tokenizer
