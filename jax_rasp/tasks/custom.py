"""Make a task from a sampler of single inputs, an answer function and a program.

Such a sampler takes a size, and the sequence's length follows from what it draws. A survey of the
sizes finds which lengths each one gives.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_rasp.language.program import Program
from jax_rasp.tasks.task import BOS, EOS, Rows, Task, padded, prompt
from stats.errors import InputError

MAX_ITEMS = 10_000
MAX_SIZE = 1024
MAX_TOKENS = 100_000  # in one input or output
_SURVEY_DRAWS = 32


@dataclass(frozen=True)
class Recipe:
    """The functions and limits from which `make_task` builds a task."""

    sample: Callable[[np.random.Generator, int], Any]
    answer: Callable[[list[int]], Any]
    program: Program
    items: int | None = None
    """How many tokens there are. By default, the survey finds out."""
    max_size: int = MAX_SIZE

    def _tokens(self, values: Any, source: str, items: int | None) -> list[int]:
        tokens = values.tolist() if isinstance(values, np.ndarray) else values
        if isinstance(tokens, list | tuple | range) and tokens[MAX_TOKENS:]:
            raise InputError(f"{source} returned more than {MAX_TOKENS:,} tokens, the limit.")
        if not isinstance(tokens, list | tuple | range) or not all(
            isinstance(token, int | np.integer | np.bool_) for token in tokens
        ):
            raise InputError(f"{source} must return a list of whole numbers, not {values!r:.60}.")
        limit = items or MAX_ITEMS
        for token in tokens:
            if not 0 <= token < limit:
                marker = {BOS: "BOS", EOS: "EOS"}.get(token % (limit + 2) - (limit + 2))
                clash = f", whose id collides with {marker}" if marker else ""
                raise InputError(
                    f"{source} returned the token {token}{clash}. Tokens run from 0 to "
                    f"{limit - 1}: list them all in TOKENS, and leave out BOS and EOS."
                )
        return [int(token) for token in tokens]

    def output(self, inputs: list[int], items: int | None) -> list[int]:
        """The answer to `inputs`, checked to be tokens below `items`."""
        return self._tokens(self.answer(list(inputs)), "answer", items)

    def draw(self, rng: np.random.Generator, size: int, items: int | None) -> list[int]:
        """One whole sequence: a sampled prompt, its answer and EOS."""
        inputs = self._tokens(self.sample(rng, size), "sample", items)
        return [*prompt(inputs), *self.output(inputs, items), EOS]

    def survey(self, size: int) -> list[list[int]]:
        """The same few sequences of one size on every call."""
        rng = np.random.default_rng(size)
        return [self.draw(rng, size, self.items) for _ in range(_SURVEY_DRAWS)]


def _survey(recipe: Recipe, longest: int) -> dict[int, list[list[int]]]:
    found: dict[int, list[list[int]]] = {}
    for size in range(1, recipe.max_size + 1):
        sequences = recipe.survey(size)
        if size <= 4 and sequences != recipe.survey(size):
            raise InputError("sample must take all its randomness from rng, so that runs repeat.")
        if min(map(len, sequences)) > longest:
            break
        found[size] = sequences
    if not found:
        raise InputError(f"Even at size 1, every sequence has more than {longest} tokens.")
    return found


def make_task(name: str, recipe: Recipe, longest: int) -> tuple[Task, int]:
    """The task for sequences of up to `longest` tokens, and its number of items."""
    survey = _survey(recipe, longest)
    items = recipe.items or 1 + max(max(row) for rows in survey.values() for row in rows)
    # Each size is listed under a length as often as it gave that length.
    sizes_by_length: dict[int, list[int]] = {}
    for size, rows in survey.items():
        for row in rows:
            sizes_by_length.setdefault(len(row), []).append(size)
    lengths = tuple(sorted(length for length in sizes_by_length if length <= longest))

    def drawn(rng: np.random.Generator, sizes: Iterable[int], count: int) -> Iterable[list[int]]:
        return (recipe.draw(rng, size, items) for size in rng.choice(list(sizes), count).tolist())

    def sample(rng: np.random.Generator, count: int, length: int, _: int) -> Rows:
        rows = drawn(rng, sizes_by_length[length], count)
        return padded((row for row in rows if len(row) == length), length)

    def sample_mixed(rng: np.random.Generator, count: int, longest: int) -> Rows:
        sizes = [size for size, rows in survey.items() if min(map(len, rows)) <= longest]
        return padded((row for row in drawn(rng, sizes, count) if len(row) <= longest), longest)

    shown = survey[min(3, max(survey))][0]
    example = tuple(shown[1 : shown.index(EOS)])
    task = Task(
        name,
        recipe.program,
        lambda inputs: recipe.output(inputs, None),
        sample,
        lambda _: lengths,
        example,
        sample_mixed,
        tuple(tuple(map(tuple, rows)) for rows in survey.values()),
    )
    return task, items
