"""Made-up variables on a trained count model, none of which should earn a verdict.

`python -m tests.experiments.rasp.rasp_impostors FOLDER SEEDS [FIRST]` takes the folder that
`subspan rasp-train count --preset standard` filled.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from experiments.method.examples import FIT
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.examples.sequences import erasure_trials
from experiments.rasp.method.subject import Subject
from experiments.rasp.method.swap_verdicts import interchange_verdicts
from experiments.rasp.method.use import check_use
from experiments.rasp.method.verdicts import judge_erasure
from experiments.rasp.plans.plan import make_plan, recorded_settings
from experiments.rasp.report import views
from experiments.rasp.trained import TrainedDecoder
from experiments.run_folder.folder import read_run
from jax_rasp.rasp import BOS, EOS, full, index_select, named, where
from jax_rasp.tasks.labels import Tokens, baseline_guesses
from jax_rasp.tasks.regions import OUTPUT
from stats.lookup import KEYS

CLASSES = (2, 4, 16, 46)


def with_noise(sample, seed):
    """Random labels in the sample's place. For odd seeds they are constant along each sequence."""
    rng, classes = np.random.default_rng(seed), CLASSES[seed // 2 % len(CLASSES)]
    owners = sample.groups if seed % 2 else np.arange(len(sample.groups))
    noise = rng.integers(classes, size=owners.max() + 1)[owners]
    keys = {key: sample.others[f"the {key.replace('_', ' ')}"] for key in KEYS}
    tokens = Tokens(sample.groups, keys, {"noise": noise})
    fit = tokens.take(sample.rows(FIT))
    return replace(
        sample,
        labels=noise,
        seed=seed,
        others={"the variable": sample.labels, **sample.others},
        guesses=baseline_guesses("noise", fit, tokens),
        shuffled=lambda draw: fit.labels["noise"][fit.shuffle(np.random.default_rng([seed, draw]))],
    )


def random_labels(subject, seeds):
    """How the test of use ends, counted over the seeds."""
    model, layers, counts = subject.models.trained(), subject.layers, Counter()
    outputs = subject.sampler.sample(next(iter(subject.regions)), OUTPUT)
    trials = erasure_trials(subject.plan, subject.encoding, [OUTPUT])[1]._replace(longer=None)
    x = read_samples(model, [outputs], layers)[outputs.place]
    for seed in seeds:
        noise = with_noise(outputs, seed)
        *_, checks = next(check_use(model, noise, x, trials, layers, subject.budget))
        failure = judge_erasure(checks)
        counts[failure.reason if failure else "passes"] += 1
    return counts


def countdown_program(x):
    """Solves count through the number of items left, which the model has no need of."""
    start, end = (index_select(x, full(x, at), default=0) for at in (1, 2))
    left = named("countdown", end - x)
    return where(x == BOS, start, where(left == 0, full(x, EOS), x + 1))


def countdown(subject):
    task = replace(subject.plan.task, program=countdown_program)
    made_up = replace(subject, plan=replace(subject.plan, task=task))
    tables = made_up.interchange(made_up.probe().arrays).tables
    by_layer = tables["interchange"].query("condition == 'learned'").groupby("layer")["accuracy"]
    print(views.interchange(tables["interchange"].assign(task="count")).to_string())
    print("Best learned swap by layer:", by_layer.max().round(3).to_dict())
    print(interchange_verdicts(tables, exact_match=1).to_string())


if __name__ == "__main__":
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    first = int(sys.argv[3]) if sys.argv[3:] else 0
    plan = make_plan("count", "standard", recorded_settings(read_run(folder).finished))
    trained = Subject.decoder(plan, TrainedDecoder(folder).params)
    for outcome, times in random_labels(trained, range(first, first + count)).items():
        print(f"Random labels, {times} of {count}: {outcome}")
    countdown(trained)
