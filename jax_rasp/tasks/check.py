"""Check a program against its task before anything is trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jax_rasp.language.program import BOS, EOS, NULL, Program, Trace, generate, trace
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.task import Rows, Task, lengths_of, padded
from stats.errors import InputError

_DRAWS = 2000
_LONG_LENGTHS = 12
_LONG_DRAWS = 16
_CAUSAL_ROWS = 24


@dataclass(frozen=True)
class Checked:
    """The sequences that passed, and how many prefixes were tested for causality."""

    rows: Rows
    """The distinct sequences on which program and task agree, shortest first."""
    prefixes: int


def spell(token: int) -> int | str:
    """A marker's name, `.` for NULL, or else the token itself."""
    return {BOS: "BOS", EOS: "EOS", NULL: "."}.get(token, token)


def spelled(tokens: Iterable[int]) -> str:
    """The tokens as one line of text."""
    return " ".join(str(spell(int(token))) for token in tokens)


def spread(values: Sequence[int], count: int) -> list[int]:
    """Up to `count` of the values: the middle one of each equal part."""
    count = min(count, len(values))
    return [values[int((part + 0.5) * len(values) / count)] for part in range(count)]


def _by_name(result: Trace) -> dict[str, np.ndarray]:
    named = {f"the intermediate {name!r}": value for name, value in result.intermediates.items()}
    return {
        name: np.asarray(value) for name, value in {**named, "its output": result.output}.items()
    }


def _require_causal(program: Program, tokens: np.ndarray) -> None:
    whole = _by_name(trace(program, tokens))
    for end in range(1, len(tokens)):
        try:
            part = _by_name(trace(program, tokens[:end]))
        except InputError as error:
            raise InputError(
                f"The program is not causal: it fails on the prefix {spelled(tokens[:end])}.\n"
                f"{error}"
            ) from error
        for name, values in whole.items():
            changed = np.flatnonzero(part.get(name, values[:end]) != values[:end])
            if len(changed):
                at = changed[0]
                raise InputError(
                    f"The program is not causal: {name} at position {at} is "
                    f"{spell(part[name][at])} on {spelled(tokens[:end])}, but "
                    f"{spell(values[at])} on {spelled(tokens)}.\n"
                    "A position may depend only on itself and on earlier ones."
                )


def _require_agreement(program: Program, tokens: np.ndarray) -> None:
    scored = np.flatnonzero(is_scored(tokens[None])[0])
    if (np.asarray(trace(program, tokens).output)[scored] != tokens[scored + 1]).any():
        start = scored[0] + 1
        written = generate(program, tokens[:start], eos=EOS, max_length=len(tokens) + 2)[start:]
        raise InputError(
            f"The program disagrees with the task. The smallest input found: "
            f"{spelled(tokens[1 : start - 2])}\nThe answer is {spelled(tokens[start:])}, but the "
            f"program writes {spelled(written)}{'' if written[-1] == EOS else ' ...'}"
        )


def check_program(
    task: Task, items: int, lengths: Sequence[int], train_length: int, seed: int
) -> Checked:
    """Raise an InputError if the program looks ahead, or if it gets a sampled sequence wrong."""
    rng = np.random.default_rng(seed)
    short = [length for length in lengths if length <= train_length]
    draws = dict.fromkeys(short, -(-_DRAWS // len(short)))
    for length in [*spread(lengths[len(short) :], _LONG_LENGTHS), lengths[-1]]:
        draws.setdefault(length, _LONG_DRAWS)
    # Within a length, np.unique puts the smallest tokens first.
    found = [np.unique(task.sample(rng, draws[n], n, items), axis=0) for n in sorted(draws)]
    sequences = [row for rows in found for row in rows]
    rows = padded(sequences, lengths[-1])
    brief = int((lengths_of(rows) <= train_length).sum())
    probed = [sequences[number] for number in spread(range(brief), _CAUSAL_ROWS)]
    for tokens in probed:
        _require_causal(task.program, tokens)
    for tokens in sequences:
        _require_agreement(task.program, tokens)
    return Checked(rows, sum(len(tokens) - 1 for tokens in probed))
