"""Joint edits of a program's variables, in a compiled model that holds some of them many times."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from experiments.method.examples import FIT
from experiments.method.together import carried_up, judge_need, smallest_set, spans
from experiments.rasp.examples.counterfactuals import dependent_outputs, swap_pairs
from experiments.rasp.examples.encoding import AsIds
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.examples.sequences import familiar_rows
from experiments.rasp.method.spans import swap_spans
from experiments.rasp.method.subject import Subject
from experiments.rasp.method.verdicts import _by_scrubbing
from experiments.rasp.plans.plan import make_plan
from experiments.rasp.plans.steps import SPANS
from experiments.tools.calibrate import programs
from jax_rasp.compiler.weights import Compiled
from jax_rasp.tasks.regions import LATER_OUTPUT
from jax_rasp.tasks.task import EOS
from stats import random_basis
from stats.edits import Site

AGAIN, DEAD = "fetched again", "a dead copy in every layer"


@pytest.fixture(scope="module")
def subject():
    plan = programs._plan(programs._redundant_model, 0)
    plan = replace(plan, sizes=replace(plan.sizes, probe_tokens=400))
    claimed = replace(plan, task=replace(plan.task, program=programs._plain_claim))
    return Subject.decoder(claimed, Compiled(plan.layout, 0).params())


def test_a_variable_that_is_fetched_again_is_used_and_a_dead_copy_is_not_needed(subject):
    used, dead = (subject.scrub(name).tables["scrubbing_checks"] for name in (AGAIN, DEAD))
    assert _by_scrubbing(used, "unshown") is None
    assert used["baseline"].max() < 0.4  # a guess among four digits
    assert _by_scrubbing(dead, "unshown").cause == "not_needed"
    assert (used["shuffles"].max(), dead["shuffles"].max()) == (19, 5)
    assert _by_scrubbing(dead.assign(complete=False), "unshown") == "unshown"


def test_a_swap_in_a_span_carries_over_what_is_fetched_again_and_not_a_dead_copy(subject):
    regions = {name: subject.regions[name] for name in (AGAIN, DEAD)}
    pairs, _ = swap_pairs(subject.plan, subject.encoding, subject.sequences, regions)
    model, found = subject.models.trained(), {}
    for name in regions:
        sample = subject.samples[name]
        (x,) = read_samples(model, [sample], subject.layers).values()
        bases = dict(zip(map(Site, subject.layers), sample.subspaces(x), strict=True))
        found[name] = swap_spans(model, pairs[name], bases, sample.place, 0).tables
    again = found[AGAIN][SPANS].set_index("measure")
    assert again["value"]["accuracy"] > 0.95 and set(again["sites"]) == {"0 1"}
    assert found[AGAIN]["span_checks"]["passed"].all()
    assert not found[DEAD]["span_checks"]["passed"].all()


def test_a_shuffle_goes_with_a_close_correlate_as_much_as_the_variable_does(subject):
    other, agreement = '"three copies under a vote"', {}
    for name in ("a correlate of three copies", AGAIN):
        sample = subject.samples[name]
        rows = sample.rows(FIT)
        own, shuffled, correlate = (
            sample.labels[rows],
            sample.shuffled_alike(0),
            sample.others[other],
        )
        assert (shuffled == correlate[rows]).mean() == pytest.approx(
            (own == correlate[rows]).mean(), abs=0.06
        )
        agreement[name] = (shuffled == own).mean()
    assert 0.7 < agreement["a correlate of three copies"] < 0.95 and agreement[AGAIN] < 0.35


def test_it_is_mostly_the_stops_that_depend_on_where_a_count_ends():
    plan = make_plan("count", "standard")
    vocabulary = plan.settings.decoder.vocab_size
    found = dependent_outputs(plan, AsIds(vocabulary), "count_end_num", (LATER_OUTPUT,))
    is_stop = found.inputs.expected[found.scored] == EOS % vocabulary
    assert 0.7 < is_stop.mean() < 0.95
    assert len(set(found.texts)) == len(familiar_rows(plan))


@pytest.mark.parametrize(
    ("harm", "beyond", "is_unneeded"),
    [(0.2, 0.04, True), (0.2, 0.06, False), (0.3, 0.0, False), (np.nan, np.nan, False)],
)
def test_equivalence_needs_both_intervals_to_be_narrow(harm, beyond, is_unneeded):
    checks = (
        pd.Series({"high": high, "complete": True, "sites": "0 1"}) for high in (harm, beyond)
    )
    assert bool(judge_need(*checks)) == is_unneeded


@pytest.mark.parametrize("seed", range(5))
def test_a_widened_subspace_holds_the_lower_ones_up_to_half_the_width(seed):
    rng = np.random.default_rng(seed)
    bases = [random_basis(4, 40, seed=rng)[:rank] for rank in rng.integers(0, 5, size=4)]
    for layer, widened in enumerate(carried_up(bases)):
        below = np.vstack(bases[: layer + 1])
        np.testing.assert_allclose(widened @ widened.T, np.eye(len(below)), atol=1e-9)
        np.testing.assert_allclose(below @ widened.T @ widened, below, atol=1e-9)
    wide = [random_basis(15, 40, seed=rng) for _ in range(3)]
    assert [*map(len, carried_up(wide))] == [15, 20, 20]
    assert [*map(len, carried_up([wide[0]] * 3))] == [15] * 3


def test_the_smallest_set_is_the_shortest_that_does_enough():
    sets = spans([Site(layer) for layer in range(3)], 2)
    assert [[site.layer for site in each] for each in sets] == [[0, 1], [0, 1, 2], [1, 2]]
    assert smallest_set(sets, [0.8, 1.0, 0.9], 0.8) == sets[2]
    assert smallest_set(sets, [0.8, 1.0, 0.9], 0.95) == sets[1]
    assert smallest_set(sets, [-0.3, -0.2, -0.1], 0.5) == sets[2]
