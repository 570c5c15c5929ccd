import os
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cosine, pdist
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import stats
from experiments import workers
from experiments.fars.design import Design
from experiments.fars.geometry import (
    alignment,
    analysis,
    controlled_subspaces,
    fold_scores,
    form_by_form,
    full_space,
    paper_subspaces,
    unseen_concepts,
)
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.folds import Choice, choose, choose_in_folds, folds
from experiments.run_folder.files import where
from llm_bridge.triform import build_triform
from stats.inference import shuffles
from tests.experiments.fars.simulation import FULL_DESIGN, SETTINGS, World

SMALL = Design.of(build_triform(4)).only(range(6))[0]  # four instances, so the parts are unequal


def fars_by_scikit_learn(x, labels, rows, k):
    centroids = [x[rows & (labels == own)].mean(axis=0) for own in np.unique(labels)]
    return PCA(k, svd_solver="full").fit(centroids).transform(x)


def accuracy(x, labels, train, test):
    probe = make_pipeline(StandardScaler(), RidgeClassifier(0.1)).fit(x[train], labels[train])
    return probe.predict(x[test]) == labels[test]


def test_the_papers_protocol_matches_scikit_learn_and_scipy():
    x, d = World("planted", 0).activations[:, :1], FULL_DESIGN
    table = paper_subspaces.paper_subspaces(Features.of(x), d, SETTINGS).tables["subspace"]
    everything = np.ones(len(x), bool)
    spaces = {
        "full": x[:, 0],
        "fars": fars_by_scikit_learn(x[:, 0], d.concept, everything, 10),
        "form": fars_by_scikit_learn(x[:, 0], d.form, everything, 5),
    }
    for space, z in spaces.items():
        pairs = permutations(range(6), 2)
        expected = {
            "concept_rsa": spearmanr(pdist(z, "cosine"), pdist(d.concept[:, None]) > 0).statistic,
            "form_rsa": spearmanr(pdist(z, "cosine"), pdist(d.form[:, None]) > 0).statistic,
            "probe": np.mean([accuracy(z, d.concept, d.form == s, d.form == t) for s, t in pairs]),
        }
        found = where(table, space=space).set_index("metric")["value"].to_dict()
        assert found == pytest.approx(expected, abs=1e-6)


def test_wide_noise_passes_the_papers_protocol_but_not_its_controls():
    x = np.random.default_rng(0).normal(size=(324, 1, 1600))
    paper = paper_subspaces.paper_subspaces(
        Features.of(x), FULL_DESIGN, replace(SETTINGS, refits=2)
    ).evidence
    for name, least in (("paper/fars_rsa", 0.37), ("paper/fars_probe", 0.9)):
        assert min(paper[name].estimate, paper[name].null) > least
    held = where(
        controlled_subspaces.by_layer(Features.of(x), FULL_DESIGN, SETTINGS), space="fars"
    ).dropna(subset="null")
    np.testing.assert_allclose(held["value"], held["null"], atol=0.03)


def refitted_by_plain_loops(x, labels, hide_form):
    """Held-out RSA and probe accuracy, with every basis and probe fitted afresh on `labels`."""
    d, right, features = SMALL, [], {}
    for part in range(3):
        for target in range(6):
            fitted = (d.part == part) & ((d.form != target) | (not hide_form))
            z = features[part, target] = fars_by_scikit_learn(x, labels, fitted, 3)
            for source in set(range(6)) - {target}:
                train, test = (
                    (d.part == part) & (d.form == source),
                    (d.part != part) & (d.form == target),
                )
                right += list(accuracy(z, labels, train, test))
    distances, different = [], []
    for i, j in zip(*np.triu_indices(len(x), 1), strict=True):
        if d.part[i] != d.part[j] and d.form[i] != d.form[j]:
            fits = [features[3 - d.part[i] - d.part[j], d.form[own]] for own in (i, j)]
            distances.append(np.mean([cosine(z[i], z[j]) for z in fits]))
            different.append(labels[i] != labels[j])
    return {"concept_rsa": spearmanr(distances, different).statistic, "probe": np.mean(right)}


