"""The tokenizer of a toy language, whose words stand between spaces."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stats.errors import InputError


class Vocabulary:
    """It has as much of a Hugging Face tokenizer as `ask` uses, and no special tokens."""

    is_fast, bos_token_id, chat_template = True, None, None

    def __init__(self, words: Sequence[str], aliases: Mapping[str, int] | None = None) -> None:
        """A word's index is its id. `aliases` are further spellings."""
        self._words, self._ids = list(words), dict(aliases or {})
        for token, word in enumerate(words):
            if not isinstance(word, str) or word.split() != [word]:
                raise InputError(f"The vocabulary needs strings without spaces, not {word!r:.40}.")
            if self._ids.setdefault(word, token) != token:
                raise InputError(f"The vocabulary has the word {word!r:.40} twice.")

    def ids(self, text: str, what: str = "A text") -> list[int]:
        for word in text.split():
            if word not in self._ids:
                raise InputError(
                    f"{what} has the word {word!r:.40}, which is not in the vocabulary. Put spaces "
                    f"between the words, which are: {' '.join(self._words):.200}"
                )
        return [self._ids[word] for word in text.split()]

    def __call__(self, texts: str | Sequence[str], **_: Any) -> dict[str, Any]:
        if isinstance(texts, str):
            return {name: values[0] for name, values in self([texts]).items()}
        ids = [self.ids(text) for text in texts]
        return {
            "input_ids": ids,
            "offset_mapping": [[at.span() for at in re.finditer(r"\S+", text)] for text in texts],
            "special_tokens_mask": [[0] * len(each) for each in ids],
        }

    def decode(self, ids: int | Iterable[int]) -> str:
        return " ".join(self._words[at] for at in (ids if isinstance(ids, Iterable) else [ids]))

    def batch_decode(self, texts: Iterable[Iterable[int]], **_: Any) -> list[str]:
        return list(map(self.decode, texts))

    def get_vocab(self) -> dict[str, int]:
        return self._ids
