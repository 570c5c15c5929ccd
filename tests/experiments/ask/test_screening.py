"""The work that `ask` leaves out, beside the exhaustive study that does it all."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit

import subspan
from experiments.ask.method import swaps
from experiments.ask.method.choices import Choices
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.targets import Place
from experiments.ask.method.use import beats_controls
from experiments.ask.method.verdicts import Context, Joint, judge_places
from experiments.method.examples import VALIDATION
from experiments.method.pairs import PairedExamples
from experiments.method.verdicts import USED
from experiments.run_folder.files import where
from stats.edits import Site, change_of, edits_of
from stats.inputs import Scores
from tests import digits
from tests.command_line import succeed

ROWS, WIDTH = np.arange(360), 200
LABELS, GROUPS, SITES = ROWS % 2, ROWS // 6, [Site(layer) for layer in range(4)]
SIGNS = 2 * LABELS - 1


def toy(seed, rise):
    """Axis 0 holds the label, and each margin is 4. `rise(site, rows, change)` adds to it."""
    rng, ran = np.random.default_rng(seed), []
    x = {site: 0.1 * rng.normal(size=(len(ROWS), WIDTH)) for site in SITES}
    for of_site in x.values():
        of_site[:, 0] += SIGNS

    def run(inputs, interventions):
        rows = np.ravel(inputs.ids)
        margins = np.full((len(interventions), len(rows)), 4.0)
        for found, intervention in zip(margins, interventions, strict=True):
            for edit in edits_of(intervention):
                found += rise(edit.site, rows, change_of(edit, x[edit.site][rows]))
        margins *= np.where(np.ravel(inputs.answers) == LABELS[rows], 1, -1)
        ran.append(margins.size)
        return Scores(margins > 0, margins if inputs.foils else log_expit(margins), None)

    sides = (at[:, None].tolist() for at in (LABELS, 1 - LABELS))
    choices = Choices(ROWS[:, None].tolist(), *sides, 0 * ROWS)
    place = Place(SimpleNamespace(run=run, depth=5), choices, x, lambda design: [])
    return place, PairedExamples(LABELS, GROUPS, GROUPS % 3, ROWS ^ 1, ROWS ^ 2, seed=seed), ran


@pytest.mark.parametrize(("shift", "damaged"), [(1, 0), (1, 1), (0.3, 0.3), (0.15, 0.15)])
@pytest.mark.parametrize("seed", range(5))
def test_the_few_rows_find_damage_that_rivals_the_shift(shift, damaged, seed):
    """Layer 2 reads the label. In layer 0, a large change in other axes reverses some rows, which
    no gradient would show."""
    is_fragile = np.random.default_rng([seed, 1]).random(len(ROWS)) < damaged

    def rise(site, rows, change):
        is_large = np.linalg.norm(change[:, 1:], axis=1) > 1
        read = 4 * shift * SIGNS[rows] * change[:, 0]
        return {2: read, 0: -8.0 * is_fragile[rows] * is_large}.get(site.layer, 0)

    place, design, ran = toy(seed, rise)
    found, work = [], []
    for each in (place, replace(place, is_exhaustive=True)):
        shifts = Shifts(each, SITES, design)
        assert shifts.best() == Site(2)
        ran.clear()
        checks = beats_controls(shifts.candidate(Site(2), shifts.subspaces[Site(2)]))
        found.append(where(checks, rival="best_random").iloc[0])
        work.append(sum(ran))
    assert found[0]["baseline"] == pytest.approx(found[1]["baseline"], abs=0.02)
    assert found[0]["baseline"] == pytest.approx(damaged, abs=0.1)
    assert found[0]["passed"] == found[1]["passed"] and work[0] < work[1]


def test_estimates_are_exact_where_the_model_is_linear():
    slopes = np.random.default_rng(1).normal(size=(len(SITES), len(ROWS), WIDTH))
    place, design, _ = toy(0, lambda site, rows, change: (slopes[site.layer, rows] * change).sum(1))
    gradients = {site: slopes[site.layer, swaps.gradient_rows(design)] for site in SITES}
    effects = swaps.Map(Shifts(place, SITES, design), gradients)
    rows = design.swappable(VALIDATION)
    edits = {key: effects.edit(*key, rows) for key in effects.keys}
    drops = place.choices.drops(place.model, rows, edits)[1]
    estimates = pd.DataFrame(effects.estimated())
    assert len(estimates) == 28 and estimates["estimated"].all()
    np.testing.assert_allclose(estimates["logits"], [*map(np.mean, drops.values())], atol=1e-4)


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize("world", ["held but unread", "a correlate", "used"])
def test_all_but_the_estimates_are_the_exhaustive_studys(world, planted_gpt2, tmp_path):
    quick, every = (
        subspan.ask(
            digits.table(world, 0), *planted_gpt2, at="last", exhaustive=at, out=tmp_path / str(at)
        )
        for at in (False, True)
    )
    verdict = ["layer", "verdict", "origin", "cause", "reason", "effect"]
    pd.testing.assert_frame_equal(quick.verdicts[verdict], every.verdicts[verdict], atol=1e-4)
    assert quick.sites["estimated"].any() and not every.sites["estimated"].any()
    both = quick.sites.merge(every.sites, on=["layer", "measure"], validate="1:1")
    exact = both[~both["estimated_x"] & (both["measure"] != "learned")]
    assert len(both) == len(every.sites) and {"shift", "whole", "random"} < set(exact["measure"])
    np.testing.assert_allclose(exact["value_x"], exact["value_y"], atol=1e-4)
    assert ("estimates" in quick.report.read_text()) and "estimates" not in every.report.read_text()


@pytest.mark.usefixtures("without_figures")
def test_a_joint_shift_rests_on_the_best_probe_and_counts_those_left_out(planted_gpt2, tmp_path):
    result = subspan.ask(digits.table("used", 0), *planted_gpt2, at="last", out=tmp_path)
    checks = result.tables["site_checks"]
    is_reading = checks["role"].isin(["reading", "baseline"])
    span = checks[~is_reading].assign(sites="0")
    used, unread, unmoved = (
        checks.assign(position=name, passed=checks["passed"] & kept)
        for name, kept in (("used", True), ("unread", ~is_reading), ("unmoved", is_reading))
    )

    def last_verdict(places, *joints):
        found = judge_places(
            pd.concat(places), ["position", "part"], lambda _: Context(None), joints
        )
        return found["verdict"].iloc[-1]

    assert last_verdict([unread, unmoved], Joint(["unread", "unmoved"], "block", span)) == USED
    close = Joint(["unmoved"], "block", span.assign(p=0.02))
    erased = Joint(["used", "unmoved"], "block", result.tables["together_checks"])
    assert set(erased.checks["role"]) == {"need"}
    assert (
        last_verdict([used, unmoved], close) == USED != last_verdict([used, unmoved], close, erased)
    )


@pytest.fixture
def command(planted_gpt2, tmp_path):
    for part in planted_gpt2:
        part.save_pretrained(tmp_path / "model")
    digits.table("used", 0).to_csv(tmp_path / "table.csv", index=False)
    table, model, out = (str(tmp_path / name) for name in ("table.csv", "model", "run"))
    return ["ask", table, "--model", model, "--out", out]


@pytest.mark.usefixtures("without_figures")
def test_a_folder_stays_exhaustive(command):
    succeed(*command, "--exhaustive")
    assert "Running" not in succeed(*command).err


@pytest.mark.usefixtures("without_figures")
def test_a_terminal_gets_a_first_map_and_one_bar(command, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = succeed(*command).err
    assert "The effect of a shift (block)" in shown and "left  Running" in shown
    assert "\nRunning probes" not in shown


def test_a_small_table_needs_no_jax(command):
    code = "import sys, cli; cli.subspan(standalone_mode=False); assert 'jax' not in sys.modules"
    ended = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    assert ended.returncode == 0 and "decodable and used" in ended.stdout, ended.stderr