@pytest.mark.parametrize("hide_form", [False, True])
def test_held_out_scores_and_their_null_equal_a_plain_refit(hide_form):
    x = World("planted", 0, design=SMALL).activations[:, 0]
    views = controlled_subspaces.fars_views(
        x[:, None], SMALL, fixed_choices(SMALL, hide_form=hide_form)
    )
    scores = fold_scores.score_views(SMALL, views, SETTINGS)
    observed = {metric: score.values.mean() for metric, score in scores.items()}
    assert observed == pytest.approx(refitted_by_plain_loops(x, SMALL.concept, hide_form))
    (order,) = shuffles(np.arange(18) % 3, 1, np.random.default_rng(SETTINGS.seed))
    first_draw = {metric: score.null[0] for metric, score in scores.items()}
    assert first_draw == pytest.approx(
        refitted_by_plain_loops(x, order[SMALL.block] // 3, hide_form)
    )


def fixed_choices(design, *, hide_form=True, k=3):
    return dict.fromkeys(folds(design, hide_form=hide_form), Choice(0, k, 0))


def test_each_hidden_form_and_each_pair_of_forms_match_a_plain_loop():
    d, x = SMALL, World("prose", 0, design=SMALL).activations
    found = form_by_form.hidden_forms(
        Features.of(x), d, fixed_choices(d), SETTINGS, "trained"
    ).tables
    hidden, rows = d.forms.index("zh"), []
    for i in d.rows_of("zh"):
        for j in np.flatnonzero((d.form != hidden) & (d.part != d.part[i])):
            fitted = (d.part == 3 - d.part[i] - d.part[j]) & (d.form != hidden)
            if j % 6 == 0:  # the fit changes only with the instance
                z = fars_by_scikit_learn(x[:, 0], d.concept, fitted, 3)
            rows.append((cosine(z[i], z[j]), d.concept[i] != d.concept[j], d.form[j]))
    distance, differ, other = np.array(rows).T
    by_form = where(found["hidden_forms"], form="zh")["value"].item()
    assert by_form == pytest.approx(spearmanr(distance, differ).statistic)
    french = other == d.forms.index("fr")
    by_pair = where(found["form_pairs"], form="zh", other_form="fr")["value"].item()
    assert by_pair == pytest.approx(spearmanr(distance[french], differ[french]).statistic)


def test_the_fall_in_form_rsa_is_that_of_the_held_out_distances():
    d, x = SMALL, World("planted", 0, design=SMALL).activations
    choices = fixed_choices(d, hide_form=False)
    full, fars = (
        fold_scores.form_rsa(d, fold_scores.held_out_rdm(d, views(x, d, choices))).rho
        for views in (controlled_subspaces.centred_views, controlled_subspaces.fars_views)
    )
    evidence = form_by_form.form_suppression(Features.of(x), d, choices, SETTINGS).evidence
    assert evidence["form_drop"].estimate == pytest.approx(full - fars)


def test_centring_alone_is_no_gain():
    x = World("weak", 0, design=SMALL).activations
    plain, shifted = (
        controlled_subspaces.nested(Features.of(x[:, :1] + offset), SMALL, SETTINGS, "m").evidence
        for offset in (0, 50 * np.eye(48)[0])
    )
    name = "m/centred_concept_rsa"
    assert plain[name].estimate == pytest.approx(shifted[name].estimate)


def test_left_out_concepts_are_scored_in_a_subspace_that_has_not_seen_their_form():
    d, x = FULL_DESIGN, World("planted", 0).activations
    is_left, changed = d.concept < 9, x.copy()
    changed[~is_left & (d.form == 0)] *= -1
    before, after = (
        unseen_concepts._views(y, d, is_left, fixed_choices(d), {0: y[:, 0, :5]})["fars"]
        for y in (x, changed)
    )
    for fold, first in before.items():
        assert np.allclose(first, after[fold]) == (fold.hidden_form == 0)


def test_the_peak_is_found_only_in_the_middle():
    noise, planted = World("noise", 0).activations, World("weak", 0).activations[:, 0]
    for layer, expected in ((1, [True, True]), (2, [False, False])):
        x = noise.copy()
        x[:, layer] = planted
        evidence = full_space.middle_peak(x, FULL_DESIGN).evidence
        leads = [evidence[f"middle_over_{side}"].estimate > 0.03 for side in ("early", "late")]
        assert leads == expected


def test_cka_converges_only_if_every_kind_of_form_holds_the_concept():
    spread = {
        name: full_space.cka_convergence(World(name, 0).activations, FULL_DESIGN).evidence
        for name in ("planted", "prose")
    }
    assert spread["planted"]["cka_spread"].estimate < 0.1
    assert spread["prose"]["cka_spread"].estimate > 0.4


def test_the_two_readings_of_an_agnostic_neuron():
    x = np.random.default_rng(0).normal(size=(324, 2, 10)) + 5 * FULL_DESIGN.form[:, None, None]
    x[:, 0, :2] = (
        9 * np.where(FULL_DESIGN.concept % 2, 1, -1)[:, None] + FULL_DESIGN.form[:, None] / 9
    )
    x[:, 1, :2] = 9 + FULL_DESIGN.form[:, None]
    table = full_space.agnostic_neurons(x, FULL_DESIGN, "trained").tables["neurons"]
    assert table["agnostic_share"].tolist() == [0.2, 0]
    assert table["agnostic_share_of_means"].tolist() == [0, 0.2]


def test_a_model_beside_a_copy_of_itself_is_at_its_ceiling():
    x = World("weak", 0, design=SMALL).activations
    views = controlled_subspaces.fars_views(x, SMALL, fixed_choices(SMALL))
    side = alignment.Side(x[:, 0], {"trained": views})
    table = alignment.align(side, side, SMALL, SETTINGS).tables["alignment"]
    np.testing.assert_allclose(table["value"], table["ceiling"])
    assert where(table, protocol="held_out", metric="cca")["ceiling"].item() < 0.7


def test_shared_wording_survives_new_instances_but_not_a_new_form():
    x = World("wording", 0).activations[:, :1]
    table = where(
        controlled_subspaces.by_layer(Features.of(x), FULL_DESIGN, SETTINGS), space="fars"
    ).set_index("metric")
    assert table.loc["concept_rsa", "value"] > 0.1
    assert abs(table.loc["new_form_concept_rsa", "value"]) < 0.05


def test_a_fold_chooses_the_planted_layer_and_rank_from_its_own_rows():
    x = World("noise", 0).activations
    x[:, 2] = World("planted", 0).activations[:, 1]
    fold = next(folds(FULL_DESIGN, hide_form=True))
    fitted = fold.fitted(FULL_DESIGN)
    assert not (fitted & fold.scored(FULL_DESIGN)).any()
    x[~fitted] = 100 * World("noise", 1).activations[~fitted]
    choice = choose_in_folds(x, FULL_DESIGN, hide_form=True)[fold]
    assert (choice.layer, choice.full_layer) == (2, 2)
    assert choice.k >= 4


def test_a_fold_chooses_in_its_parts_row_space_as_in_all_the_dimensions():
    rng, d = np.random.default_rng(0), SMALL
    x = rng.normal(size=(len(d.concept), 4, 240)) + rng.normal(0, 0.2, (6, 4, 240))[d.concept]
    for fold, choice in choose_in_folds(x, d, hide_form=True).items():
        rows = fold.fitted(d)
        assert choice == choose(x[rows], d.concept[rows], d.form[rows])


def test_cross_instance_cka_matches_a_plain_loop():
    d, x = FULL_DESIGN, World("planted", 0).activations[:, :1]
    pairs = ["en zh", "en fr", "zh fr", "en code", "en math", "code math"]
    pairs += ["en structured", "code structured", "math structured"]
    expected = [
        stats.cka(x[d.rows_of(s)[part::3], 0], x[d.rows_of(t)[(part - 1) % 3 :: 3], 0])
        for s, t in map(str.split, pairs)
        for part in range(3)
    ]
    assert full_space.cross_instance_cka(x, d).estimate == pytest.approx(np.mean(expected))


def test_surface_features_of_a_known_sequence():
    row = full_space.surface_features([[5, 5, 7, 7]]).iloc[0]
    assert row.tolist() == pytest.approx([4, np.log(2), 0.5])


@pytest.mark.parametrize("weakest", [1, 1e-7])
def test_the_row_space_keeps_every_length_and_angle(weakest):
    x = np.random.default_rng(0).normal(size=(12, 3, 40))
    x[5], x[7], x[:, 2] = x[4], x[6] + weakest * x[7], x[0, 2]  # a copy, a near one, a constant
    rotated = Features.of(x).rotated
    assert rotated.shape == (12, 3, 12)
    assert (rotated[5] == rotated[4]).all() and (rotated[:, 2] == rotated[0, 2]).all()
    for layer in range(3):
        found, plain = rotated[:, layer], x[:, layer]
        np.testing.assert_allclose(found @ found.T, plain @ plain.T, atol=1e-10)
        np.testing.assert_allclose(pdist(found), pdist(plain), rtol=1e-6)


def test_the_row_space_and_two_workers_give_the_tables_of_a_plain_run(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(SMALL.concept), 2, 240)) + rng.normal(size=(6, 2, 240))[SMALL.concept]

    def tables(features):
        found = paper_subspaces.paper_subspaces(features, SMALL, SETTINGS).tables
        models = dict.fromkeys(("trained", "untrained"), features)
        found |= analysis.controlled_evidence(models, SMALL, SETTINGS).tables
        return found

    plain = tables(Features(x, x))
    monkeypatch.setattr(workers, "cores", lambda: 2)
    with workers.workers(bytes_each=0):
        with workers.starting_workers(os.getpid):
            pass
        assert os.getpid() not in workers.each(os.getpid, [(), ()])
        features = Features.of(x)
        fast = tables(features)
    assert features.rotated.shape[2] == len(x) and plain
    for name, table in plain.items():
        pd.testing.assert_frame_equal(fast[name], table, atol=1e-8)
