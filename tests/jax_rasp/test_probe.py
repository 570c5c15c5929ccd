import numpy as np
import pytest
import torch
from scipy.linalg import null_space
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import stats
from jax_rasp.probe import probe_sweep

STRENGTHS = (1e-1, 1e-4)


@pytest.fixture(autouse=True, params=["newton", "lbfgs", "lbfgs as on a gpu"])
def solver(request, monkeypatch):
    """Each takes the problems that it can solve quickly."""
    most = 450 if request.param == "newton" else 0
    monkeypatch.setattr("jax_rasp.probes.newton._MOST_UNKNOWNS", most)
    if request.param.endswith("gpu"):
        monkeypatch.setattr("jax_rasp.probes.fit._suits_gpu", lambda rows: True)


def problem(rows=500, width=12, classes=4, seed=0):
    """Correlated features on very different scales. Layer 0 is noise, and layer 1 informative."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, 2 * rows, p=softmax(np.linspace(0, 1.5, classes)))
    x = rng.normal(size=(2 * rows, 2, width))
    x[:, 1] += 0.7 * rng.normal(size=(classes, width))[labels]
    x = (x @ rng.normal(size=(width, width)) + 5) * np.geomspace(0.01, 100, width)
    return x[:rows], labels[:rows], x[rows:], labels[rows:]


@pytest.mark.parametrize(
    "shape",
    [{}, {"classes": 2}, {"rows": 60, "width": 100}, {"rows": 1500, "classes": 32}],
    ids=str,
)
def test_every_probe_is_scikit_learns(shape):
    x, labels, new, truth = problem(**shape)
    sweep = probe_sweep(x, labels, strengths=STRENGTHS, seeds=(0, 1))
    assert sweep.converged.all()
    for layer, seed, strength in np.ndindex(sweep.converged.shape):
        rows, scaler = sweep.fitted_rows[seed], StandardScaler().fit(x[:, layer])
        # With two classes scikit-learn has one weight vector, the difference of our two.
        inverse = (2 if len(sweep.classes) == 2 else 1) / (STRENGTHS[strength] * rows.sum())
        model = LogisticRegression(C=inverse, tol=1e-9, max_iter=10_000)
        model.fit(scaler.transform(x[rows, layer]), labels[rows])
        theirs, at = make_pipeline(scaler, model), (layer, seed, strength)
        ours = softmax(new[:, layer] @ sweep.weights[at].T + sweep.biases[at], axis=1)
        assert np.abs(ours - theirs.predict_proba(new[:, layer])).mean() < 0.005
        if len(new) > 100:
            accuracy = (ours.argmax(axis=1) == truth).mean()
            assert accuracy == pytest.approx(theirs.score(new[:, layer], truth), abs=0.01)
            held_out = theirs.score(x[~rows, layer], labels[~rows])
            assert sweep.validation_accuracy[at] == pytest.approx(held_out, abs=0.011)


def test_with_fewer_rows_than_features_validation_groups_are_as_hard_as_new_ones():
    """Each group has every label, and an offset of its own that swamps them."""
    rng = np.random.default_rng(0)
    groups, labels = np.repeat(np.arange(12), 6), np.tile(np.arange(6), 12)
    x = 30 * rng.normal(size=(12, 200))[groups] + rng.normal(size=(6, 200))[labels]
    x += rng.normal(size=x.shape)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    sweep = probe_sweep(x[:, None], labels, groups, strengths=[1e-5])
    (rows,), weights = sweep.fitted_rows, sweep.weights[0, 0, 0]
    model = LogisticRegression(C=1e5 / rows.sum(), tol=1e-10, max_iter=10_000)
    model.fit(x[rows], labels[rows])
    assert np.linalg.norm(weights - model.coef_) < 0.07 * np.linalg.norm(model.coef_)
    unseen_axes = null_space(x[rows] - x[rows].mean(axis=0))
    assert np.linalg.norm(weights @ unseen_axes) < 1e-3 * np.linalg.norm(weights)
    held_out = model.score(x[~rows], labels[~rows])
    assert sweep.validation_accuracy.item() == pytest.approx(held_out, abs=0.1)


def test_streaming_gives_the_same_probes(tmp_path):
    x, labels, new, _ = problem()
    np.save(tmp_path / "x.npy", x)
    names = np.array(["NA", "b", "c", "d"])[labels]
    kept = probe_sweep(x, names, strengths=STRENGTHS, seeds=(0, 1))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    streamed = probe_sweep(mapped, names, strengths=STRENGTHS, seeds=(0, 1), memory=1000)
    assert set(kept.predict(new).ravel()) == set(names)
    assert (streamed.predict(new) == kept.predict(new)).mean() > 0.995


def test_many_classes_in_several_blocks_give_the_probes_of_one_block(monkeypatch):
    x, labels, *_ = problem(rows=1500, classes=32)
    whole = probe_sweep(x, labels, strengths=STRENGTHS, seeds=(0, 1))
    monkeypatch.setattr("jax_rasp.probes.loss._LOGITS_ON_CPU", 32 * 750)
    in_blocks = probe_sweep(x, labels, strengths=STRENGTHS, seeds=(0, 1))
    assert in_blocks.converged.all()
    assert (in_blocks.predict(x) == whole.predict(x)).mean() > 0.99


def test_it_says_when_it_did_not_converge():
    x, labels, *_ = problem()
    assert not probe_sweep(
        x, labels, strengths=STRENGTHS, seeds=(0, 1), max_iterations=2
    ).converged.any()


def test_a_group_is_never_on_both_sides():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 5)
    x, labels = rng.normal(size=(100, 1, 150))[groups], rng.integers(2, size=100)[groups]
    assert probe_sweep(x, labels).validation_accuracy.max() > 0.95
    grouped = probe_sweep(x, labels, groups)
    assert grouped.validation_accuracy.max() < 0.75
    assert set(grouped.fitted_rows.reshape(100, 5).sum(axis=1)) == {0, 5}


def test_after_leace_a_probe_is_the_majority_class():
    x, labels, new, truth = problem()
    before = probe_sweep(x, labels, strengths=STRENGTHS, seeds=(0, 1))
    rows = before.fitted_rows[0]
    eraser = stats.leace(x[rows, 1], labels[rows])
    after = probe_sweep(eraser.erase(x), labels, strengths=STRENGTHS, seeds=(0, 1))
    assert (before.predict(new)[1, 0] == truth).mean() > 0.8
    assert set(after.predict(eraser.erase(new))[1, 0]) == {np.bincount(labels).argmax()}


def test_constant_activations_and_constant_labels_have_a_defined_result():
    x, labels, *_ = problem()
    flat = probe_sweep(np.ones_like(x), labels, strengths=STRENGTHS, seeds=(0, 1))
    assert set(flat.predict(x).ravel()) == {np.bincount(labels).argmax()}
    single = probe_sweep(x, np.full(len(x), 7))
    assert (set(single.predict(x).ravel()), single.basis(0).shape) == ({7}, (0, 12))
    assert flat.converged.all() and single.converged.all()


def test_tensors_offsets_and_scales_give_the_same_predictions():
    x, labels, *_ = problem()
    x = torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)
    plain = x.detach().double().numpy()
    expected = probe_sweep(plain, labels, strengths=STRENGTHS, seeds=(0, 1)).predict(plain)
    for same in (x, plain + 1e8, plain * 1e80, plain * 1e-80):
        sweep = probe_sweep(same, torch.tensor(labels), strengths=STRENGTHS, seeds=(0, 1))
        assert (sweep.predict(same) == expected).mean() > 0.995


def test_the_strengths_at_the_limits_give_finite_probes():
    x, labels, *_ = problem()
    x[..., 0] = 1
    sweep = probe_sweep(x, labels, strengths=(1e-12, 1e12), seeds=(0, 1))
    assert np.isfinite(sweep.weights).all()
    assert (sweep.validation_accuracy[1, :, 0] > 0.8).all()


def test_a_feature_of_tiny_spread_hides_no_direction_of_the_basis():
    x, labels, *_ = problem()
    x[..., 0] *= 1e-7
    sweep = probe_sweep(x, labels, strengths=STRENGTHS, seeds=(0, 1))
    assert sweep.basis(1).shape == (3, 12)
    for wrong in ({"layer": 0.5}, {"layer": True}, {"layer": 2}, {"layer": 0, "seed": 2}):
        with pytest.raises(stats.InputError, match="whole number"):
            sweep.basis(**wrong)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": np.zeros((4, 3))}, r"\[row, layer, width\]"),
        ({"x": np.where(np.arange(24).reshape(4, 2, 3) == 16, np.nan, 1)}, "row 2, layer 1"),
        ({"labels": [0, 1]}, "one entry for each of 4 rows"),
        ({"groups": [0, 0, 0, 0]}, "two groups"),
        ({"strengths": [0]}, "above 0"),
        ({"seeds": []}, "at least one seed"),
        ({"seeds": 3}, "list of at least one seed"),
        ({"seeds": [0.5]}, "A seed is a whole number"),
        ({"seeds": [-1]}, "A seed is a whole number"),
        ({"x": [[[1.0]], [[1.0, 2.0]]]}, "rectangular"),
        ({"x": np.arange(24).reshape(4, 2, 3) * 1e200}, "Scale it down"),
        ({"x": np.arange(24).reshape(4, 2, 3) * 1e-200}, "Scale it up"),
        ({"labels": [0.1, 0.7, 0.3, 0.1]}, "real-valued"),
        ({"labels": [3, 1, 4, 5]}, "a label of its own"),
        ({"labels": [0, 1, np.nan, 1]}, "nan at row 2"),
        ({"groups": ["a", None, "b", "b"]}, "no value at row 1"),
        ({"strengths": [1e60]}, "above 0"),
        ({"strengths": ["weak"]}, "real numbers"),
        ({"validation": "0.2"}, "validation must be a number"),
        ({"max_iterations": 2.5}, "whole number"),
        ({"memory": -1}, "memory must be a number"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(stats.InputError, match=cause):
        probe_sweep(**{"x": np.ones((4, 2, 3)), "labels": [0, 1, 0, 1]} | change)
