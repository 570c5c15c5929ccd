"""What a model is given, and what it gives back. Plain NumPy, for both frameworks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from stats.edits import Site
from stats.errors import InputError

Ragged: TypeAlias = Sequence[Sequence[int]]
TextNumbers: TypeAlias = Sequence[int] | Int[np.ndarray, " chosen"]


NO_TOKEN = -1


def _starts(rows: Ragged) -> Int[np.ndarray, " text_and_end"]:
    return np.cumsum([0, *map(len, rows)])


def _ranges(starts: Int[np.ndarray, " text_and_end"], texts: TextNumbers) -> Int[np.ndarray, " at"]:
    return np.concatenate([np.arange(starts[text], starts[text + 1]) for text in texts])


def padded_sets(sets: Sequence[Ragged]) -> Int[np.ndarray, "text side member"] | None:
    """None if each has just one token."""
    most = max(len(tokens) for of_text in sets for tokens in of_text)
    padded = [[[*at, *[NO_TOKEN] * (most - len(at))] for at in of_text] for of_text in sets]
    return np.array(padded) if most > 1 else None


@dataclass(frozen=True, eq=False)
class Inputs:
    """Texts as token ids. An array's `mark` or `answer` axis counts through them, text by text.

    >>> inputs = Inputs(ids=[[5, 6, 7], [8, 9]], marks=[[0, 2], [1]], answers=[[7, 1], [4]])
    >>> inputs.text_of_mark.tolist(), list(inputs.answering(0))
    ([0, 0, 1], [1, 2])
    """

    ids: Ragged
    marks: Ragged
    """The positions to read and edit in each text, in rising order."""
    answers: Ragged
    """The tokens expected after each text's last positions, one for each. There may be none."""
    prefix: Sequence[int] = ()
    """Tokens that come before every text, such as worked examples. Positions do not count them."""
    foils: Ragged | None = None
    """A rival token for each answer. An answer is then scored against its foil alone."""
    masks: Sequence[int] | None = None
    """For an encoder: the position in each text at which its one answer is expected."""
    sets: Int[np.ndarray, "text side member"] | None = None
    """For each text, all the tokens that count as its last answer, and with foils, all that count
    as its last foil. The probabilities of a set add. `padded_sets` makes them."""
    options: Sequence[int] = ()
    """Tokens whose log-probabilities are also wanted at each answer. With foils, which spare the
    rest of the vocabulary, their logits stand in for those, and there are no sets."""

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.marks) == len(self.answers) > 0:
            raise InputError("Give at least one text, and a list of marks and answers for each.")
        for text, (ids, marks) in enumerate(zip(self.ids, self.marks, strict=True)):
            rising = all(first < second for first, second in pairwise([-1, *marks, len(ids)]))
            if not (len(marks) and rising):
                raise InputError(
                    f"Text {text} needs rising marks from 0 to {len(ids) - 1}, not {list(marks)}."
                )
            if np.asarray(marks).dtype.kind not in "iu":
                raise InputError(f"Text {text} needs whole numbers as marks, not {list(marks)}.")
            if len(self.answers[text]) > len(ids):
                raise InputError(f"Text {text} has more answers than tokens.")
        if self.foils is not None and [*map(len, self.foils)] != [*map(len, self.answers)]:
            raise InputError("Give a foil for each answer.")

    @classmethod
    def at_last_tokens(cls, ids: Ragged) -> "Inputs":
        """Marks the last token of each text, and expects nothing."""
        return cls(ids, [[len(text) - 1] for text in ids], [[] for _ in ids])

    @classmethod
    def continuing(
        cls, prompts: Ragged, answers: Ragged, masks: Sequence[int] | None = None
    ) -> "Inputs":
        """Each prompt is marked at its last token, and followed by its answer."""
        ids = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
        return cls(ids, [[len(prompt) - 1] for prompt in prompts], answers, masks=masks)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def mark_starts(self) -> Int[np.ndarray, " text_and_end"]:
        return _starts(self.marks)

    @cached_property
    def answer_starts(self) -> Int[np.ndarray, " text_and_end"]:
        return _starts(self.answers)

    @property
    def text_of_mark(self) -> Int[np.ndarray, " mark"]:
        return np.repeat(np.arange(len(self)), np.diff(self.mark_starts))

    @property
    def text_of_answer(self) -> Int[np.ndarray, " answer"]:
        return np.repeat(np.arange(len(self)), np.diff(self.answer_starts))

    @property
    def expected(self) -> Int[np.ndarray, " answer"]:
        return np.array([token for tokens in self.answers for token in tokens], np.int64)

    @cached_property
    def members(self) -> Int[np.ndarray, "answer side member"]:
        """The tokens that count as each answer, and as any foil, padded with NO_TOKEN."""
        sides = [self.answers] if self.foils is None else [self.answers, self.foils]
        most = 1 if self.sets is None else self.sets.shape[2]
        found = np.full((self.answer_starts[-1], len(sides), most), NO_TOKEN)
        found[..., 0] = np.transpose([np.concatenate(side) for side in sides])
        if self.sets is not None:
            found[self.answer_starts[1:] - 1] = self.sets[:, : len(sides)]
        return found

    @property
    def contrasts(self) -> Int[np.ndarray, "answer wanted"]:
        """With foils, the only tokens whose logits matter: the `members`, and then the options."""
        members = self.members.clip(0).reshape(len(self.members), -1)
        return np.hstack([members, np.tile(np.array(self.options, int), (len(members), 1))])

    def scores(
        self,
        values: Float[np.ndarray, "intervention answer"],
        likeliest: Int[np.ndarray, "intervention answer"],
        of_options: Float[np.ndarray, "intervention answer option"],
    ) -> "Scores":
        """With foils, `likeliest` is not looked at."""
        if self.foils is None:
            correct = (likeliest[..., None] == self.members[:, 0]).any(axis=2)
            return Scores(correct, values, likeliest.astype(int), of_options)
        return Scores(values > 0, values, np.where(values > 0, *self.members[..., 0].T), of_options)

    def marks_of(self, texts: TextNumbers) -> Int[np.ndarray, " chosen_mark"]:
        """Where some texts lie along the `mark` axis."""
        return _ranges(self.mark_starts, texts)

    def answers_of(self, texts: TextNumbers) -> Int[np.ndarray, " chosen_answer"]:
        """Where some texts lie along the `answer` axis."""
        return _ranges(self.answer_starts, texts)

    def answering(self, text: int) -> range:
        """The positions that predict a text's answers."""
        end = len(self.ids[text]) if self.masks is None else self.masks[text] + 1
        return range(end - len(self.answers[text]), end)

    @property
    def tail_starts(self) -> list[int]:
        """The first position of each text that an edit can change. In an encoder, any can."""
        return [marks[0] if self.masks is None else 0 for marks in self.marks]

    def take(self, texts: TextNumbers) -> "Inputs":
        return Inputs(
            [self.ids[text] for text in texts],
            [self.marks[text] for text in texts],
            [self.answers[text] for text in texts],
            self.prefix,
            None if self.foils is None else [self.foils[text] for text in texts],
            None if self.masks is None else [self.masks[text] for text in texts],
            None if self.sets is None else self.sets[list(texts)],
            self.options,
        )

    def with_an_answer(self) -> "Inputs":
        """A text without answers still has logits at its last token."""
        if all(map(len, self.answers)):
            return self
        answers = [answers if len(answers) else [0] for answers in self.answers]
        return replace(self, answers=answers, foils=None)

    def marked_everywhere(self) -> "Inputs":
        return replace(self, marks=[range(len(ids)) for ids in self.ids])


