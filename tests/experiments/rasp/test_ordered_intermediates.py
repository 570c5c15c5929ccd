"""Intermediates that are numbers and circles, in planted and compiled models."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.method.examples import FIT, LONGER, NO_SPLIT
from experiments.rasp.examples.encoding import AsIds
from experiments.rasp.examples.ordered import as_numbers
from experiments.rasp.method.budget import Budget
from experiments.rasp.method.subject import Subject
from experiments.rasp.method.verdicts import REORDERED, judge_variables
from experiments.rasp.plans.plan import make_plan
from experiments.rasp.report import figures, views
from experiments.rasp.report.answer import answer
from experiments.run_folder.files import read_table, where
from jax_rasp.rasp import BOS, EOS, NULL, named, trace
from jax_rasp.tasks.labels import Tokens
from stats import random_basis
from stats.edits import CLEAN, EMBEDDING, edits_of
from stats.errors import InputError
from stats.inputs import Scores
from stats.naming import Declared
from tests.command_line import subspan, succeed

TASK = """
from jax_rasp.rasp import BOS, EOS, full, index_select, named, where

SETTINGS = {{"train_length": 9, "test_length": 10, "holdout": 0.25, "test_samples": 128}}

def sample(rng, size):
    return rng.integers(12, size=size)

def answer(inputs):
    return [inputs[0] // 3]

def first(x):
    return named("first", index_select(x, full(x, 1)){kind})

def program(x):
    return where(x == BOS, first(x) // 3, full(x, EOS))
"""
NUMBER, CIRCLE = ', kind="number"', ', kind="circle", period=12'
SIZES = {"probe_tokens": "600", "erase_lengths": "2", "erase_samples": "64"}
VALUES, VOCABULARY = np.arange(12), 14
CODES = {
    "line": VALUES[:, None] / 3,
    "ring": np.c_[np.cos(VALUES * np.pi / 6), np.sin(VALUES * np.pi / 6)],
    "unordered": np.random.default_rng(0).normal(size=(12, 2)),
}
ROTATION = random_basis(32, 32, seed=0)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(kind, old="", new=""):
    Path("quarter.py").write_text(TASK.format(kind=kind).replace(old, new))
    return "quarter.py"


@dataclass
class Planted:
    """After layer 0, the first item has a code that the output reads, and perhaps an idle one."""

    used: np.ndarray
    idle: np.ndarray
    depth: int = 2

    def _streams(self, inputs):
        firsts = [ids[1] for ids in inputs.ids]
        held = np.c_[self.used, self.idle][firsts]
        noise = [np.random.default_rng(ids).normal(0, 0.02, 32) for ids in inputs.ids]
        return held @ ROTATION[: held.shape[1]] + noise

    def _edited(self, x, intervention):
        for edit in edits_of(intervention):
            x = edit.apply(x)
        return x

    def read(self, inputs, sites, *, under=CLEAN):
        x = self._edited(self._streams(inputs)[inputs.text_of_mark], under)
        return {site: x * (site.layer > EMBEDDING) for site in sites}

    def run(self, inputs, interventions):
        streams, correct = self._streams(inputs)[inputs.text_of_mark], []
        for intervention in interventions:
            x = self._edited(streams, intervention)[inputs.mark_starts[:-1]]
            x = x @ ROTATION[: self.used.shape[1]].T
            nearest = np.linalg.norm(x[:, None] - self.used, axis=2).argmin(axis=1)
            is_right = nearest // 3 == [tokens[0] for tokens in inputs.answers]
            correct.append(is_right[inputs.text_of_answer])
        return Scores(np.array(correct), None, None)


def planted(kind, used, idle=None):
    model = Planted(CODES[used], CODES[idle] if idle else np.zeros((12, 0)))
    blank = Planted(0 * model.used, 0 * model.idle)
    models = SimpleNamespace(trained=lambda: model, untrained=lambda: blank)
    plan = make_plan(write(kind), "quick", SIZES)
    return Subject(plan, models, AsIds(VOCABULARY), range(2), Budget())


def study(subject, *, erase=True):
    found = subject.probe()
    if erase:
        found.add(subject.erase(found.arrays))
    tables = found.tables | {"verdicts": judge_variables(found.tables, 1)}
    tables |= subject.evaluate().tables
    return {name: table.assign(task="quarter") for name, table in tables.items()}


@pytest.mark.parametrize(
    ("kind", "code", "measure"), [(NUMBER, "line", "R²"), (CIRCLE, "ring", "mean cosine")]
)
def test_an_ordered_code_is_read_and_used(kind, code, measure):
    tables = study(planted(kind, code))
    assert tables["verdicts"]["cause"].item() == "used"
    for checks in ("erasure_checks", "scrubbing_checks"):
        assert where(tables[checks], measure=REORDERED)["passed"].item()
    (shown,) = views.ordered_probes(tables["probes"]).to_dict("records")
    assert shown["measure"] == measure and shown["score"] > 0.99 and shown["untrained"] < 0.05
    assert where(tables["probes"], condition="trained")["accuracy"].isna().all()
    said = " ".join(answer(tables))
    assert f'"first" as a {shown["kind"]} has {measure} 1.00' in said and "accuracy" not in said
    assert figures.probes(tables["probes"]).axes[0].get_ylabel().lower() == measure.lower()


def test_an_idle_line_gets_no_credit_for_an_unordered_code_that_is_used():
    tables = study(planted(NUMBER, "unordered", idle="line"))
    assert tables["verdicts"][["verdict", "cause"]].values.tolist() == [["decodable", "not_shown"]]
    checks = tables["scrubbing_checks"].set_index("measure")["passed"]
    assert not checks[REORDERED] and checks.drop(REORDERED).all()
    assert not tables["scrubbing_checks"]["complete"].any()  # so it is never "not needed"


def test_a_line_does_not_close():
    (verdict,) = study(planted(CIRCLE, "line"), erase=False)["verdicts"].itertuples()
    assert verdict.cause == "other_shape" and "does not close" in verdict.reason


def test_a_compiled_code_is_one_hot_and_so_no_number(without_figures):
    task = write(NUMBER, "// 3", "% 3")  # a quotient in the stream would give the order away
    succeed("rasp-compile", task, "--set=train_length=9", "--set=test_length=10", "--out=run")
    probed = succeed("rasp-probe", task, "--out=run")
    assert 'cannot read the program\'s variable "first" as a number' in " ".join(probed.out.split())
    verdicts = read_table(Path("run/tables/verdicts.csv"))
    assert verdicts[["kind", "cause"]].values.tolist() == [["number", "at_chance"]]


def test_a_kind_changes_the_probes_and_not_the_training():
    kinds = ("", NUMBER, CIRCLE, CIRCLE.replace("12", "6"))
    plans = [make_plan(write(kind)) for kind in kinds]
    assert all(plan.stage("train", "cpu") == plans[0].stage("train", "cpu") for plan in plans)
    probes = [plan.stage("probe", "cpu") for plan in plans]
    assert len({stage.inputs["task_file"] for stage in probes}) == len(kinds)
    assert len({stage.witness for stage in probes}) == len(kinds)


@pytest.mark.parametrize(
    ("values", "markers"),
    [
        ([0, 1, EOS, 3, NULL, EOS], [EOS, NULL]),
        ([BOS, 1, 2, BOS, 4, EOS], [BOS, EOS]),
        ([-1, 1, -2, 0, -1, 2], []),
        ([-1, -3, -2, -1, NULL, 2], [NULL]),
        ([-100, -99, -98, -1, -2, 0], []),
    ],
)
def test_markers_are_told_from_the_values_of_a_signed_number(values, markers):
    tokens = Tokens(np.arange(6) // 3, {"step": np.arange(6) % 3}, {"it": np.array(values)})
    found, is_number = as_numbers("it", Declared("circle", 12), tokens)
    assert is_number.tolist() == [value not in markers for value in values]
    assert found.labels["it"].tolist() == [value % 12 for value in values]


def test_markers_are_in_no_split_and_longer_sequences_keep_their_new_values():
    def program(x):
        size = np.cumsum(x >= 0)
        return named("sum", np.where(x == BOS, 12 * size + x[1], NULL), kind="number")

    subject = planted("", "line")
    subject = replace(
        subject, plan=replace(subject.plan, task=replace(subject.plan.task, program=program))
    )
    sample = subject.sampler.sample("sum", ("first output", "later output"))
    is_marker = sample.others["the token"] != BOS
    assert ((sample.splits == NO_SPLIT) == is_marker).all()
    assert sample.numbers[sample.rows(LONGER)].min() > sample.ordered.values.max()
    assert len(sample.with_markers.rows(FIT)) == len(sample.shuffled(0)) == 600


def test_a_number_that_a_lookup_gives_is_trivial():
    subject = planted(NUMBER, "line")
    assert not subject.samples["first"].is_trivial
    plan = make_plan(write(NUMBER, "// 3", ""), "quick", SIZES)
    assert replace(subject, plan=plan).samples["first"].is_trivial


def test_too_few_values_are_refused_before_training():
    refused = subspan("rasp-study", write(NUMBER, "integers(12", "integers(4"), "--out=run")
    assert refused.status == 2 and "'first' takes 4 different values" in refused.err
    assert not Path("run").exists()
    assert "circle" in succeed("rasp-check", write(CIRCLE)).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "line"}, "Unknown kind 'line'. Choose from: category, number, circle"),
        ({"kind": "circle"}, "period of the circle 'it' must be a whole number from 6"),
        ({"kind": "circle", "period": 2}, "from 6"),
        ({"kind": "circle", "period": 7.5}, "not 7.5"),
        ({"kind": "number", "period": 12}, 'give it kind="circle"'),
        ({"period": 12}, 'give it kind="circle"'),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        named("it", [1, 2], **arguments)


def test_a_compiled_trace_has_the_kinds():
    found = trace(lambda x: named("hour", named("it", x), kind="circle", period=12), [[1], [2]])
    assert found.kinds == {"hour": Declared("circle", 12)}
