"""From a user's table and options to all that the study needs. Mistakes are refused here, before
any weights are loaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from experiments.ask.method.choices import Choices
from experiments.ask.method.targets import Place
from experiments.ask.method.use import origin_sites
from experiments.language_models.answers import members_of, overlap
from experiments.language_models.joining import Answered
from experiments.language_models.loading import Layers, choose_layers, evenly_spaced
from experiments.language_models.source import Fed, Source
from experiments.method.correlates import Rival
from experiments.method.examples import Codes
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from experiments.tables.across import Across, read_across
from experiments.tables.audit import audit_table
from experiments.tables.chat_tokens import tokenize_table
from experiments.tables.kinds import UNDECIDED, Kind
from experiments.tables.layouts.answer_sets import compared
from experiments.tables.layouts.chats import MESSAGES
from experiments.tables.layouts.words import WORD
from experiments.tables.positions import (
    POOLED,
    Positions,
    default_positions,
    find_positions,
    on_first_token,
    quoted_ends,
)
from experiments.tables.rivals import find_rivals
from experiments.tables.rows import LabelledTexts, read_texts
from experiments.tables.splits.dealing import (
    Grouping,
    by_one_word,
    foil_texts,
    make_design,
    make_groups,
)
from experiments.tables.tokens import Prompt, tokenize_answers
from llm_bridge.loading.continuations import BY_TYPOGRAPHY, Joining
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.stimuli.cells import RowName
from llm_bridge.stimuli.table import TableSource
from stats.edits import Site
from stats.errors import InputError
from stats.inputs import Ragged

_LAYERS, _SMOKE_LAYERS = 16, 2


@dataclass(frozen=True)
class StudyTable:
    """All that is known without a model."""

    texts: LabelledTexts
    design: PairedExamples
    grouping: Grouping
    foils: list[str] | None
    rivals: Sequence[Rival]
    position_names: Sequence[str]
    quoted_ends: Mapping[str, Sequence[int]]
    audit: pd.DataFrame
    across: Across | None = None

    @property
    def leaks(self) -> dict[str, Any]:
        """What the verdicts need to know of the words that carry the label."""
        words = {"held_out": self.grouping.held_out, "not_held_out": self.grouping.not_held_out}
        return words | {"by_one_word": by_one_word(self.texts, self.design)}

    def rivals_in(self, design: PairedExamples) -> Sequence[Rival]:
        """`design` is the whole one, or that within a value of --across."""
        return find_rivals(self.texts, design, self.foils, self.position_names)


@dataclass(frozen=True)
class Question:
    table: StudyTable
    written: Sequence[Prompt]
    joining: Joining
    choices: Choices | None
    positions: Positions
    sites: Mapping[str, Sequence[Site]]
    """By part."""
    layers: Sequence[int]
    erased_layers: Sequence[int]
    """Every layer, unless the user named some."""
    is_smoke: bool
    form: PromptFormat
    is_exhaustive: bool = False

    @cached_property
    def prompts(self) -> Ragged:
        return [prompt.ids for prompt in self.written]

    def answered(self, source: Source) -> Iterator[Answered]:
        """Each text with its answer, and with its foil."""
        if self.table.foils is None:
            return
        texts = self.table.texts
        for prompt, *cells in zip(
            self.written, texts.table["answer"], self.table.foils, strict=True
        ):
            answers = [member for cell in cells for member in texts.members(cell)]
            mask = prompt.last if source.is_encoder else None
            yield from (Answered(prompt.lead, prompt.ids, at, mask) for at in answers)

    def fed(self) -> Iterator[Fed]:
        """All that the model will run."""
        written = [self.choices.answers, self.choices.foils] if self.choices else []
        for row, ids, *each in zip(
            self.table.texts.table.index, self.prompts, *written, strict=True
        ):
            members = [member for answer in each for member in members_of(answer)]
            yield from (Fed(row, ids, tokens) for tokens in members or [()])

    def joined(self, joining: Joining, source: Source) -> "Question":
        """With the answers and foils as that spells them."""
        if self.table.foils is None:
            return self
        choices = make_choices(self.table.texts, self.table.foils, self.written, source, joining)
        return replace(self, joining=joining, choices=choices)

    @property
    def sites_to_read(self) -> list[Site]:
        studied = [site for of_part in self.sites.values() for site in of_part]
        return list(dict.fromkeys([*studied, *origin_sites(studied)]))

    def tokens_at(self, position: str) -> Codes | None:
        if position in POOLED:
            return None
        places = zip(self.prompts, self.positions[position], strict=True)
        return np.array([ids[at] for ids, (at,) in places])

    def place(self, model: Model, position: str, x: BySite) -> Place:
        """`x` has the `sites_to_read` at that position."""
        assert self.choices
        there = replace(self.choices, positions=self.positions[position])
        is_stated = not {"foil", "pair"}.isdisjoint(self.table.texts.table)
        rivals_in, is_pooled = self.table.rivals_in, position in POOLED
        return Place(model, there, x, rivals_in, is_stated, is_pooled, self.is_exhaustive)


def read_study_table(
    source: TableSource,
    columns: Mapping[str, str] | None,
    positions: Sequence[str],
    match: str | None,
    seed: int,
    encoding: str | None = None,
    across: str | None = None,
    keep: str | Sequence[str] | None = None,
    on_text: Callable[[str, RowName], None] = lambda text, row: None,
    kind: Kind = UNDECIDED,
) -> StudyTable:
    used = [*positions, *filter(None, [match, across])]
    texts = read_texts(source, columns, used, encoding, keep, on_text, kind)
    return study_table(texts, positions, match, seed, across)


def study_table(
    texts: LabelledTexts,
    positions: Sequence[str],
    match: str | None,
    seed: int,
    across: str | None = None,
) -> StudyTable:
    if match and "pair" in texts.table:
        raise InputError("--match draws sources, and this table's pairs already name them.")
    positions = positions or [WORD] * texts.is_by_word
    ends, grouping = quoted_ends(texts, positions), make_groups(texts)
    # A source with another value of `across` would bring that value along.
    design = make_design(texts, grouping.groups, match or across, seed)
    foils = foil_texts(texts.table, design) if "answer" in texts.table else None
    rivals = find_rivals(texts, design, foils, positions)
    audit = audit_table(texts, design, grouping, rivals)
    values = read_across(texts, across, design) if across else None
    return StudyTable(texts, design, grouping, foils, rivals, positions, ends, audit, values)


def make_choices(
    texts: LabelledTexts,
    foil_of_row: Sequence[str],
    prompts: Sequence[Prompt],
    source: Source,
    joining: Joining,
) -> Choices:
    table, cells = texts.table, zip(texts.table["answer"], foil_of_row, strict=True)
    sides = [compared(*map(texts.members, both)) for both in cells]
    answers, foils = (
        tokenize_answers(members, prompts, source, what, joining)
        for what, members in pd.DataFrame(sides, table.index, ["answer", "foil"]).items()
    )
    for row, answer, foil in zip(table.index, answers, foils, strict=True):
        if overlap(answer, foil):
            raise InputError(
                f"In row {row}, the tokens of the answer or the foil begin the other, which is "
                "then never likelier. End both with the same sign, such as a full stop."
            )
    ids, last = [prompt.ids for prompt in prompts], np.array([prompt.last for prompt in prompts])
    return Choices(ids, answers, foils, last, masks=last if source.is_encoder else None)


def _located(
    studied: StudyTable, source: Source, form: PromptFormat
) -> tuple[list[Prompt], Positions, PromptFormat]:
    """A first token's activation is huge. So if a position is that token in only some texts, a
    BOS takes its place."""
    table = studied.texts.table
    prompts = tokenize_table(table, source, form)
    names = studied.position_names or default_positions(table, prompts)
    positions = find_positions(names, table, prompts, studied.quoted_ends)
    is_mixed = any(on_first_token(tokens) is not None for tokens in positions.values())
    has_bos = source.tokenizer.bos_token_id is not None and not source.is_encoder
    if is_mixed and has_bos and form.bos == "tokenizer":
        return _located(studied, source, replace(form, bos="always"))
    return prompts, positions, form


def make_question(
    studied: StudyTable,
    source: Source,
    form: PromptFormat,
    parts: Sequence[str],
    layers: Layers | None,
    *,
    smoke: bool,
    joining: Joining = BY_TYPOGRAPHY,
) -> Question:
    default_layers = evenly_spaced(source.depth, _SMOKE_LAYERS if smoke else _LAYERS)
    chosen = choose_layers(layers, source.depth, default_layers)
    form = replace(form, chat_template=form.chat_template or MESSAGES in studied.texts.table)
    prompts, positions, form = _located(studied, source, form)
    sites = {part: source.sites(part, chosen) for part in parts}
    if studied.across and set(parts) == {"head"}:
        raise InputError("--across takes no single heads. Add another part, such as block.")
    erased = list(range(source.depth)) if layers is None and not smoke else chosen
    question = Question(
        studied, prompts, joining, None, positions, sites, chosen, erased, smoke, form
    )
    return question.joined(joining, source)
