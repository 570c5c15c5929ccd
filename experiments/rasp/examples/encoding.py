"""How a task's sequences become a model's tokens."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from jax_rasp.tasks.data import is_scored, token_ids
from jax_rasp.tasks.task import Rows, lengths_of
from stats.inputs import Inputs


class Encoding(Protocol):
    def whole(self, rows: Rows, marked: Bool[np.ndarray, "batch seq"]) -> Inputs:
        """Whole sequences without answers, and the last token of each `marked` position."""

    def spell(self, item: int) -> list[int]:
        """The tokens of an output item, or of EOS."""


@dataclass(frozen=True)
class AsIds:
    """For our decoders, which have one token for each position."""

    vocab_size: int

    def whole(self, rows: Rows, marked: Bool[np.ndarray, "batch seq"]) -> Inputs:
        padded = token_ids(rows, self.vocab_size).tolist()
        return Inputs(
            ids=[ids[:length] for ids, length in zip(padded, lengths_of(rows), strict=True)],
            marks=[np.flatnonzero(row).tolist() for row in marked],
            answers=[[] for _ in rows],
        )

    def spell(self, item: int) -> list[int]:
        return [item % self.vocab_size]


def with_outputs(
    encoding: Encoding, rows: Rows, marked: Bool[np.ndarray, "batch seq"] | None = None
) -> Inputs:
    """Expects the true output and its EOS. By default, the output positions are marked."""
    whole = encoding.whole(rows, is_scored(rows))
    answers = [ids[marks[0] + 1 :] for ids, marks in zip(whole.ids, whole.marks, strict=True)]
    marks = whole.marks if marked is None else encoding.whole(rows, marked).marks
    return Inputs([ids[:-1] for ids in whole.ids], marks, answers, whole.prefix)
