"""Where programs read their intermediates, and the labels and sequences that are built on that."""

import numpy as np
import pytest

from experiments.rasp.examples.sequences import regions_studied
from experiments.rasp.plans.plan import make_plan
from jax_rasp.rasp import BOS, EOS, named, tok_map
from jax_rasp.tasks.corruptions import corrupt
from jax_rasp.tasks.data import fitting_rows, is_scored
from jax_rasp.tasks.labels import baseline_guesses, label_tokens
from jax_rasp.tasks.regions import OUTPUT, in_regions, marks_in, place_name, regions_read
from jax_rasp.tasks.tracing import trace_rows
from stats.errors import InputError
from stats.lookup import trivial_by


def rows_of(task, draws=300, **changes):
    plan = make_plan(task, "smoke", changes)
    return plan, fitting_rows(plan.task, plan.settings.data, draws)


@pytest.mark.parametrize(
    ("task", "places"),
    [
        ("copy", ["output"]),
        ("count", ["first output", "later output", "later output"]),
        ("dedup", ["input + end of input", "later output"]),
    ],
)
def test_each_intermediate_is_studied_where_its_program_reads_it(task, places):
    assert [*map(place_name, regions_studied(make_plan(task, "smoke")).values())] == places


def test_an_unread_value_has_no_region_and_one_that_breaks_the_program_is_read():
    def fussy(value):
        if value:
            raise InputError("a mismatch")
        return 0

    def program(x):
        named("unread", x + 1)
        return tok_map(named("checked", x) != x, fussy)

    read = regions_read(program, rows_of("copy")[1], np.random.default_rng(0))
    assert read == {"unread": (), "checked": ("input", "later output")}


def test_the_output_regions_are_the_scored_positions_and_no_sequence_is_left_unmarked():
    rows = np.array([[BOS, 5, EOS, BOS, EOS, EOS], [BOS, EOS, BOS, 7, EOS, EOS]])
    assert (in_regions(rows, OUTPUT) == is_scored(rows)).all()
    assert np.argwhere(marks_in(rows, ["later output"])).tolist() == [[0, 3], [1, 3]]
    assert np.argwhere(marks_in(rows, ["input"])).tolist() == [[0, 1], [1, 2]]


def test_a_shuffle_keeps_each_steps_labels_and_most_of_a_sequence_together():
    plan, rows = rows_of("count")
    tokens = label_tokens(trace_rows(plan.task.program, rows), rows, is_scored(rows))
    donors = tokens.shuffle(np.random.default_rng(0))
    assert sorted(donors) == list(range(len(donors)))
    assert (tokens.keys["step"][donors] == tokens.keys["step"]).all()
    assert (tokens.sequence[donors] != tokens.sequence).all()
    same_sequence = np.diff(tokens.sequence) == 0
    assert (np.diff(tokens.sequence[donors]) == 0)[same_sequence].mean() > 0.8


def test_a_function_of_two_keys_is_trivial():
    plan, rows = rows_of("count", 3000, vocab_size="20", train_length="14", test_length="14")
    tokens = label_tokens(trace_rows(plan.task.program, rows), rows, is_scored(rows))
    tokens.labels["sum"] = (tokens.keys["token"] + tokens.keys["step"]) % 3
    guesses = baseline_guesses("sum", tokens, tokens)
    accuracy = {key: (guess == tokens.labels["sum"]).mean() for key, guess in guesses.items()}
    assert trivial_by(accuracy) == "token_and_step"


@pytest.mark.parametrize("region", ["input", "later output"])
def test_a_corrupted_sequence_has_one_wrong_token_and_expects_what_the_program_writes(region):
    plan, rows = rows_of("count", 40)
    corrupted, pairs = corrupt(plan.task.program, rows, region, 218, 30, np.random.default_rng(0))
    assert len(pairs.base) > 20
    for row, expected, kept in zip(corrupted[pairs.base], pairs.expected, pairs.kept, strict=True):
        differences = rows != row
        (wrong,) = np.flatnonzero(differences[differences.sum(axis=1).argmin()])
        assert in_regions(row[None], [region])[0, wrong]
        for at in np.flatnonzero(kept):
            written = row[1] if row[at] == BOS else EOS if row[at] == row[2] else row[at] + 1
            assert at >= wrong and expected[at] == written
