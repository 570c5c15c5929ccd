"""`ask`, for the shell and for Python: every check first, and then the study."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.api.result import Result, result_of
from experiments.ask.derived import ensure_report
from experiments.ask.footprint import bytes_needed
from experiments.ask.program import derived as program_tables
from experiments.ask.program.hypothesis import Hypothesis
from experiments.ask.program.report import sections as program_report
from experiments.ask.program.running import ProgramSource, load_programs
from experiments.ask.program.stages import ProgramStages
from experiments.ask.program.study import ProgramStudy
from experiments.ask.question import Question, StudyTable, make_question, read_study_table
from experiments.ask.report.sections import short_verdicts
from experiments.ask.stages import AskStages
from experiments.ask.supplied.directions import Direction
from experiments.ask.supplied.opening import FeatureList, open_direction
from experiments.console import Outcome, note
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import DEFAULT_MODEL, with_revision
from experiments.language_models.memory import require_memory
from experiments.language_models.options import StudyOptions
from experiments.language_models.source import Source
from experiments.own_models.opening import open_source, require_plain_loading
from experiments.own_models.wrapped import WrappedSource
from experiments.run_folder.folder import RUNS, RunFolder, open_run, slug
from experiments.run_folder.manifest import MANIFEST
from experiments.tables.columns import read_columns
from experiments.tables.kinds import Kind
from experiments.tables.tokens import LengthGuard
from jax_rasp.runtime.guest import beside_model
from llm_bridge.loading.hub import locating_once
from llm_bridge.loading.models import is_hugging_face
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.stimuli.table import TableSource, comma_list, path_of
from stats.edits import PARTS
from stats.errors import InputError, require_choice
from stats.wrapped import Wrapped

_MORE_VERDICTS = {
    "own_verdicts": "Verdicts on the label's own subspace",
    "value_verdicts": "Verdicts by value",
}


def _source(model: Any, tokenizer: Any, name: str | None, how: StudyOptions) -> Source:
    if isinstance(model, str | PathLike):
        if tokenizer is not None:
            raise InputError("A model that is given by name brings its tokenizer. Leave that out.")
        (named,) = with_revision([str(model)], how.revision)
        return open_source(named, how.loading, how.seed, encoders=True)
    if isinstance(model, Wrapped):
        require_plain_loading(model.name, how.loading)
        return WrappedSource(model, tokenizer, name or model.name, how.seed)
    if not (is_hugging_face(model) and callable(tokenizer)):
        raise InputError(
            "Give a model's name, or a loaded Hugging Face model and its tokenizer. Pass any other "
            "module through subspan.wrap."
        )
    loaded = Loaded(model, tokenizer, name or model.config.name_or_path or "model")
    return ModelSource(loaded, how.loading, how.seed, encoders=True)


def _audit(title: str, audit: pd.DataFrame) -> None:
    note(title)
    for finding, detail in audit.itertuples(index=False):
        note(f"  {finding}: {detail}")


def _announce(question: Question) -> None:
    _audit(f"Audit of {len(question.prompts)} texts", question.table.audit)
    if question.choices is None:
        note("The table has no column answer, so use is not tested.")
    elif not question.table.design.can_swap:
        note("Too few rows have a source, so use is not tested.")


def _remarks(question: Question, asked: PromptFormat) -> Iterator[str]:
    yield from (remark[0].upper() + remark[1:] for remark in question.table.texts.notes)
    if question.form.bos != asked.bos:
        yield "Each text starts with BOS, since a position would be the first token of only some."


def _announce_steps(hypothesis: Hypothesis) -> None:
    for step in hypothesis.steps:
        _audit(f"Audit of {step.name} in {step.labels['program']}", step.table.audit)
        if step.obstacle:
            note(f"  no swap can show that it is a step: {step.obstacle}")
    for (program, name), why in hypothesis.unstudied.items():
        note(f"{name} in {program} cannot be studied: {why}.")


@dataclass(frozen=True)
class _Request:
    table: TableSource
    source: Source
    how: StudyOptions
    positions: Sequence[str]
    parts: Sequence[str]
    out: str | PathLike[str] | None
    direction: Direction | None
    is_exhaustive: bool

    def _question(self, studied: StudyTable) -> Question:
        how, smoke = self.how, self.how.preset == "smoke"
        layers = how.layers
        if self.direction:
            layers = self.direction.chosen_layers(layers, self.source.depth)
        question = make_question(
            studied, self.source, how.form, self.parts, layers, smoke=smoke, joining=how.joining
        )
        return replace(question, is_exhaustive=self.is_exhaustive)

    def _folder(self, question: Question, *names: str) -> Path:
        """Refused if the study would not fit in memory."""
        path, model = path_of(self.table), Path(self.source.name).resolve().name
        folder = Path(
            self.out or RUNS / slug("-".join([path.stem if path else "table", *names, model]))
        )
        # A study that is reused may load no weights. If it does, their room is checked then.
        needed = bytes_needed(question, self.source, with_weights=not (folder / MANIFEST).exists())
        mend = "Give fewer --layers or --at, or try --dtype bfloat16 or a smaller model."
        require_memory(needed, f"The study of {len(question.prompts)} texts", mend)
        return folder

    @contextmanager
    def _running(
        self, folder: Path, kind: str, question: Question, more: Sequence[str] = ()
    ) -> Iterator[RunFolder]:
        path, source = path_of(self.table), self.source
        device = f"{source.device.type}:{source.device.index or 0}"
        with open_run(folder, kind) as run, beside_model(device, source.free_memory):
            run.describe(
                {"input": path.name if path else "a table in memory", "preset": self.how.preset}
            )
            remarks = [*_remarks(question, self.how.form), *more]
            run.describe({"changes to the input": "\n".join(remarks)})
            yield run

    def about_label(self, kind: Kind, match: str | None, across: str | None) -> Result:
        how, guard = self.how, LengthGuard(self.source)
        question = self._question(
            read_study_table(
                self.table,
                how.columns,
                self.positions,
                match,
                how.seed,
                how.encoding,
                across,
                how.keep,
                guard,
                kind,
            )
        )
        self.source.prove(question.fed())
        direction = self.direction
        remarks = direction.check(question.table, self.source) if direction else []
        folder = self._folder(question, *([direction.stem] if direction else []))
        _announce(question)
        for remark in remarks:
            note(remark)
        with self._running(folder, "ask", question, remarks) as run:
            AskStages(run, question, self.source, direction).run_all()
            ensure_report(run)
            return result_of(run)

    def about_program(self, given: ProgramSource) -> Result:
        how, guard, programs = self.how, LengthGuard(self.source), load_programs(given)
        columns = read_columns(
            self.table, how.columns, self.positions, how.encoding, how.keep, guard
        )
        hypothesis = Hypothesis(columns, programs, self.positions, how.seed)
        question = self._question(hypothesis.answered)
        study = ProgramStudy(hypothesis, question, self.source)
        self.source.prove(study.fed())
        name = Path(given).stem if isinstance(given, str | PathLike) else programs[0].name
        folder = self._folder(replace(question, choices=study.options.choices), name)
        _announce_steps(hypothesis)
        with self._running(folder, "program", question) as run:
            ProgramStages(run, study, self.source).run_all()
            program_tables.ensure_report(run)
            return result_of(run)


def _refuse_clashes(direction: Any, out: str | PathLike[str] | None, *, is_one_label: bool) -> None:
    if not is_one_label:
        raise InputError("--direction is tested on one label. Leave out --program and --across.")
    if out and (path := path_of(direction)) and Path(out).resolve() == path.resolve():
        raise InputError(f"{out} holds the direction. Choose another --out.")


@locating_once()
def ask(
    table: TableSource,
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    program: ProgramSource | None = None,
    direction: Any = None,
    features: FeatureList | None = None,
    kind: str | None = None,
    period: float | None = None,
    order: str | Sequence[object] | None = None,
    at: str | Sequence[str] | None = None,
    parts: str | Sequence[str] | None = None,
    match: str | None = None,
    across: str | None = None,
    exhaustive: bool = False,
    out: str | PathLike[str] | None = None,
    name: str | None = None,
    **options: Any,
) -> Result:
    """Does the model hold the table's label in a linear subspace, and does it use it?

    `table` is a path, a DataFrame or a list of dictionaries. `model` is a hub name, a folder, or a
    loaded or wrapped model. That comes with its `tokenizer`, is called `name`, and is left as it
    came. The same call again reuses what is finished. With `program`, a function of a row or a file
    that defines one, the variables that it names take the label's place. With `direction`, the
    verdict is about that: a file, a folder, an array, a dictionary of them by layer, or a subspace.

    The other arguments are the options of `subspan ask`, in docs/reference.md. `options` are
    preset, seed, layers, columns, encoding, keep, join, bos, chat_template, suffix, revision,
    device, dtype and device_map.
    """
    how, asked = StudyOptions(**options), Kind.of_options(kind, period, order)
    chosen_parts, positions = comma_list(parts), comma_list(at)
    for part in chosen_parts:
        require_choice("part", part, PARTS)
    supplied = None
    if direction is not None or features is not None:
        _refuse_clashes(direction, out, is_one_label=program is None and not across)
        supplied = open_direction(direction, features, positions, chosen_parts, how.layers)
        chosen_parts, positions = comma_list(supplied.part), [*supplied.positions] or positions
    source = _source(model, tokenizer, name, how)
    chosen_parts = chosen_parts or ["block"]
    request = _Request(table, source, how, positions, chosen_parts, out, supplied, exhaustive)
    if program is None:
        return request.about_label(asked, match, across)
    if match or across or asked.name:
        raise InputError(
            "--program draws its own pairs, and takes each variable's kind from named. Leave out "
            "--match, --across, --kind, --period and --order."
        )
    return request.about_program(program)


def ask_command(**options: Any) -> Outcome:
    result = ask(**options)
    shorten = program_report.short_verdicts if options.get("program") else short_verdicts
    shown = {"Verdicts": shorten(result.verdicts)}
    for name, title in _MORE_VERDICTS.items():
        if name in result.tables:
            shown[title] = short_verdicts(result.tables[name])
    return Outcome(shown, {"report": result.report}, answer=result.answer)
