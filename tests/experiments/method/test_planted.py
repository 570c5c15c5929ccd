"""The shared method on models whose truth is known, in JAX and in PyTorch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles

from experiments.method.examples import FIT
from experiments.rasp.examples.sample import read_samples, without_markers
from experiments.rasp.examples.sequences import erasure_trials
from experiments.rasp.method.budget import Budget
from experiments.rasp.method.probes import read_key
from experiments.rasp.method.use import check_use
from experiments.rasp.method.verdicts import SHUFFLED_MARGIN, judge_erasure, judge_variables
from experiments.rasp.report import views
from experiments.run_folder.files import where
from jax_rasp.decoder.train import initial_snapshot
from jax_rasp.rasp import EOS, full, index_select, named
from stats import leace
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
    said = verdicts(found.tables, found.tables["exact_match"]["exact_match"].mean())
    assert said.pop("d") in ("not decodable", "inconclusive")
    assert said == {
        "a": "decodable and used",
        "b": "decodable and used",
        "c": "decodable",
        "output": "trivial",
    }
    unread = where(found.tables["erasure"], variable="c").query("method in ('centred', 'leace')")
    assert unread["exact_match"].min() == 1


@pytest.mark.parametrize("name", "abc")
def test_the_probe_finds_the_planted_directions_and_no_earlier(found, name):
    truth = planted.basis(name)
    basis = found.arrays[read_key(name, 0)]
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
    check = where(found.tables["erasure_checks"], variable="a", measure="variance_matched").iloc[0]
    assert check["control_variance_removed"] == pytest.approx(check["variance_removed"], rel=0.01)


def test_an_untrained_model_is_never_called_used():
    # Even if it were taken to be able to do the task.
    found = study("jax", initial_snapshot(PLAN.with_seed(1).settings).params)
    assert "decodable and used" not in verdicts(found.tables, exact_match=1).values()


def test_no_verdict_on_use_when_the_model_cannot_do_the_task(found):
    assert verdicts(found.tables, exact_match=0.3)["a"] == "decodable"


def by_single_layers(found, checks):
    tables = {name: rows for name, rows in found.tables.items() if name != "scrubbing_checks"}
    return verdicts(tables | {"erasure_checks": checks}, exact_match=1)


def test_no_verdict_on_use_when_random_erasure_breaks_the_model_too(found):
    checks = found.tables["erasure_checks"]
    broken = checks.assign(value=checks["value"].where(checks["measure"] != "random", 0.05))
    assert by_single_layers(found, broken)["a"] == "decodable"
    tables, scrubbed = found.tables | {"erasure_checks": broken}, found.tables["scrubbing_checks"]
    assert verdicts(tables, exact_match=1)["a"] == "decodable and used"
    tables["scrubbing_checks"] = scrubbed.assign(
        value=scrubbed["value"].where(scrubbed["measure"] != "shuffled", 0.05)
    )
    assert verdicts(tables, exact_match=1)["a"] == "decodable"


def test_use_needs_every_shuffle_beaten_and_tables_without_shuffles_do_not_show_it(found):
    checks = found.tables["erasure_checks"]
    last = where(checks, variable="a", rival=SHUFFLED_MARGIN).iloc[0]
    assert (last["draws"], last["p"]) == (19, 0.05)
    assert by_single_layers(found, checks[checks["rival"] != SHUFFLED_MARGIN])["a"] == "decodable"


def use_checks(studied, name, layers=(0, 1)):
    model, sample = studied.models.trained(), studied.samples[name]
    _, trials = erasure_trials(studied.plan, studied.encoding, [studied.regions[name]])
    x = read_samples(model, [sample], layers)[sample.place]
    tested = check_use(model, sample, x, trials, layers, Budget(rank_step=4))
    return pd.concat(checks for *_, checks in tested)


def test_an_erasure_that_works_only_after_the_last_block_is_a_read_out(found):
    """The sum exists only there. Its verdict takes the probes of a, which are not trivial."""
    studied = subject("jax", PLAN, planted.params())
    sample = studied.samples["output"]
    studied.samples["output"] = replace(sample, guesses={"majority": sample.guesses["majority"]})
    checks = use_checks(studied, "output").assign(variable="a")
    assert checks.groupby("read_out")["passed"].all().to_dict() == {False: False, True: True}
    assert by_single_layers(found, checks)["a"] == "read-out only"


def test_an_eraser_leaves_alone_what_only_tells_a_marker_from_the_items():
    rng = np.random.default_rng(0)
    labels = rng.choice([EOS, 0, 1, 2], 4000)
    x = np.c_[labels == EOS, labels == 0, labels == 1] + rng.normal(0, 0.1, (4000, 3))
    plain, kept = (leace(x, at).erase(x) for at in (labels, without_markers(labels, 0)))
    gaps = [(at[labels == EOS, 0].mean() - at[labels != EOS, 0].mean()) for at in (plain, kept)]
    assert gaps[0] < 0.01 and gaps[1] > 0.95
    assert np.abs(kept[labels == 0].mean(axis=0) - kept[labels == 1].mean(axis=0)).max() < 0.05
    flag = np.array([EOS, 0, 0, EOS])
    assert without_markers(flag, 0).tolist() == flag.tolist()


def test_a_variable_that_another_determines_is_confounded(found):
    checks = found.tables["erasure_checks"].assign(inseparable_from='"twin"')
    assert verdicts(found.tables | {"erasure_checks": checks}, 1)["a"] == "confounded"


def test_an_unread_variable_that_mostly_copies_a_used_one_is_not_used():
    studied = subject("jax", Planted(4, width=48, copied=0.9).plan(), planted.params())
    assert judge_erasure(use_checks(studied, "a")) is None
    assert judge_erasure(use_checks(studied, "c", [0])).cause == "not_shown"

    sample = studied.samples["c"]
    x = read_samples(studied.models.trained(), [sample], [0])[sample.place]
    plain, apart = (
        leace(rows[sample.rows(FIT), 0], sample.labels[sample.rows(FIT)]).write
        for rows in (x, sample.apart_from_correlates(x))
    )
    overlaps = [np.cos(subspace_angles(at.T, planted.basis("a").T)).max() for at in (plain, apart)]
    assert overlaps[0] > 0.6 and overlaps[1] < 0.15


def test_variables_that_never_disagree_are_said_not_to():
    def program(x):
        a = index_select(x, full(x, 1))
        named("twin", (a + 1) % planted.values)
        return planted.program(x)

    studied = subject("jax", planted.plan(program), planted.params())
    assert studied.samples["a"].inseparable_from == ['"twin"']
    assert studied.samples["b"].inseparable_from == []


@pytest.mark.parametrize("doubt", [{"converged": False}, {"grid_edge": "rising"}])
def test_a_probe_that_was_still_improving_rules_nothing_out(found, doubt):
    tables = {name: where(found.tables[name], variable="d") for name in ("probes", "probe_checks")}
    tables["probe_checks"] = tables["probe_checks"].assign(passed=False, high=0)
    tables["probes"] = tables["probes"].assign(converged=True, grid_edge="")
    assert verdicts(tables, 1) == {"d": "not decodable"}
    assert verdicts(tables | {"probes": tables["probes"].assign(**doubt)}, 1) == {
        "d": "inconclusive"
    }
