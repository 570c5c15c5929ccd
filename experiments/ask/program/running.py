"""Run a user's program on the rows of a table, as they are and with a variable replaced."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Number
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from experiments.report.wording import listed
from experiments.tables.columns import Row
from experiments.user_code.guard import guarding
from experiments.user_code.python_file import CALL_SECONDS, is_listing, run_file
from stats.errors import InputError
from stats.naming import Recording, Replacements, recording

Function: TypeAlias = Callable[[Mapping[str, str]], Any]
ProgramSource: TypeAlias = str | PathLike[str] | Function | Mapping[str, Function]
AnswerSet = frozenset[str]
"""It is empty where the program has no answer for a swap."""

_TRIES = 2000  # swaps, in search of one that changes the answer


class Run(NamedTuple):
    answer: AnswerSet
    named: Recording


def shown(answer: AnswerSet) -> str:
    return "|".join(sorted(answer))


def _is_plain(value: object) -> bool:
    """Whether it reads as a label, and cannot be changed after it was named."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | Number | np.generic)


def _is_answer(member: object) -> bool:
    is_number = isinstance(member, Integral) and not isinstance(member, bool)
    return is_number or (isinstance(member, str) and bool(member.strip()))


@dataclass(frozen=True)
class Program:
    name: str
    function: Function
    path: Path
    source: str
    seconds: float = math.inf
    """For one call. The process ends there, so only a file has a limit."""

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else self.name

    def run(self, row: Row, replacements: Replacements | None = None, swap: str = "") -> Run:
        """`swap` describes the replacements, for a message."""
        doing = f"in row {row.name}{swap}"
        with guarding(self.path, doing, self.seconds), recording(replacements or {}) as named:
            result = self.function(row)
        if result is None and replacements:
            return Run(frozenset(), named)
        members = result if isinstance(result, set | frozenset | list | tuple | range) else [result]
        if not (len(members) and all(map(_is_answer, members))):
            raise InputError(
                f"{self.place}, {doing}: the program returns {result!r:.80}. Return the answer as "
                "a string, or a set of strings."
            )
        return Run(frozenset(str(member).strip(" ") for member in members), named)


def _of_function(name: str, function: Function) -> Program:
    code = getattr(inspect.unwrap(function), "__code__", None)
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # it was typed at a prompt, or is no plain function
        source = ""
    return Program(name, function, Path(code.co_filename if code else name), source)


def load_programs(given: ProgramSource) -> list[Program]:
    """From a file, a function, or a dictionary of rivals."""
    if isinstance(given, str | PathLike):
        file = run_file(Path(given), "program file")
        if not is_listing(file.names.get("PROGRAMS", {})):
            raise InputError(f"PROGRAMS in {given} must be a dictionary from names to functions.")
        return [
            Program(name, function, file.path, file.source_of(function), CALL_SECONDS)
            for name, function in file.programs("row").items()
        ]
    if callable(given):
        return [_of_function(getattr(given, "__name__", "program").strip("<>"), given)]
    if not (is_listing(given) and given):
        raise InputError("program is a file's path, a function, or a dictionary of functions.")
    return [_of_function(name, function) for name, function in given.items()]


class Traced:
    """A program on a table. One that no swap could test is refused."""

    def __init__(self, program: Program, rows: Sequence[Row]) -> None:
        self.program, self.rows = program, rows
        self.runs = [program.run(row) for row in rows]
        self.answers = [run.answer for run in self.runs]
        self.answer_codes = pd.factorize(pd.Series(self.answers))[0]
        self._require_variables()
        self.labels = {
            name: [str(run.named.values[name]) for run in self.runs]
            for name in self.runs[0].named.values
        }
        """Each variable's values as text."""
        self._swapped: dict[tuple[str, int, str], AnswerSet] = {}
        self._require_determinism()
        self._require_an_effect()

    def _require_variables(self) -> None:
        first, first_row = self.runs[0].named, self.rows[0].name
        for row, (_, named) in zip(self.rows, self.runs, strict=True):
            for name, place in (first.places | named.places).items():
                if first.kinds.get(name) != named.kinds.get(name):
                    raise InputError(
                        f"{place}: {name!r} is not named alike in row {first_row} and in row "
                        f"{row.name}. Name each variable in every row, before any branch."
                    )
                if not (_is_plain(value := named.values[name]) and str(value).strip()):
                    raise InputError(
                        f"{place}, in row {row.name}: {name!r} is {value!r:.80}. Name a number, a "
                        "string that is not empty, or a tuple of them."
                    )
        if not first.values:
            raise InputError(
                f"{self.program.place}: the program names no variable, in row {first_row} or any "
                'other. Mark each step that should be tested, as in named("country", value).'
            )

    def _require_determinism(self) -> None:
        """The second time the rows come backwards, which also shows a program that keeps state."""
        for at, row in reversed(list(enumerate(self.rows))):
            (answer, named), again = self.runs[at], self.program.run(row)
            both = [
                (named.places[name], repr(name), own[at], str(again.named.values.get(name)))
                for name, own in self.labels.items()
            ]
            both.append((self.program.place, "the answer", shown(answer), shown(again.answer)))
            for place, what, first, second in both:
                if first != second:
                    raise InputError(
                        f"{place}, in row {row.name}: {what} is {first!r:.60} in one run and "
                        f"{second!r:.60} in another. The program must be deterministic."
                    )

    def samples(self, count: int) -> list[list[int]]:
        """Pairs of rows. They are the same in every run."""
        return np.random.default_rng(0).integers(len(self.rows), size=(count, 2)).tolist()

    def _require_an_effect(self) -> None:
        name, values = next(iter(self.labels.items()))
        example = f"{name!r} is {values[0]!r:.60} in row {self.rows[0].name} and in all the others"
        for base, source in self.samples(_TRIES):
            for each, values in self.labels.items():
                if values[base] == values[source]:
                    continue
                if self.swapped(each, base, source) - self.answers[base]:
                    return
                name = each
                example = (
                    f"row {self.rows[base].name} keeps {shown(self.answers[base])!r:.60} with "
                    f"{name} = {values[source]!r:.60}"
                )
        raise InputError(
            f"{self.runs[0].named.places[name]}: no swap of {listed(map(repr, self.labels), 'or')} "
            f"changes the answer: {example}. Compute the answer from the value that named returns."
        )

    def swapped(self, name: str, base: int, source: int) -> AnswerSet:
        """The answer for one row, if a variable has the value that it has in another."""
        key = name, base, self.labels[name][source]
        if key not in self._swapped:
            value = self.runs[source].named.values[name]
            swap = f" with {name} = {value!r:.60} from row {self.rows[source].name}"
            run = self.program.run(self.rows[base], {name: lambda _: value}, swap)
            self._swapped[key] = run.answer
        return self._swapped[key]

    @property
    def possible_answers(self) -> set[AnswerSet]:
        """Of the rows, and of the swaps that have been run."""
        return {*self.answers, *self._swapped.values()}
