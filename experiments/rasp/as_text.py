"""A pretrained model that meets a task as text, after some worked examples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from jaxtyping import Bool, Float

from experiments.resources.language_model import LanguageModel
from jax_rasp.decoder.frozen import Erasure
from jax_rasp.decoder.settings import Settings
from jax_rasp.tasks.data import fitting_rows
from jax_rasp.tasks.task import EOS, Rows, Task
from llm_bridge.forward.fewshot import FewShot, PackingCheck
from llm_bridge.loading.offsets import Query, align_queries


def render(row: np.ndarray) -> tuple[str, list[int]]:
    """A sequence as text, and where each output position ends: the colon, and then each item."""
    first, second = np.flatnonzero(row == EOS)[:2]
    question = "Input:" + "".join(f" {item}" for item in row[1:first]) + "\nOutput:"
    parts = [question, *(f" {item}" for item in row[first + 2 : second])]
    # The space keeps the end a token of its own, decided at the last item as EOS is.
    return "".join(parts) + " .", list(accumulate(map(len, parts)))


def worked_examples(task: Task, settings: Settings, shots: int) -> str:
    """None of them is held out, so none is ever scored."""
    drawn = fitting_rows(task, replace(settings, probe_tokens=500))  # whatever the probes' size
    rows = np.random.default_rng(settings.seed).permutation(drawn)
    return "".join(f"{render(row)[0]}\n" for row in rows[:shots])


class PromptedModel:
    """A `Frozen` model. Its weights are loaded for a call, in place of any others."""

    def __init__(
        self, model: LanguageModel, examples: str, layers: Sequence[int], *, trained: bool = True
    ) -> None:
        self._model, self._examples, self._trained = model, examples, trained
        self.layers, self.check = layers, PackingCheck()

    def _prepare(self, rows: Rows) -> tuple[FewShot, list[int], list[Query]]:
        aligned = align_queries(self._model.tokenizer, self._examples, [*map(render, rows)])
        return FewShot(self._model.load(trained=self._trained)[0], self.check), *aligned

    def activations(self, rows: Rows) -> Float[np.ndarray, "token layer width"]:
        runner, prefix, queries = self._prepare(rows)
        return runner.activations(prefix, queries, self.layers)

    def matches(
        self, rows: Rows, layer: int, erasures: Sequence[Erasure]
    ) -> Bool[np.ndarray, "erasure batch"]:
        runner, prefix, queries = self._prepare(rows)
        return runner.matches(prefix, queries, layer, erasures)
