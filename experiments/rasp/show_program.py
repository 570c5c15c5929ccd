"""`rasp-run`: show a program at work on one input."""

from collections.abc import Sequence

import pandas as pd

from experiments.console import Outcome
from experiments.rasp.plan import make_plan
from jax_rasp.rasp import generate, trace
from jax_rasp.tasks.check import spell, spelled
from jax_rasp.tasks.task import EOS, prompt
from stats.errors import InputError

MAX_ITEM = 99_999
MAX_LENGTH = 512


def run_program(task_name: str, items: Sequence[int]) -> Outcome:
    """Every intermediate at every position, on `items` or else on the task's example."""
    task = make_plan(task_name).task
    inputs = list(items or task.example)
    if not all(0 <= item <= MAX_ITEM for item in inputs):
        raise InputError(f"Tokens are whole numbers from 0 to {MAX_ITEM}.")
    too_long = f"The whole sequence would pass {MAX_LENGTH} tokens. Give a shorter input."
    if len(inputs) > MAX_LENGTH:  # before the answer, which may be slow to compute
        raise InputError(too_long)
    answer = task.answer(inputs)
    start = len(prompt(inputs))
    if start + len(answer) >= MAX_LENGTH:
        raise InputError(too_long)
    # A wrong program may never write EOS.
    tokens = generate(task.program, prompt(inputs), eos=EOS, max_length=start + len(answer) + 3)
    result = trace(task.program, tokens)
    rows = {"token": tokens, **result.intermediates, "next token": result.output}
    table = pd.DataFrame(
        [[name, *map(spell, values.tolist())] for name, values in rows.items()],
        columns=["position", *range(len(tokens))],
    )
    end = -1 if tokens[-1] == EOS else None
    written = tokens[start:end].tolist()
    output = pd.DataFrame({"output": [spelled(written)]})
    if written != answer:
        output["right answer"] = spelled(answer)
    return Outcome({f"The {task.name} program": table, "Result": output})
