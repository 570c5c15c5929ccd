"""A program at work on one input, for `rasp-run` and for the report."""

from collections.abc import Sequence

import pandas as pd

from experiments.console import Outcome, note
from experiments.rasp.plans.plan import Plan, make_plan
from jax_rasp.rasp import generate, trace
from jax_rasp.tasks.check import spell
from jax_rasp.tasks.task import EOS, prompt
from stats.errors import InputError

MAX_ITEM = 99_999
MAX_LENGTH = 512
_SHOWN_LINES = 400
_SHOWN_POSITIONS = 64


def _spelled_trace(plan: Plan, tokens: Sequence[int]) -> dict[str, list[int | str]]:
    """An intermediate may be a count or a position, so only tokens are given their names."""
    result = trace(plan.task.program, tokens)
    values = {name: map(spell, row.tolist()) for name, row in result.intermediates.items()}
    return {
        "token": list(map(plan.names.spell, tokens)),
        **{name: list(row) for name, row in values.items()},
        "next token": list(map(plan.names.spell, result.output.tolist())),
    }


def program_tables(plan: Plan) -> dict[str, pd.DataFrame]:
    """`program` has the source, and `trace` its values on the task's example."""
    lines = plan.source.splitlines()[:_SHOWN_LINES]
    tables = {"program": pd.DataFrame({"line": range(1, len(lines) + 1), "text": lines})}
    inputs = list(plan.task.example)
    try:
        # Nothing is predicted from the final EOS.
        tokens = [*prompt(inputs), *plan.task.answer(inputs)][:_SHOWN_POSITIONS]
        rows = _spelled_trace(plan, tokens)
    except InputError as error:  # training needs no working program
        note(f"The report has no trace. {error}")
        return tables
    cells = [(name, at, str(cell)) for name, row in rows.items() for at, cell in enumerate(row)]
    return tables | {"trace": pd.DataFrame(cells, columns=["variable", "index", "text"])}


def run_program(task: str, tokens: Sequence[int | str]) -> Outcome:
    """Every intermediate at every position, on `tokens` or else on the task's example."""
    plan = make_plan(task)
    names = plan.names
    inputs = list(map(names.read, tokens or plan.task.example))
    if not all(0 <= item <= MAX_ITEM for item in inputs):
        raise InputError(f"Tokens are whole numbers from 0 to {MAX_ITEM}.")
    too_long = f"The whole sequence would pass {MAX_LENGTH} tokens. Give a shorter input."
    if len(inputs) > MAX_LENGTH:  # before the answer, which may be slow to compute
        raise InputError(too_long)
    answer = plan.task.answer(inputs)
    start = len(prompt(inputs))
    if start + len(answer) >= MAX_LENGTH:
        raise InputError(too_long)
    # A wrong program may never write EOS.
    longest = start + len(answer) + 3
    sequence = generate(plan.task.program, prompt(inputs), eos=EOS, max_length=longest).tolist()
    table = pd.DataFrame(
        [[name, *row] for name, row in _spelled_trace(plan, sequence).items()],
        columns=["position", *range(len(sequence))],
    )
    written = sequence[start : -1 if sequence[-1] == EOS else None]
    output = pd.DataFrame({"output": [names.spelled(written)]})
    if written != answer:
        output["right answer"] = names.spelled(answer)
    return Outcome({f"The {plan.task.name} program": table, "Result": output})
