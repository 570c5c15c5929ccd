import numpy as np
import pytest

from experiments.rasp.plans.presets import make_settings
from jax_rasp import rasp
from jax_rasp.decoder.batches import as_batch, training_batches
from jax_rasp.tasks import TASKS, data
from jax_rasp.tasks import task as tasks
from jax_rasp.tasks.task import EOS, distinct_items, prompt

each_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


def sample_of_every_length(task, count):
    settings, rng = make_settings(task.name, "paper", {})[0], np.random.default_rng(0)
    lengths = np.resize(data.lengths_up_to(task, settings.data, settings.data.test_length), count)
    assert lengths.max() == settings.data.test_length
    return [
        task.sample(rng, 1, length, settings.data.items)[0].tolist() for length in lengths
    ], settings


def inputs_of(row):
    return row[1 : row.index(EOS)]


@each_task
def test_each_program_solves_a_thousand_inputs_up_to_the_longest_length(task):
    rows, settings = sample_of_every_length(task, 1000)
    padded = tasks.padded(rows, settings.data.test_length)
    outputs = np.asarray(rasp.trace(task.program, padded).output)
    for row, output in zip(rows, outputs, strict=True):
        start, answer = prompt(inputs_of(row)), [*task.answer(inputs_of(row)), EOS]
        assert row == start + answer
        assert output[len(start) - 1 : len(row) - 1].tolist() == answer
        assert 0 <= min(inputs_of(row)) <= max(inputs_of(row)) < settings.data.items


@each_task
def test_generation_token_by_token_gives_the_answer(task):
    for row in sample_of_every_length(task, 240)[0][::17]:
        start = prompt(inputs_of(row))
        assert rasp.generate(task.program, start, eos=EOS, max_length=300).tolist() == row


def test_the_intermediates_mean_what_their_names_say():
    count = rasp.trace(TASKS["count"].program, [*prompt([3, 5]), 3, 4, 5]).intermediates
    assert {name: values[4:].tolist() for name, values in count.items()} == {
        "count_start_num": [3, 3, 3, 3],
        "count_end_num": [5, 5, 5, 5],
        "count_is_end": [0, 0, 0, 1],
    }
    dedup = rasp.trace(TASKS["dedup"].program, [*prompt([7, 7, 2]), 7, 2]).intermediates
    assert dedup["dedup_rank"].tolist() == [1, 2, 2, 3, 4, 4, 4, 4]
    assert dedup["dedup_target_rank"][5:].tolist() == [2, 3, 4]


def test_distinct_items_come_in_every_order_equally():
    rows = distinct_items(np.random.default_rng(0), 12_000, 2, 4)
    orders, counts = np.unique(rows, axis=0, return_counts=True)
    assert (orders[:, 0] != orders[:, 1]).all()
    np.testing.assert_allclose(counts, [1000] * 12, rtol=0.12)


def as_tuples(batch):
    ends = batch.scored.shape[1] - batch.scored[:, ::-1].argmax(axis=1)
    return {tuple(row[:end]) for row, end in zip(batch.targets.tolist(), ends, strict=True)}


@each_task
def test_no_test_sequence_is_ever_trained_on(task):
    # A vocabulary so small that training draws nearly every sequence it may.
    changes = {"vocab_size": "9", "train_length": "10", "test_length": "10", "holdout": "0.3"}
    settings = make_settings(task.name, "smoke", changes | {"steps": "300"})[0]
    trained = set().union(*map(as_tuples, training_batches(task, settings)))
    tested = [
        data.unseen_rows(task, settings.data, length)
        for length in data.lengths_up_to(task, settings.data, 10)
    ]
    unseen = set().union(*(as_tuples(as_batch(rows, 9)) for rows in tested))
    assert len(unseen) == sum(map(len, tested)) > 3
    assert len(trained) > len(unseen)
    assert not trained & unseen


def test_a_tenth_of_the_distinct_count_sequences_is_held_out():
    settings, rng = make_settings("count", "paper", {})[0], np.random.default_rng(0)
    rows = [np.unique(TASKS["count"].sample(rng, 3000, n, 218), axis=0) for n in range(7, 31)]
    held = np.concatenate([data.is_held_out(own, settings.data) for own in rows])
    assert len(held) == sum(range(195, 219))
    assert held.mean() == pytest.approx(0.1, abs=0.015)


def test_only_the_output_and_its_eos_are_scored():
    batch = as_batch(tasks.padded([[*prompt([5, 3]), 3, 5, EOS]], 12), 10)
    assert batch.targets[batch.scored].tolist() == [3, 5, 8]
    assert batch.inputs[batch.scored].tolist() == [9, 3, 5]


@pytest.mark.parametrize("wrap", ["true", "false"])
def test_random_offsets_reach_every_position(wrap):
    settings = make_settings("copy", "smoke", {"wrap_offsets": wrap, "steps": "100"})[0]
    batches = list(training_batches(TASKS["copy"], settings))
    positions = np.vstack([batch.positions for batch in batches])
    assert (np.diff(positions) % 128 == 1).all()
    assert set(positions.flat) == set(range(128))
    wrapped = any((np.diff(b.positions)[b.scored[:, 1:]] < 0).any() for b in batches)
    assert wrapped == (wrap == "true")


def test_a_steps_batch_is_the_same_from_any_start():
    settings = make_settings("sort", "smoke", {"batch_size": "10000", "steps": "7"})[0]
    whole = list(training_batches(TASKS["sort"], settings))
    np.testing.assert_equal(list(training_batches(TASKS["sort"], settings, 4)), whole[4:])
    assert not np.array_equal(whole[0].inputs, whole[3].inputs)
