"""A task becomes the method's examples: its intermediates label the output positions."""

from dataclasses import dataclass

import numpy as np

from experiments.method.examples import Examples, Trials
from experiments.rasp.encoding import Encoding, with_outputs
from experiments.rasp.plan import Plan
from jax_rasp.tasks.check import spread
from jax_rasp.tasks.data import fitting_rows, lengths_up_to, unseen_set
from jax_rasp.tasks.labels import baseline_guesses, label_outputs
from jax_rasp.tasks.task import Rows, lengths_of
from stats.errors import InputError

_LONGER_LENGTHS = 8
_LONGER_SAMPLES = 16


@dataclass(frozen=True)
class Sequences:
    """Those to fit on, and unseen ones to score. No sequence is in both."""

    fit: Rows
    test: Rows


def draw_sequences(plan: Plan) -> Sequences:
    task, data = plan.task, plan.settings.data
    lengths = lengths_up_to(task, data, data.longest)
    short = [length for length in lengths if length <= data.train_length]
    counts = dict.fromkeys(short, data.test_samples // 2 + 1)
    counts |= dict.fromkeys(spread(lengths[len(short) :], _LONGER_LENGTHS), _LONGER_SAMPLES)
    test = unseen_set(task, data, {length: slice(count) for length, count in counts.items()})
    fit = fitting_rows(task, data, plan.sizes.probe_tokens)
    if min((lengths_of(test) <= data.train_length).sum(), len(fit)) < 2:
        raise InputError(
            f"{task.name} has too few distinct sequences of a training length to hold some out. "
            "Raise train_length or holdout, or vary the inputs more."
        )
    return Sequences(fit, test)


def probe_examples(plan: Plan, encoding: Encoding) -> tuple[Examples, Examples]:
    """For the fit, `probe_tokens` output positions; for the test, all. Lookups learn from all."""
    rows, data = draw_sequences(plan), plan.settings.data
    fit, test = (label_outputs(plan.task.program, part) for part in (rows.fit, rows.test))
    order = np.random.default_rng(data.seed).permutation(len(fit.sequence))
    picked = order[: plan.sizes.probe_tokens]
    fit_examples = Examples(
        inputs=with_outputs(encoding, rows.fit),
        marks=picked,
        labels=fit.take(picked).labels,
        units=fit.sequence[picked],
        longer=np.zeros(len(picked), dtype=bool),
        guesses={},
    )
    test_examples = Examples(
        inputs=with_outputs(encoding, rows.test),
        marks=np.arange(len(test.sequence)),
        labels=test.labels,
        units=test.sequence,
        longer=(lengths_of(rows.test) > data.train_length)[test.sequence],
        guesses={name: baseline_guesses(name, fit, test) for name in test.labels},
    )
    return fit_examples, test_examples


def erasure_trials(plan: Plan, encoding: Encoding) -> tuple[Trials, Trials]:
    """Validation and test sequences, which are different ones."""
    task, data, count = plan.task, plan.settings.data, plan.sizes.erase_samples
    lengths = spread(lengths_up_to(task, data, data.test_length), plan.sizes.erase_lengths)
    validation = unseen_set(task, data, dict.fromkeys(lengths, slice(1, count + 1, 2)))
    test = unseen_set(task, data, dict.fromkeys(lengths, slice(0, 2 * count, 2)))
    if min(len(validation), len(test)) < 2:
        raise InputError(
            f"{task.name} has too few unseen sequences to choose an erasure and test it. "
            "Raise erase_samples, test_samples or test_length."
        )
    return (
        Trials(with_outputs(encoding, validation), lengths_of(validation)),
        Trials(with_outputs(encoding, test), lengths_of(test)),
    )
