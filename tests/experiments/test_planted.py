"""The shared method on models whose truth is known, in JAX and in PyTorch."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles

from experiments.method.probe import basis_key
from experiments.method.verdicts import judge_variables
from experiments.rasp.report import views
from experiments.run_folder.files import where
from jax_rasp.decoder.train import initial_snapshot
from tests.planted import Planted, subject

planted = Planted(values=4, width=48)
PLAN = planted.plan()


def study(framework, params):
    studied = subject(framework, PLAN, params)
    findings = studied.probe()
    findings.add(studied.erase(findings.arrays))
    findings.add(studied.evaluate())
    return findings


def verdicts(tables, exact_match):
    return judge_variables(tables, exact_match).set_index("variable")["verdict"].to_dict()


@pytest.fixture(scope="module", params=["jax", "hugging face"])
def found(request):
    return study(request.param, planted.params())


def test_a_variable_that_is_read_is_used_and_one_that_is_not_is_only_decodable(found):
    assert where(found.tables["erasure"], method="intact")["exact_match"].min() == 1
    assert verdicts(found.tables, found.tables["exact_match"]["exact_match"].mean()) == {
        "a": "decodable and used",
        "b": "decodable and used",
        "c": "decodable",
        "d": "not decodable",
        "output": "trivial",
    }
    unread = where(found.tables["erasure"], variable="c").query("method in ('centred', 'leace')")
    assert unread["exact_match"].min() == 1


@pytest.mark.parametrize("name", "abc")
def test_the_probe_finds_the_planted_directions_and_no_earlier(found, name):
    truth = planted.basis(name)
    basis = found.arrays[basis_key(name, 0)]
    assert len(basis) == len(truth)
    assert np.cos(subspace_angles(basis.T, truth.T)).min() > 0.97
    accuracy = where(found.tables["probes"], variable=name, condition="trained").set_index("layer")
    assert accuracy["accuracy"][-1] < 0.4
    assert accuracy["accuracy"][0] == 1
    assert accuracy["converged"].all()


def test_after_leace_a_refitted_probe_is_the_majority_class(found):
    probes, refit = (
        table.assign(task="planted") for table in (found.tables["probes"], found.tables["refit"])
    )
    rows = where(views.refit(refit, probes), method="leace", rank=3, layer=0).query("before == 1")
    assert len(set(rows["variable"])) == 3
    # Four nearly equal classes: which one leads differs from one sample to another.
    assert (rows["refitted"] <= 0.32).all()


def test_controls_match_the_rank_and_the_variance(found):
    rows = where(found.tables["erasure"], variable="a", layer=0, whole=True)
    assert set(rows["rank"][rows["method"] != "intact"]) == {3}
    draws = rows.groupby("method")["draw"].nunique()
    assert (draws["random"], draws["variance_matched"]) == (10, 10)
    matched = where(rows, method="variance_matched")["variance_removed"]
    own = where(rows, method="centred")["variance_removed"].iloc[0]
    np.testing.assert_allclose(matched, own, rtol=0.01)


def test_an_untrained_model_is_never_called_used():
    # Even if it were taken to be able to do the task.
    found = study("jax", initial_snapshot(PLAN.with_seed(1).settings).params)
    assert "decodable and used" not in verdicts(found.tables, exact_match=1).values()


def test_no_verdict_on_use_when_the_model_cannot_do_the_task(found):
    assert verdicts(found.tables, exact_match=0.3)["a"] == "decodable"


def test_no_verdict_on_use_when_random_erasure_breaks_the_model_too(found):
    checks = found.tables["erasure_checks"]
    broken = checks.assign(value=checks["value"].where(checks["measure"] != "random", 0.05))
    assert verdicts(found.tables | {"erasure_checks": broken}, exact_match=1)["a"] == "decodable"
