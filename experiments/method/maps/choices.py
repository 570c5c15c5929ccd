"""How much a model prefers each text's answer to its foil, with or without an edit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from experiments.method.maps.design import BySite, Codes, Rows
from experiments.method.model import Differentiable
from stats.edits import Edit, Site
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

    def _texts(self, rows: Rows) -> Iterator[_Texts]:
        """An answer and a foil that differ only in their last token share one text."""

        def fed(chosen: Rows, written: Ragged) -> tuple[Ragged, Ragged]:
            ids = [[*self.prompts[row], *written[row][:-1]] for row in chosen]
            if self.positions is None:
                return ids, [range(len(text)) for text in ids]
            return ids, [[self.positions[row]] for row in chosen]

        shared = np.array([self.answers[row][:-1] == self.foils[row][:-1] for row in rows])
        if shared.any():
            answers = [self.answers[row][-1:] for row in rows[shared]]
            foils = [self.foils[row][-1:] for row in rows[shared]]
            masks = None if self.masks is None else self.masks[rows[shared]].tolist()
            inputs = Inputs(*fed(rows[shared], self.answers), answers, foils=foils, masks=masks)
            yield _Texts(inputs, np.flatnonzero(shared), 1)
        if not shared.all():
            for written, sign in ((self.answers, 1), (self.foils, -1)):
                inputs = Inputs(*fed(rows[~shared], written), [written[at] for at in rows[~shared]])
                yield _Texts(inputs, np.flatnonzero(~shared), sign)

    def margins(
        self, model: Differentiable, rows: Rows, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit chosen"]:
        found = np.zeros((len(edits), len(rows)))
        for inputs, places, sign in self._texts(rows):
            scores = model.run(inputs, [edit.at_marks(places) for edit in edits])
            totals = np.add.reduceat(scores.log_probability, inputs.answer_starts[:-1], axis=1)
            found[:, places] += sign * totals
        return found

    def drops(
        self, model: Differentiable, rows: Rows, edits: Sequence[Edit]
    ) -> tuple[Float[np.ndarray, " chosen"], Float[np.ndarray, "edit chosen"]]:
        """The clean margins, and how far each edit lowers them."""
        margins = self.margins(model, rows, [*edits, Edit(edits[-1].site)])
        return margins[-1], margins[-1] - margins[:-1]

    def gradients(self, model: Differentiable, rows: Rows, sites: Sequence[Site]) -> BySite:
        """Of each chosen row's margin."""
        assert self.positions is not None
        return self.gradients_at(model, rows, sites, [self.positions])[0]

    def gradients_at(
        self, model: Differentiable, rows: Rows, sites: Sequence[Site], positions: Sequence[Codes]
    ) -> list[BySite]:
        """The same at each of several positions, from one backward pass."""
        found: list[BySite] = [{} for _ in positions]
        for inputs, places, sign in self._texts(rows):
            wanted = np.stack(positions)[:, rows[places]]
            marks = [np.unique(of_text).tolist() for of_text in wanted.T]
            inputs = replace(inputs, marks=marks)
            picked = inputs.mark_starts[:-1] + np.transpose(
                list(map(np.searchsorted, marks, wanted.T))
            )
            for site, gradient in model.gradients(inputs, sites).items():
                for by_site, at in zip(found, picked, strict=True):
                    by_site.setdefault(site, np.zeros((len(rows), gradient.shape[1]), np.float32))
                    by_site[site][places] += sign * gradient[at]
        return found

    def gradients_under(
        self, model: Differentiable, rows: Rows, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit chosen width"]:
        found = None
        for inputs, places, sign in self._texts(rows):
            gradients = model.gradients_under(inputs, [edit.at_marks(places) for edit in edits])
            if found is None:
                found = np.zeros((len(edits), len(rows), gradients.shape[2]), np.float32)
            found[:, places] += sign * gradients
        assert found is not None
        return found
