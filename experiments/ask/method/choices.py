"""How much a model prefers each text's answer to its foil, with or without an edit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.language_models.answers import (
    Answer,
    Member,
    endings_by_stem,
    endings_of,
    members_of,
)
from experiments.method.examples import Codes, Rows
from experiments.method.intervene import (
    Interventions,
    Key,
    Metric,
    gradients,
    intervene,
    log_probability,
)
from experiments.method.model import BySite, Model
from stats.edits import CLEAN, Edit, Intervention, Site, edits_of
from stats.inputs import Inputs, Ragged, padded_sets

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
    """Of each text's row among the chosen ones. A set has a text for each of its stems."""
    sign: int

    @property
    def firsts(self) -> Int[np.ndarray, " row"]:
        """Each row's first text."""
        return np.flatnonzero(np.diff(self.places, prepend=-1))

    def totals(self, by_text: Float[np.ndarray, "*each text"]) -> Float[np.ndarray, "*each row"]:
        return np.logaddexp.reduceat(by_text, self.firsts, axis=-1)

    def weights(self, model: Model, each: Interventions) -> Float[np.ndarray, "intervention text"]:
        """Of each text's gradient in its row's: the sign, times its share of the probability."""
        counts = np.diff(self.firsts, append=len(self.places))
        if counts.max() == 1:
            return np.full((len(each), len(self.places)), self.sign, np.float32)
        by_text = log_probability(self.inputs)(model, each)
        return self.sign * np.exp(by_text - self.totals(by_text).repeat(counts, axis=1))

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

    For single tokens that is the difference of two logits. Either may be a set, whose members'
    probabilities add. An edit has a vector for each chosen row, which serves all of its tokens.
    """

    prompts: Ragged
    answers: Sequence[Answer]
    foils: Sequence[Answer]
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

    @property
    def options(self) -> list[Member]:
        """The distinct members of all the answers and foils."""
        return sorted({at for answer in [*self.answers, *self.foils] for at in members_of(answer)})

    def signs_of(self, rows: Rows) -> Int[np.ndarray, " chosen"]:
        return np.ones(len(rows), int) if self.signs is None else self.signs[rows]

    def fed(self, rows: Rows, stems: Ragged) -> Inputs:
        """Each row's prompt and then its stem, with the marks, and without answers."""
        ids = [[*self.prompts[row], *stem] for row, stem in zip(rows, stems, strict=True)]
        marks: Ragged = [range(len(text)) for text in ids]
        if self.positions is not None:
            marks = [np.atleast_1d(self.positions[row]).tolist() for row in rows]
        masks = None if self.masks is None else self.masks[rows].tolist()
        return Inputs(ids, marks, [[] for _ in ids], masks=masks)

    def _writing(self, rows: Rows, places: Rows, written: Sequence[Answer], sign: int) -> _Texts:
        """With each row's whole answer or foil, against all that the model could write."""
        each = [(at, *ending) for at in places for ending in endings_of(written[rows[at]]).items()]
        owners, stems, lasts = zip(*each, strict=True)
        inputs = replace(
            self.fed(rows[list(owners)], stems),
            answers=[[*stem, last[0]] for stem, last in zip(stems, lasts, strict=True)],
            sets=padded_sets([[last] for last in lasts]),
        )
        return _Texts(inputs, np.array(owners), sign)

    def answering(self, rows: Rows) -> tuple[Inputs, Int[np.ndarray, " text"]]:
        """The texts that write the chosen rows' answers, and the place of each one's row."""
        return self._writing(rows, np.arange(len(rows)), self.answers, 1)[:2]

    def _contrasting(self, rows: Rows, places: Rows) -> _Texts:
        stems = [stem for row in rows[places] for stem in endings_of(self.answers[row])]
        sets = [
            [endings_of(written[row])[stem] for written in (self.answers, self.foils)]
            for row, stem in zip(rows[places], stems, strict=True)
        ]
        answers, foils = ([sides[side][:1] for sides in sets] for side in (0, 1))
        fed = self.fed(rows[places], stems)
        return _Texts(replace(fed, answers=answers, foils=foils, sets=padded_sets(sets)), places, 1)

    def _chunks(self, rows: Rows) -> list[Int[np.ndarray, " some"]]:
        places = np.arange(len(rows))
        if self.positions is None:
            return [places]
        sides = self.answers, self.foils
        stems = [max(1, *(len(endings_of(at[row])) for at in sides)) for row in rows]
        further = np.cumsum(np.multiply(stems, [np.size(self.positions[row]) for row in rows]) - 1)
        return np.split(places, np.flatnonzero(np.diff(further // _MARKS_A_CALL)) + 1)

    def _stems(self, row: int) -> set[Member]:
        return {*endings_of(self.answers[row]), *endings_of(self.foils[row])}

    def _texts(self, rows: Rows) -> Iterator[_Texts]:
        """An answer and a foil that differ only in their last token share one text."""
        is_shared = np.array([len(self._stems(row)) == 1 for row in rows])
        for places in self._chunks(rows):
            if len(shared := places[is_shared[places]]):
                yield self._contrasting(rows, shared)
            if len(apart := places[~is_shared[places]]):
                for written, sign in ((self.answers, 1), (self.foils, -1)):
                    yield self._writing(rows, apart, written, sign)

    def _summed(self, rows: Rows, parts: Sequence[_Texts]) -> Metric:
        def measure(model: Model, each: Interventions) -> Float[np.ndarray, "intervention chosen"]:
            found = np.zeros((len(each), len(rows)))
            for texts in parts:
                scores = log_probability(texts.inputs)(model, texts.laid_out(each, rows))
                found[:, texts.places[texts.firsts]] += texts.sign * texts.totals(scores)
            return found

        return measure

    def margins(self, rows: Rows) -> Metric:
        return self._summed(rows, list(self._texts(rows)))

    def of_foils(self, rows: Rows) -> Metric:
        """The log-probability of each chosen row's foil."""
        parts = [self._writing(rows, at, self.foils, 1) for at in self._chunks(rows)]
        return self._summed(rows, parts)

    def of_options(self, rows: Rows, options: Ragged, *, as_logits: bool = False) -> Metric:
        """The log-probability of each option after each chosen row. A stem takes one pass.
        `as_logits` is for single tokens that are only compared, and spares the vocabulary."""
        parts = []
        for stem, lasts in endings_by_stem(options).items():
            columns = [at for at, option in enumerate(options) if tuple(option[:-1]) == stem]
            for places in self._chunks(rows):
                fed = self.fed(rows[places], [stem] * len(places))
                inputs = replace(fed, answers=[[*stem, lasts[0]]] * len(places), options=lasts)
                if as_logits:
                    inputs = replace(inputs, foils=inputs.answers)
                parts.append((_Texts(inputs, places, 1), columns))

        def measure(
            model: Model, each: Interventions
        ) -> Float[np.ndarray, "intervention chosen option"]:
            found = np.zeros((len(each), len(rows), len(options)))
            for texts, columns in parts:
                scores = model.run(texts.inputs, texts.laid_out(each, rows))
                assert scores.of_options is not None
                by_token = scores.log_probability.reshape(len(each), len(texts.places), -1)
                of_stems = by_token[..., :-1].sum(axis=2, keepdims=True)
                of_lasts = scores.of_options[:, texts.inputs.answer_starts[1:] - 1]
                found[:, texts.places[:, None], columns] = of_stems + of_lasts
            return found

        return measure

    def clean_answers(
        self, model: Model, rows: Rows
    ) -> tuple[Bool[np.ndarray, " chosen"], Float[np.ndarray, " chosen"]]:
        """Whether greedy decoding would write each row's answer, and its log-probability."""
        texts = self._writing(rows, np.arange(len(rows)), self.answers, 1)
        scores, starts = model.run(texts.inputs, [CLEAN]), texts.inputs.answer_starts[:-1]
        is_written = np.logical_and.reduceat(scores.correct[0], starts)
        by_text = np.add.reduceat(scores.log_probability[0], starts)
        return np.logical_or.reduceat(is_written, texts.firsts), texts.totals(by_text)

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
        for texts in replace(self, positions=union(positions))._texts(rows):
            inputs, places = texts.inputs, texts.places
            weights = texts.weights(model, [CLEAN])[0, inputs.text_of_mark, None]
            picked = [marks_among(inputs, rows[places], tokens) for tokens in positions]
            owners = places[inputs.text_of_mark]
            for site, gradient in gradients(model, inputs, sites).items():
                for by_site, at in zip(found, picked, strict=True):
                    by_site.setdefault(site, np.zeros((len(rows), gradient.shape[1]), np.float32))
                    np.add.at(by_site[site], owners[at], weights[at] * gradient[at])
        return found

    def gradients_under(
        self, model: Model, rows: Rows, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit chosen width"]:
        found = None
        for texts in self._texts(rows):
            own = [edit.at_marks(texts.places) for edit in edits]
            slopes = np.concatenate(model.grad(texts.inputs, own))
            if found is None:
                found = np.zeros((len(edits), len(rows), slopes.shape[2]), np.float32)
            slopes = texts.weights(model, own)[..., None] * slopes
            found[:, texts.places[texts.firsts]] += np.add.reduceat(slopes, texts.firsts, axis=1)
        assert found is not None
        return found * self.signs_of(rows)[:, None]
