"""`rasp-run`: show a program at work on one input."""

from collections.abc import Sequence

import pandas as pd

from experiments.common.console import Outcome
from jax_rasp.rasp import generate, trace
from jax_rasp.tasks import find_task
from jax_rasp.tasks.task import BOS, EOS, NULL, prompt
from stats.errors import InputError

MAX_ITEM = 99_999
MAX_LENGTH = 512


def _spell(token: int) -> int | str:
    return {BOS: "BOS", EOS: "EOS", NULL: "."}.get(token, token)


def run_program(task_name: str, items: Sequence[int]) -> Outcome:
    task = find_task(task_name)
    inputs = list(items or task.example)
    if min(inputs) < 0 or max(inputs) > MAX_ITEM:
        raise InputError(f"Tokens are whole numbers from 0 to {MAX_ITEM}.")
    if len(inputs) > MAX_LENGTH or len(prompt(inputs) + task.answer(inputs)) >= MAX_LENGTH:
        raise InputError(
            f"The whole sequence would pass {MAX_LENGTH} tokens. Give a shorter input."
        )
    tokens = generate(task.program, prompt(inputs), eos=EOS, max_length=MAX_LENGTH)
    result = trace(task.program, tokens)
    rows = {"token": tokens, **result.intermediates, "next token": result.output}
    table = pd.DataFrame(
        [[name, *map(_spell, values.tolist())] for name, values in rows.items()],
        columns=["position", *range(len(tokens))],
    )
    output = pd.DataFrame({"output": [" ".join(map(str, tokens[len(prompt(inputs)) : -1]))]})
    return Outcome({f"The {task.name} program": table, "Result": output})
