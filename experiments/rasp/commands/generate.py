"""`rasp-generate`: what a trained decoder writes for one input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from experiments.console import Outcome, note
from experiments.rasp.plans.plan import make_plan, task_name, was_trained_on
from experiments.rasp.trained import TrainedDecoder
from experiments.run_folder.folder import MANIFEST, RUNS, read_run, slug
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.tasks.task import EOS, prompt
from stats.errors import InputError


def generate_command(
    task: str, tokens: Sequence[str], out: Path | None, step: int | None
) -> Outcome:
    folder = out or RUNS / slug(task_name(task))
    if not (folder / MANIFEST).exists() or not was_trained_on(task, read_run(folder).finished):
        raise InputError(
            f"{folder} holds no model of {task} as it now stands. Run subspan rasp-train {task}, "
            "or name the model's folder with --out."
        )
    plan = make_plan(task)
    names = plan.names
    inputs = list(map(names.read, tokens or plan.task.example))
    keep_compiled()
    decoder = TrainedDecoder(folder, step)
    sequence, start = decoder.generate(inputs), len(prompt(inputs))
    written = sequence[start:].tolist()
    chances = softmax(decoder.run(sequence[:-1]).logits[start - 1 :], axis=1)
    table = pd.DataFrame(
        {
            "position": range(start, len(sequence)),
            "token": list(map(names.spell, written)),
            "probability": chances[np.arange(len(written)), written].astype(float),
        }
    )
    has_ended = written[-1] == EOS
    result = {"input": names.spelled(inputs)}
    result["output"] = names.spelled(written[:-1] if has_ended else written)
    try:
        answer = plan.task.answer(inputs)
    except InputError as error:
        note(f"This input has no right answer: {error}")
        sentences = []
    else:
        result["right answer"] = names.spelled(answer)
        sentences = [f"The output is {'right' if written == [*answer, EOS] else 'wrong'}."]
    if not has_ended:
        sentences.append(f"The model wrote no EOS within its {len(sequence)} positions.")
    tables = {f"What the model writes at step {decoder.step}": table}
    return Outcome(tables | {"Result": pd.DataFrame([result])}, answer=sentences)
