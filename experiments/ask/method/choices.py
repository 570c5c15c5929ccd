"""How much a model prefers each text's answer to its foil, with or without an edit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from experiments.method.examples import Codes, Rows
from experiments.method.intervene import Key, gradients, intervene
from experiments.method.metrics import Interventions, Metric, log_probability
from experiments.method.model import BySite, Model
from stats.edits import CLEAN, Edit, Intervention, Site, at_marks
from stats.inputs import Inputs, Ragged


class _Texts(NamedTuple):
    inputs: Inputs
    places: Int[np.ndarray, " text"]
    """Of each text's row among the chosen ones."""
    sign: int


@dataclass(frozen=True)
class Choices:
    """A row's *margin* is the log-probability of its whole answer less that of its whole foil.

    For single tokens that is the difference of two logits. An edit has a mark for each chosen row.
    """

    prompts: Ragged
    answers: Ragged
    foils: Ragged
    positions: Codes | None
    """The token of each prompt that is edited. With None, all are, each edit by one vector."""
    masks: Codes | None = None
    """For an encoder, whose answers are single tokens: the position of each prompt's mask."""
    signs: Codes | None = None
    """−1 for a row whose margin a swap should raise. Its drops and gradients change their sign."""

    @property
    def answer_positions(self) -> Codes:
        return (
            np.array([len(ids) - 1 for ids in self.prompts]) if self.masks is None else self.masks
        )

    def _signs_of(self, rows: Rows) -> Int[np.ndarray, " chosen"]:
        return np.ones(len(rows), int) if self.signs is None else self.signs[rows]

    def _fed(self, rows: Rows, written: Ragged) -> tuple[Ragged, Ragged]:
        """The tokens that lead up to the last written one, and the marks."""
        ids = [[*self.prompts[row], *written[row][:-1]] for row in rows]
        if self.positions is None:
            return ids, [range(len(text)) for text in ids]
        return ids, [[self.positions[row]] for row in rows]

    def _masks_of(self, rows: Rows) -> list[int] | None:
        return None if self.masks is None else self.masks[rows].tolist()

    def writing(self, rows: Rows, written: Ragged) -> Inputs:
        """With each row's whole answer or foil, against all that the model could write."""
        tokens = [written[row] for row in rows]
        return Inputs(*self._fed(rows, written), tokens, masks=self._masks_of(rows))

    def _texts(self, rows: Rows) -> Iterator[_Texts]:
        """An answer and a foil that differ only in their last token share one text."""
        shared = np.array([self.answers[row][:-1] == self.foils[row][:-1] for row in rows])
        if shared.any():
            answers = [self.answers[row][-1:] for row in rows[shared]]
            foils = [self.foils[row][-1:] for row in rows[shared]]
            fed, masks = self._fed(rows[shared], self.answers), self._masks_of(rows[shared])
            yield _Texts(Inputs(*fed, answers, foils=foils, masks=masks), np.flatnonzero(shared), 1)
        if not shared.all():
            for written, sign in ((self.answers, 1), (self.foils, -1)):
                yield _Texts(self.writing(rows[~shared], written), np.flatnonzero(~shared), sign)

    def margins(self, rows: Rows) -> Metric:
        def measure(model: Model, each: Interventions) -> Float[np.ndarray, "intervention chosen"]:
            found = np.zeros((len(each), len(rows)))
            for inputs, places, sign in self._texts(rows):
                own = [at_marks(intervention, places) for intervention in each]
                found[:, places] += sign * log_probability(inputs)(model, own)
            return found

        return measure

    def drops(
        self, model: Model, rows: Rows, conditions: Mapping[Key, Intervention]
    ) -> tuple[Float[np.ndarray, " chosen"], dict[Key, Float[np.ndarray, " chosen"]]]:
        """The clean margins, and how far each condition lowers them."""
        beside_clean: dict[Key | None, Intervention] = {**conditions, None: CLEAN}  # type: ignore[dict-item]
        margins = intervene(model, self.margins(rows), beside_clean)
        clean, signs = margins[None], self._signs_of(rows)
        return clean, {key: signs * (clean - margins[key]) for key in conditions}

    def gradients(self, model: Model, rows: Rows, sites: Sequence[Site]) -> BySite:
        """Of each chosen row's margin."""
        assert self.positions is not None
        return self.signed(self.gradients_at(model, rows, sites, [self.positions])[0], rows)

    def signed(self, found: BySite, rows: Rows) -> BySite:
        signs = self._signs_of(rows).astype(np.float32)[:, None]
        return {site: signs * gradient for site, gradient in found.items()}

    def gradients_at(
        self, model: Model, rows: Rows, sites: Sequence[Site], positions: Sequence[Codes]
    ) -> list[BySite]:
        """The same at each of several positions, from one backward pass, and without the signs."""
        found: list[BySite] = [{} for _ in positions]
        for inputs, places, sign in self._texts(rows):
            wanted = np.stack(positions)[:, rows[places]]
            marks = [np.unique(of_text).tolist() for of_text in wanted.T]
            inputs = replace(inputs, marks=marks)
            picked = inputs.mark_starts[:-1] + np.transpose(
                list(map(np.searchsorted, marks, wanted.T))
            )
            for site, gradient in gradients(model, inputs, sites).items():
                for by_site, at in zip(found, picked, strict=True):
                    by_site.setdefault(site, np.zeros((len(rows), gradient.shape[1]), np.float32))
                    by_site[site][places] += sign * gradient[at]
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
        return found * self._signs_of(rows)[:, None]
