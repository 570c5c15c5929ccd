"""`rasp-check`: the program against its task, and the intermediates that a lookup gives away."""

import numpy as np
import pandas as pd

from experiments.console import Outcome
from experiments.rasp.plan import Plan
from jax_rasp.tasks.check import check_program
from jax_rasp.tasks.data import lengths_up_to
from jax_rasp.tasks.labels import baseline_guesses, label_outputs
from jax_rasp.tasks.task import lengths_of
from stats.errors import InputError
from stats.lookup import trivial_by


def check_plan(plan: Plan, *, for_probing: bool = False) -> Outcome:
    task, settings = plan.task, plan.settings
    lengths = lengths_up_to(task, settings.data, settings.data.longest)
    checked = check_program(
        task, settings.data.items, lengths, settings.data.train_length, settings.seed
    )
    short = checked.rows[lengths_of(checked.rows) <= settings.data.train_length]
    tokens, rows = label_outputs(task.program, short), []
    if for_probing and not tokens.labels:
        raise InputError(
            f'{task.name} has nothing to probe. Mark a value with named("name", value).'
        )
    # Each fifth of the sequences is guessed from the others, so that no lookup just memorises.
    folds = np.random.default_rng(settings.seed).permutation(len(short))[tokens.sequence] % 5
    splits = [(tokens.take(folds != fold), tokens.take(folds == fold)) for fold in np.unique(folds)]
    if len(splits) < 2:
        raise InputError(f"{task.name} has only one sequence of a training length. Vary sample.")
    for name, labels in tokens.labels.items():
        right = pd.concat(
            pd.DataFrame(baseline_guesses(name, fit, test)).eq(test.labels[name], axis=0)
            for fit, test in splits
        )
        accuracy = right.mean().to_dict()
        rows.append(
            {"variable": name, "values": len(np.unique(labels)), **accuracy}
            | {"trivial by": trivial_by(accuracy)}
        )
    passed = {
        "sequences": len(checked.rows),
        "longest": lengths_of(checked.rows).max(),
        "prefixes": checked.prefixes,
        "tokens": settings.data.items,
    }
    title = f"{task.name}: the program agrees with the task, and is causal"
    tables = {title: pd.DataFrame([passed])}
    if rows:
        tables["Accuracy without a model"] = pd.DataFrame(rows)
    return Outcome(tables)
