"""How much a model prefers each text's answer to its foil, with or without an edit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.method.examples import Codes, Rows
from experiments.method.intervene import Key, gradients, intervene
from experiments.method.metrics import Interventions, Metric, log_probability
from experiments.method.model import BySite, Model
from stats.edits import CLEAN, Edit, Intervention, Site, edits_of
from stats.inputs import Inputs, Ragged

Tokens = Sequence[Int[np.ndarray, " token"]] | Codes
"""Of each prompt: the index of one token, or those of several in rising order."""

_MARKS_A_CALL = 512  # an edit's vectors are copied for each token that it acts on


@dataclass(frozen=True, eq=False, kw_only=True)
class EditAt(Edit):
    """It acts on only some of the tokens that are edited."""

    tokens: Tokens


def union(positions: Sequence[Tokens]) -> Tokens:
    if len(positions) == 1:
        return positions[0]
    return [np.unique(np.hstack(of_text)) for of_text in zip(*positions, strict=True)]


def marks_among(inputs: Inputs, rows: Rows, tokens: Tokens) -> Bool[np.ndarray, " mark"]:
    """Which marks of these rows' texts lie on the `tokens`."""
    pairs = zip(inputs.marks, rows, strict=True)
    return np.concatenate([np.isin(marks, tokens[row]) for marks, row in pairs])


class _Texts(NamedTuple):
    inputs: Inputs
    places: Int[np.ndarray, " text"]
    """Of each text's row among the chosen ones."""
    sign: int

    def laid_out(self, each: Interventions, rows: Rows) -> list[Intervention]:
        """From edits with a vector for each chosen row to those with one for each mark."""
        owners, masks = self.places[self.inputs.text_of_mark], {}

        def on_marks(edit: Edit) -> Edit:
            if not isinstance(edit, EditAt):
                return edit.at_marks(owners)
            if id(edit.tokens) not in masks:
                masks[id(edit.tokens)] = marks_among(self.inputs, rows[self.places], edit.tokens)
            return edit.at_marks(owners).only_at(masks[id(edit.tokens)])

        return [tuple(map(on_marks, edits_of(intervention))) for intervention in each]


