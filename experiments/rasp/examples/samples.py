"""A task becomes the method's examples: its intermediates label the positions that read them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from experiments.method.examples import EVERYWHERE, Column, Examples, Sample, Trials
from experiments.method.use import UseTrials
from experiments.rasp.examples.encoding import Encoding, with_outputs
from experiments.rasp.plans.plan import Plan
from jax_rasp.tasks.check import spread
from jax_rasp.tasks.data import fitting_rows, lengths_up_to, unseen_set
from jax_rasp.tasks.labels import Tokens, baseline_guesses, label_tokens, require_few_classes
from jax_rasp.tasks.regions import OUTPUT, Mask, Regions, marks_in, place_name, regions_read
from jax_rasp.tasks.task import BOS, EOS, Rows, lengths_of
from jax_rasp.tasks.tracing import trace_rows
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


def regions_studied(plan: Plan) -> dict[str, Regions]:
    """Where the program reads each intermediate. One that it never reads gets the output."""
    rows = fitting_rows(plan.task, plan.settings.data, 1000)
    read = regions_read(plan.task.program, rows, np.random.default_rng(plan.settings.seed))
    return {name: regions or OUTPUT for name, regions in read.items()}


class _Labelled:
    """Sequences that are marked in all the regions of a study, so that one pass reads them."""

    def __init__(
        self, plan: Plan, encoding: Encoding, rows: Rows, places: Collection[Regions]
    ) -> None:
        self._rows, self._traced = rows, trace_rows(plan.task.program, rows)
        self._marked: Mask = np.any([marks_in(rows, regions) for regions in places], axis=0)
        self._inputs = with_outputs(encoding, rows, self._marked)
        self._longer = lengths_of(rows) > plan.settings.data.train_length

    def tokens(self, regions: Regions) -> Tokens:
        return label_tokens(self._traced, self._rows, marks_in(self._rows, regions))

    def examples(
        self, regions: Regions, picked: Column | slice, guesses: Mapping[str, Mapping[str, Column]]
    ) -> Examples:
        tokens = self.tokens(regions).take(picked)
        steps = tokens.keys["step"]
        positions = {
            "side": np.where(steps < 0, "prompt", "output"),
            "index": np.where(steps < 0, -1 - steps, steps),
        }
        return Examples(
            inputs=self._inputs,
            marks=np.flatnonzero(marks_in(self._rows, regions)[self._marked])[picked],
            labels=tokens.labels,
            keys=tokens.keys,
            positions=pd.DataFrame(positions),
            units=tokens.sequence,
            longer=self._longer[tokens.sequence],
            guesses=guesses,
        )


def _sample(
    plan: Plan, fit: _Labelled, test: _Labelled, regions: Regions, names: list[str]
) -> Sample:
    """For the fit, `probe_tokens` positions; for the test, all. Lookups learn from all."""
    known, new, seed = fit.tokens(regions), test.tokens(regions), plan.settings.seed
    picked = np.random.default_rng(seed).permutation(len(known.sequence))[: plan.sizes.probe_tokens]
    for name in names:
        require_few_classes(name, known)

    def shuffled(name: str, draw: int) -> Column:
        return known.labels[name][known.shuffle(np.random.default_rng([seed, draw]))[picked]]

    guesses = {name: baseline_guesses(name, known, new) for name in names}
    return Sample(
        place_name(regions),
        fit.examples(regions, picked, {}),
        test.examples(regions, slice(None), guesses),
        shuffled,
        markers=(BOS, EOS),
    )


def probe_samples(
    plan: Plan, encoding: Encoding, rows: Sequences, studied: Mapping[str, Regions]
) -> tuple[dict[str, Sample], Sample]:
    """Each intermediate's sample, and that of the output positions, where the paper probes all."""
    names: dict[Regions, list[str]] = {OUTPUT: list(studied)}
    for name, regions in studied.items():
        if regions != OUTPUT:
            names.setdefault(regions, []).append(name)
    fit, test = (_Labelled(plan, encoding, part, names) for part in (rows.fit, rows.test))
    samples = {regions: _sample(plan, fit, test, regions, names[regions]) for regions in names}
    return {name: samples[regions] for name, regions in studied.items()}, samples[OUTPUT]


def erasure_trials(
    plan: Plan, encoding: Encoding, places: Collection[Regions]
) -> tuple[Trials, UseTrials]:
    """Unseen sequences of evenly spaced lengths, and those for the test of use. That test keeps
    to the training lengths, since an erasure can break longer sequences in ways of its own."""
    task, data, count = plan.task, plan.settings.data, plan.sizes.erase_samples

    def trials(rows: Rows) -> Trials:
        inputs = {place_name(at): with_outputs(encoding, rows, marks_in(rows, at)) for at in places}
        everywhere = with_outputs(encoding, rows).marked_everywhere()
        return Trials(inputs | {EVERYWHERE: everywhere}, lengths_of(rows))

    lengths = spread(lengths_up_to(task, data, data.test_length), plan.sizes.erase_lengths)
    spaced = unseen_set(task, data, dict.fromkeys(lengths, slice(0, 2 * count, 2)))
    if len(spaced) < 2:
        raise InputError(
            f"{task.name} has too few unseen sequences to test an erasure. "
            "Raise erase_samples, test_samples or test_length."
        )
    short = lengths_up_to(task, data, data.train_length)
    each = max(2, -(-count * len(lengths) // len(short)))
    familiar = unseen_set(task, data, dict.fromkeys(short, slice(each)))
    chooses = np.arange(len(familiar)) % 3 == 1
    longer = spaced[lengths_of(spaced) > data.train_length]
    return trials(spaced), UseTrials(
        validation=trials(familiar[chooses]),
        test=trials(familiar[~chooses]),
        longer=trials(longer) if len(longer) else None,
    )
