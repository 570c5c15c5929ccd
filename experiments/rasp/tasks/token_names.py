"""The names that a task file's TOKENS gives to single ids, as users type and read them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jax_rasp.language.program import BOS, EOS
from jax_rasp.tasks.check import spell
from stats.errors import InputError

_MARKERS = {"BOS": BOS, "EOS": EOS}
_WHOLE_NUMBER = re.compile(r"\s*[+-]?\d+\s*")


@dataclass(frozen=True)
class TokenNames:
    by_id: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of_single_ids(cls, tokens: Mapping[Any, Any]) -> "TokenNames":
        """A range keeps its numbers. So does an id whose name would be read as something else."""
        names = {int(ids): str(name) for name, ids in tokens.items() if _is_integer(ids)}
        return cls({token: name for token, name in names.items() if _is_free(name)})

    @classmethod
    def of_table(cls, table: pd.DataFrame) -> "TokenNames":
        return cls(dict(zip(table["id"].tolist(), table["token"], strict=True)))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame({"id": list(self.by_id), "token": list(self.by_id.values())})

    def spell(self, token: int) -> int | str:
        return self.by_id.get(token, spell(token))

    def spelled(self, tokens: Iterable[int]) -> str:
        return " ".join(str(self.spell(int(token))) for token in tokens)

    def read(self, word: Any) -> int:
        """The id of a name, a marker or a number."""
        if _is_integer(word) or (isinstance(word, str) and _WHOLE_NUMBER.fullmatch(word)):
            return int(word)
        ids = _MARKERS | {name: token for token, name in self.by_id.items()}
        if isinstance(word, str) and word in ids:
            return ids[word]
        known = f" or one of the names {', '.join(self.by_id.values())}" if self.by_id else ""
        raise InputError(f"The token {word!r:.40} is not a valid integer{known:.300}.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _is_free(name: str) -> bool:
    return name.strip() not in ("", ".", *_MARKERS) and not _WHOLE_NUMBER.fullmatch(name)
