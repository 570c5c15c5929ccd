"""What `ask`, `steer` and `compare` need to know of a model, wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from experiments.language_models.memory import free_memory
from experiments.method.model import Model
from experiments.run_folder.folder import RunFolder
from llm_bridge.loading import models
from llm_bridge.loading.prompts import PromptFormat, Texts, why_not_runnable
from stats.edits import Edit, Site
from stats.errors import InputError
from stats.inputs import Ragged


class Fed(NamedTuple):
    """The tokens of a table's row, with one of the continuations that are scored."""

    row: int
    prompt: Sequence[int]
    written: Sequence[int] = ()

    @property
    def ids(self) -> list[int]:
        """What the model is given."""
        return [*self.prompt, *self.written[:-1]]


class Source(ABC):
    """Gives the trained model or its untrained control."""

    name: str
    dtype: str
    device: torch.device
    is_loaded: bool
    """Whether the caller loaded it, so that a later command cannot."""

    @cached_property
    @abstractmethod
    def config(self) -> Any:
        """Its shape, as a configuration of transformers."""

    @cached_property
    @abstractmethod
    def tokenizer(self) -> models.Tokenizer: ...

    @cached_property
    @abstractmethod
    def version(self) -> str:
        """Changes with any weight, and with the tokenizer."""

    @abstractmethod
    def sites(self, part: str, layers: Sequence[int]) -> list[Site]:
        """A part that the model lacks is refused."""

    @abstractmethod
    def trained(self) -> Model: ...

    @abstractmethod
    def untrained(self) -> Model:
        """The same architecture with random weights."""

    @abstractmethod
    def generate(
        self, prompts: Ragged, edit: Edit, *, new_tokens: int, temperature: float, seed: int
    ) -> list[list[int]]:
        """Each prompt's new tokens, up to and with an end token. All positions are edited."""

    @abstractmethod
    def bytes_on_host(self) -> int:
        """Of the weights that this will load or draw."""

    @property
    def has_head(self) -> bool:
        return True

    @property
    def whereabouts(self) -> dict[str, str]:
        """For a stage's details, so that `source_of_stage` works from any working folder."""
        return {}

    def free_memory(self) -> int:
        """In bytes, on the model's device."""
        if self.device.type != "cuda" or not torch.cuda.is_available():  # a Flax module's, perhaps
            return free_memory()
        torch.cuda.empty_cache()  # JAX cannot use what PyTorch keeps
        return torch.cuda.mem_get_info(self.device)[0]

    def prove(self, texts: Iterable[Fed]) -> None:
        """A model whose configuration does not tell what it can run is tried on the texts."""
        return

    def adopt_dtype(self, run: RunFolder, stage: str) -> None:
        return

    def expect_control(self) -> None:
        return

    def expect_reruns(self, prompts: Ragged) -> None:
        """These are about to be read, and will then be run many times."""
        return

    def release(self) -> None:
        return

    @property
    def is_encoder(self) -> bool:
        return models.is_encoder(self.config)

    @property
    def model_type(self) -> str:
        return self.config.model_type or self.name

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def depth(self) -> int:
        return self.text_config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.text_config.hidden_size

    def tokenize(self, texts: Texts, form: PromptFormat) -> list[list[int]]:
        """Needs no weights, so a text that is too long is refused before any are loaded."""
        config = self.text_config
        for some in ([max(texts, key=len)], texts):  # the longest alone is quickest to refuse
            prompts = form.encode(self.tokenizer, some)
            for text, ids in zip(some, prompts, strict=True):
                if problem := why_not_runnable(ids, config):
                    raise InputError(f"The text that starts {text[:40]!r} {problem}")
        return prompts
