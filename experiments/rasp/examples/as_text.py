"""A task as text after some worked examples, which is how a pretrained model meets it."""

from itertools import accumulate

import numpy as np
from jaxtyping import Bool, Int

from experiments.language_models.language_model import ModelSource
from jax_rasp.tasks.config import DataConfig
from jax_rasp.tasks.data import fitting_rows
from jax_rasp.tasks.task import EOS, Rows, Task
from llm_bridge.loading.offsets import mark_texts
from llm_bridge.loading.prompts import why_not_runnable
from stats.errors import InputError
from stats.inputs import Inputs

_EXAMPLE_DRAWS = 500


def _written(item: int) -> str:
    # The space keeps the end a token by itself, decided at the last item as EOS is.
    return " ." if item == EOS else f" {item}"


def render(row: Int[np.ndarray, " seq"]) -> tuple[str, list[int]]:
    """A sequence as text, and the offset at which each of its positions ends."""
    first, second = np.flatnonzero(row == EOS)[:2]
    inputs, outputs = row[1:first], row[first + 2 : second + 1]
    parts = ["Input:", *map(_written, inputs), "\nOutput", ":", *map(_written, outputs)]
    return "".join(parts), list(accumulate(map(len, parts)))


def worked_examples(task: Task, data: DataConfig, shots: int) -> str:
    """None of them is held out, so none is ever scored."""
    rows = np.random.default_rng(data.seed).permutation(fitting_rows(task, data, _EXAMPLE_DRAWS))
    return "".join(f"{render(row)[0]}\n" for row in rows[:shots])


class AsText:
    """An `Encoding` for a pretrained model, in whose tokens an item may take several."""

    def __init__(self, source: ModelSource, examples: str) -> None:
        self._source, self._examples = source, examples

    def whole(self, rows: Rows, marked: Bool[np.ndarray, "batch seq"]) -> Inputs:
        texts = [
            (text, [ends[position] for position in np.flatnonzero(positions)])
            for (text, ends), positions in zip(map(render, rows), marked, strict=True)
        ]
        inputs = mark_texts(self._source.tokenizer, self._examples, texts)
        longest = [*inputs.prefix, *max(inputs.ids, key=len)]
        if problem := why_not_runnable(longest, self._source.text_config):
            raise InputError(f"A prompt {problem} Lower the shots or test_length.")
        return inputs

    def spell(self, item: int) -> list[int]:
        start = "Output:"
        inputs = mark_texts(self._source.tokenizer, "", [(start + _written(item), [len(start)])])
        return list(inputs.ids[0][inputs.marks[0][0] + 1 :])
