"""When each intermediate becomes readable: a new probe at every kept checkpoint."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from experiments.console import progress
from experiments.method.examples import Examples, Sample, all_correct, read_samples
from experiments.method.findings import Findings
from experiments.method.penalties import fit_each_layer
from experiments.method.probe import correct_by_layer
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import Plan
from experiments.rasp.trained import snapshot_at
from experiments.run_folder.folder import RunFolder
from experiments.run_folder.pieces import Piece
from jax_rasp.model import FrozenDecoder
from stats.edits import Edit, Site
from stats.lookup import LOOKUPS


def _measure(run: RunFolder, plan: Plan, samples: Mapping[str, Sample], step: int) -> Piece:
    """`accuracy` by variable and layer, and `exact_match` at the training lengths and beyond."""
    config = plan.settings.decoder
    model = FrozenDecoder(config, snapshot_at(run, plan.settings, step).params)
    activations, accuracy = read_samples(model, [*samples.values()], range(config.depth)), []
    for name, sample in samples.items():
        fit, test, x = sample.fit, sample.test, activations[sample.place]
        sweeps = fit_each_layer(x.fit, fit.labels[name], fit.units, [plan.settings.seed])
        by_layer = correct_by_layer(sweeps, x.test, test, name)
        accuracy.append([correct[:, ~test.longer].mean() for correct in by_layer])
    scores = model.run(test.inputs, [Edit(Site(config.depth - 1))])
    (right,) = all_correct(scores, test.inputs.text_of_answer, len(test.inputs))
    is_longer = np.isin(np.arange(len(right)), test.units[test.longer])
    longer = right[is_longer].mean() if is_longer.any() else np.nan
    return {
        "accuracy": np.array(accuracy),
        "exact_match": np.array([right[~is_longer].mean(), longer]),
    }


def _best_lookup(test: Examples, name: str) -> float:
    right = [test.guesses[name][lookup] == test.labels[name] for lookup in LOOKUPS]
    return max(each[~test.longer].mean() for each in right)


def probe_history(run: RunFolder, plan: Plan) -> Findings:
    """The tables `probes_by_step` and `exact_match_by_step`, on the probes' own sequences."""
    samples, _ = Subject.decoder(plan, snapshot_at(run, plan.settings, 0).params).samples
    steps, keep = [0, *plan.settings.kept_steps], run.pieces("history")
    lookups = {name: _best_lookup(sample.test, name) for name, sample in samples.items()}
    probes, scores = [], []
    with progress("Checkpoints", len(steps)) as advance:
        for step in steps:
            found = keep(step, partial(_measure, run, plan, samples, step))
            scores.append((step, *found["exact_match"]))
            for name, by_layer in zip(samples, found["accuracy"], strict=True):
                probes += [(step, name, *each, lookups[name]) for each in enumerate(by_layer)]
            advance()
    probe_columns = ["step", "variable", "layer", "accuracy", "best_lookup"]
    score_columns = ["step", "exact_match", "longer_exact_match"]
    return Findings(
        {
            "probes_by_step": pd.DataFrame(probes, columns=probe_columns),
            "exact_match_by_step": pd.DataFrame(scores, columns=score_columns),
        }
    )