@dataclass(frozen=True)
class Choices:
    """A row's *margin* is the log-probability of its whole answer less that of its whole foil.

    For single tokens that is the difference of two logits. An edit has a vector for each chosen
    row, which serves all of its tokens.
    """

    prompts: Ragged
    answers: Ragged
    foils: Ragged
    positions: Tokens | None
    """Those that are edited. With None, all are, and so are those of the answers."""
    masks: Codes | None = None
    """For an encoder, whose answers are single tokens: the position of each prompt's mask."""
    signs: Codes | None = None
    """−1 for a row whose margin a swap should raise. Its drops and gradients change their sign."""

    @property
    def answer_positions(self) -> Codes:
        return (
            np.array([len(ids) - 1 for ids in self.prompts]) if self.masks is None else self.masks
        )

    def signs_of(self, rows: Rows) -> Int[np.ndarray, " chosen"]:
        return np.ones(len(rows), int) if self.signs is None else self.signs[rows]

    def _fed(self, rows: Rows, written: Ragged) -> tuple[Ragged, Ragged]:
        """The tokens that lead up to the last written one, and the marks."""
        ids = [[*self.prompts[row], *written[row][:-1]] for row in rows]
        if self.positions is None:
            return ids, [range(len(text)) for text in ids]
        return ids, [np.atleast_1d(self.positions[row]).tolist() for row in rows]

    def _masks_of(self, rows: Rows) -> list[int] | None:
        return None if self.masks is None else self.masks[rows].tolist()

    def writing(self, rows: Rows, written: Ragged) -> Inputs:
        """With each row's whole answer or foil, against all that the model could write."""
        tokens = [written[row] for row in rows]
        return Inputs(*self._fed(rows, written), tokens, masks=self._masks_of(rows))

    def _chunks(self, rows: Rows) -> list[Int[np.ndarray, " some"]]:
        places = np.arange(len(rows))
        if self.positions is None:
            return [places]
        further = np.cumsum([np.size(self.positions[row]) - 1 for row in rows])
        return np.split(places, np.flatnonzero(np.diff(further // _MARKS_A_CALL)) + 1)

    def _texts(self, rows: Rows) -> Iterator[_Texts]:
        """An answer and a foil that differ only in their last token share one text."""
        is_shared = np.array([self.answers[row][:-1] == self.foils[row][:-1] for row in rows])
        for places in self._chunks(rows):
            if len(shared := places[is_shared[places]]):
                answers = [self.answers[row][-1:] for row in rows[shared]]
                foils = [self.foils[row][-1:] for row in rows[shared]]
                fed, masks = self._fed(rows[shared], self.answers), self._masks_of(rows[shared])
                yield _Texts(Inputs(*fed, answers, foils=foils, masks=masks), shared, 1)
            if len(apart := places[~is_shared[places]]):
                for written, sign in ((self.answers, 1), (self.foils, -1)):
                    yield _Texts(self.writing(rows[apart], written), apart, sign)

    def _summed(self, rows: Rows, parts: Sequence[_Texts]) -> Metric:
        def measure(model: Model, each: Interventions) -> Float[np.ndarray, "intervention chosen"]:
            found = np.zeros((len(each), len(rows)))
            for texts in parts:
                scores = log_probability(texts.inputs)(model, texts.laid_out(each, rows))
                found[:, texts.places] += texts.sign * scores
            return found

        return measure

    def margins(self, rows: Rows) -> Metric:
        return self._summed(rows, list(self._texts(rows)))

    def of_foils(self, rows: Rows) -> Metric:
        """The log-probability of each chosen row's foil."""
        parts = [_Texts(self.writing(rows[at], self.foils), at, 1) for at in self._chunks(rows)]
        return self._summed(rows, parts)

    def drops(
        self, model: Model, rows: Rows, conditions: Mapping[Key, Intervention]
    ) -> tuple[Float[np.ndarray, " chosen"], dict[Key, Float[np.ndarray, " chosen"]]]:
        """The clean margins, and how far each condition lowers them."""
        beside_clean: dict[Key | None, Intervention] = {**conditions, None: CLEAN}  # type: ignore[dict-item]
        margins = intervene(model, self.margins(rows), beside_clean)
        clean, signs = margins[None], self.signs_of(rows)
        return clean, {key: signs * (clean - margins[key]) for key in conditions}

    def gradients(self, model: Model, rows: Rows, sites: Sequence[Site]) -> BySite:
        """Of each chosen row's margin."""
        assert self.positions is not None
        return self.signed(self.gradients_at(model, rows, sites, [self.positions])[0], rows)

    def signed(self, found: BySite, rows: Rows) -> BySite:
        signs = self.signs_of(rows).astype(np.float32)[:, None]
        return {site: signs * gradient for site, gradient in found.items()}

    def gradients_at(
        self, model: Model, rows: Rows, sites: Sequence[Site], positions: Sequence[Tokens]
    ) -> list[BySite]:
        """The same at each of several positions, from one backward pass, and without the signs.
        Those of a position's tokens are added up."""
        found: list[BySite] = [{} for _ in positions]
        for inputs, places, sign in replace(self, positions=union(positions))._texts(rows):
            picked = [marks_among(inputs, rows[places], tokens) for tokens in positions]
            owners = places[inputs.text_of_mark]
            for site, gradient in gradients(model, inputs, sites).items():
                for by_site, at in zip(found, picked, strict=True):
                    by_site.setdefault(site, np.zeros((len(rows), gradient.shape[1]), np.float32))
                    np.add.at(by_site[site], owners[at], sign * gradient[at])
        return found

    def gradients_under(
        self, model: Model, rows: Rows, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit chosen width"]:
        found = None
        for inputs, places, sign in self._texts(rows):
            slopes = np.concatenate(model.grad(inputs, [edit.at_marks(places) for edit in edits]))
            if found is None:
                found = np.zeros((len(edits), len(rows), slopes.shape[2]), np.float32)
            found[:, places] += sign * slopes
        assert found is not None
        return found * self.signs_of(rows)[:, None]
