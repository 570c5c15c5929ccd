"""A table's texts and answers as tokens, and the place of each character among them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Int

from experiments.resources.language_model import ModelSource
from llm_bridge.loading.continuations import answer_tokens
from llm_bridge.loading.prompts import PromptFormat, TextError, require_runnable
from stats.errors import InputError

_PLACEHOLDER = "PLACEHOLDER0TEXT"


@dataclass(frozen=True)
class Prompt:
    written: str
    """With its suffix and chat template."""
    ids: list[int]
    spans: Int[np.ndarray, "token start_and_end"]
    """Counted from the start of the user's text. A token that the tokenizer added has none."""

    def token_of(self, character: int) -> int | None:
        """The last token that holds a character of the user's text."""
        starts, ends = self.spans.T
        holding = np.flatnonzero((starts <= character) & (character < ends))
        return int(holding[-1]) if len(holding) else None

    def tokens_within(self, length: int) -> Int[np.ndarray, " chosen"]:
        """Those of the user's text, without BOS, the suffix or a template."""
        starts, ends = self.spans.T
        return np.flatnonzero((ends > 0) & (starts < length))


def _runnable(ids: list[int], source: ModelSource, row: int, what: str = "text") -> list[int]:
    try:
        require_runnable([ids], source.text_config)
    except TextError as error:
        raise InputError(f"The {what} of row {row} {error.problem}") from error
    return ids


def tokenize_texts(texts: pd.Series, source: ModelSource, form: PromptFormat) -> list[Prompt]:
    tokenizer = source.tokenizer
    if not tokenizer.is_fast:
        raise InputError("This tokenizer gives no character offsets. Name one with tokenizer.json.")
    written = form.write(tokenizer, [_PLACEHOLDER, *texts])
    opening = max(0, written.pop(0).find(_PLACEHOLDER))
    encoded = tokenizer(
        written,
        add_special_tokens=not form.chat_template,
        return_offsets_mapping=True,
        verbose=False,
    )
    prompts = []
    for (row, text), whole, ids, offsets in zip(
        texts.items(), written, encoded["input_ids"], encoded["offset_mapping"], strict=True
    ):
        # A template may trim the text.
        found = whole.find(text.strip(), opening)
        if found < 0:
            raise InputError(f"The chat template rewrites the text of row {row}. Leave it out.")
        start = found - (len(text) - len(text.lstrip()))
        while offsets and offsets[-1] == (0, 0):  # an EOS that the tokenizer appended
            ids, offsets = ids[:-1], offsets[:-1]
        ids = _runnable(form.with_bos(tokenizer, ids), source, row)
        spans = np.array([*[(0, 0)] * len(ids), *offsets])[-len(ids) :]
        prompts.append(Prompt(whole, ids, np.where(spans[:, 1:] > spans[:, :1], spans - start, 0)))
    return prompts


def tokenize_answers(
    answers: pd.Series, prompts: list[Prompt], source: ModelSource, what: str
) -> list[list[int]]:
    """The tokens of each answer as they would follow its prompt. An empty answer has none."""
    found = []
    for (row, answer), prompt in zip(answers.items(), prompts, strict=True):
        ids = []
        if answer:
            ids = answer_tokens(source.tokenizer, prompt.written, answer)
            if not ids:
                raise InputError(f"The {what} of row {row} has no tokens in this tokenizer.")
            _runnable(prompt.ids + ids, source, row, f"text with the {what}")
        found.append(ids)
    return found