class Scores(NamedTuple):
    """How each expected token fares under each intervention, given the true tokens before it."""

    correct: Bool[np.ndarray, "intervention answer"]
    """Whether it is the likeliest token, or likelier than its foil."""
    log_probability: Float[np.ndarray, "intervention answer"]
    """With a foil, less that of the foil: the difference of their logits."""
    likeliest: Int[np.ndarray, "intervention answer"]
    """The token that the model prefers: of all, or of the answer and its foil. A set's first token
    stands for it there."""
    of_options: Float[np.ndarray, "intervention answer option"] | None = None
    """The log-probabilities of the inputs' `options`."""


@dataclass(frozen=True, eq=False)
class Search:
    """A search for the subspace whose swap makes the expected answers likeliest.

    It is that of Geiger et al., "Finding Alignments Between Interpretable Causal Variables and
    Distributed Neural Representations". Adam trains the columns of a matrix, QR makes them
    orthonormal, and the rate falls to zero along a cosine. The model stays frozen.
    """

    site: Site
    source: Float[np.ndarray, "mark width"]
    weights: Float[np.ndarray, " answer"]
    """Of each answer's cross-entropy in the loss, which is a mean over texts."""
    start: Float[np.ndarray, "width k"]
    """A search of a lower rank starts from the leading columns."""
    batches: Int[np.ndarray, "step text"]
    rate: float
    within: Float[np.ndarray, "width width"]
    """An orthogonal projection, whose range holds the subspace."""
