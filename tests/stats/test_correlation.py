import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

import stats
from stats.geometry.correlation import SortedRDM

seeds = st.integers(0, 10_000)


def spearman(rdm, model, mask=None):
    pairs = np.triu(np.ones(rdm.shape, bool) if mask is None else mask, k=1)
    return spearmanr(rdm[pairs], model[pairs]).statistic


@pytest.mark.parametrize("metric", ["cosine", "correlation", "euclidean"])
@given(seed=seeds)
def test_rdm_matches_scipy(metric, seed):
    x = np.random.default_rng(seed).normal(size=(9, 2, 5))
    expected = [squareform(pdist(x[:, layer], metric)) for layer in range(2)]
    np.testing.assert_allclose(stats.rdm(x, metric), expected, atol=1e-9)
    np.testing.assert_allclose(stats.rdm(x[:, 0], metric), expected[0], atol=1e-9)


def test_half_precision_input_is_accumulated_in_float64():
    x = (np.random.default_rng(0).normal(size=(6, 4000)) * 3000).astype(np.float16)
    np.testing.assert_allclose(
        stats.rdm(x), squareform(pdist(x.astype(float), "cosine")), atol=1e-9
    )
    assert stats.cka(x, x) == pytest.approx(1)


@given(seed=seeds)
def test_rho_matches_scipy_with_ties_and_masks(seed):
    rng = np.random.default_rng(seed)
    rdm, model = (squareform(rng.integers(1, 5, size=66).astype(float)) for _ in range(2))
    mask = squareform(rng.random(66) < 0.7)
    assert stats.rsa(rdm, model, permutations=0).rho == pytest.approx(spearman(rdm, model))
    masked = stats.rsa(rdm, model, mask=mask, permutations=0)
    assert masked.rho == pytest.approx(spearman(rdm, model, mask))


@pytest.mark.parametrize("rows", [3, 4, 7])
def test_square_condensed_and_stacked_inputs_agree(rows):
    rng = np.random.default_rng(0)
    condensed, model = (
        rng.random((rows, rows * (rows - 1) // 2)),
        rng.random(rows * (rows - 1) // 2),
    )
    stack = stats.rsa(condensed, model, permutations=50)
    squares = stats.rsa(
        [squareform(layer) for layer in condensed], squareform(model), permutations=50
    )
    np.testing.assert_array_equal(stack.null, squares.null)
    for layer, rdm in enumerate(condensed):
        for one in (stats.rsa(form, model, permutations=50) for form in (rdm, squareform(rdm))):
            assert (one.rho, one.p) == pytest.approx((stack.rho[layer], stack.p[layer]))


def every_order(blocks, strata):
    """By brute force: each way to move whole blocks onto others of the same stratum."""
    groups = [np.flatnonzero(blocks == block) for block in np.unique(blocks)]
    for moved in itertools.permutations(groups):
        order = np.empty(len(blocks), int)
        order[np.concatenate(groups)] = np.concatenate(moved)
        if (strata[order] == strata).all():
            yield order


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    ("blocks", "strata"),
    [
        ([0, 1, 2, 3, 4], [0] * 5),
        ([0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 0, 1]),
        ([0, 1, 2, 3, 0, 1, 2, 3], [0] * 8),
        ([0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 0, 0, 1, 1, 1, 1]),
    ],
)
def test_null_is_that_of_a_plain_loop_over_every_permutation(blocks, strata, labelled, masked):
    blocks, strata, rng = np.array(blocks), np.array(strata), np.random.default_rng(1)
    rdm = stats.rdm(rng.normal(size=(len(blocks), 4)))
    model = stats.label_rdm(blocks % 3 == 0) if labelled else stats.rdm(rng.normal(size=rdm.shape))
    mask = squareform(np.arange(len(squareform(rdm))) % 4 != 1) if masked else None
    exact = np.array(
        [spearman(rdm, model[np.ix_(o, o)], mask) for o in every_order(blocks, strata)]
    )
    result = stats.rsa(rdm, model, permutations=3000, blocks=blocks, strata=strata, mask=mask)
    np.testing.assert_allclose(np.unique(result.null.round(9)), np.unique(exact.round(9)))
    assert result.p == pytest.approx(np.mean(exact >= result.rho - 1e-9), abs=0.03)


def test_blocks_of_unequal_size_swap_their_labels():
    blocks, labels = np.array([0, 0, 0, 1, 2, 2, 3]), np.array([0, 0, 1, 1])
    rdm = stats.rdm(np.random.default_rng(0).normal(size=(7, 4)))
    exact = [
        spearman(rdm, stats.label_rdm(np.array(order)[blocks]))
        for order in itertools.permutations(labels)
    ]
    result = stats.rsa(rdm, stats.label_rdm(labels[blocks]), blocks=blocks)
    np.testing.assert_allclose(np.unique(result.null.round(9)), np.unique(np.round(exact, 9)))


def test_p_is_never_zero_and_ties_count():
    model = stats.label_rdm(np.repeat(range(6), 5))
    assert stats.rsa(model, model, permutations=99).p == 1 / 100
    # Moving whole labels leaves the model as it is, so every permutation ties.
    assert stats.rsa(model, model, permutations=99, blocks=np.repeat(range(6), 5)).p == 1


def test_ceiling_is_reached_by_perfect_untied_distances():
    rng, concept = np.random.default_rng(0), np.repeat(range(18), 18)
    model = stats.label_rdm(concept)
    result = stats.rsa(squareform(model) + rng.random(52326) / 2, model, permutations=0)
    share = 17 / 323
    assert result.ceiling == pytest.approx(np.sqrt(3 * share * (1 - share)), abs=1e-6)
    assert result.rho == pytest.approx(result.ceiling)


def test_an_instance_effect_fools_free_permutation_but_not_blocks():
    item = np.repeat(range(18), 4)
    model, free, blocked = stats.label_rdm(item // 3), [], []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rdm = stats.rdm(rng.normal(size=(18, 16))[item] + rng.normal(size=(72, 16)))
        free.append(stats.rsa(rdm, model, permutations=99).p <= 0.05)
        blocked.append(stats.rsa(rdm, model, permutations=99, blocks=item).p <= 0.05)
    assert sum(free) > 50
    assert sum(blocked) <= 7  # Binomial(60, 0.05) stays within this 99% of the time


def test_the_maximum_statistic_allows_for_choosing_the_best_layer():
    model, naive, corrected = stats.label_rdm(np.repeat(range(4), 4)), [], []
    for seed in range(100):
        rdms = stats.rdm(np.random.default_rng(seed).normal(size=(16, 20, 8)))
        result = stats.rsa(rdms, model, permutations=99)
        naive.append(result.p.min() <= 0.05)
        corrected.append(result.p_max.min() <= 0.05)
    assert sum(naive) > 40
    assert sum(corrected) <= 11


def test_bad_input_is_refused_by_row_or_layer():
    x = np.random.default_rng(0).normal(size=(6, 3, 4))
    rdms, model = stats.rdm(x), stats.label_rdm([0, 0, 1, 1, 2, 2])
    x[4, 1] = 0
    with pytest.raises(ValueError, match="Row 4 of layer 1"):
        stats.rdm(x)
    x[2, 2, 0] = np.nan
    with pytest.raises(ValueError, match="row 2, layer 2"):
        stats.rdm(x)
    with pytest.raises(ValueError, match="model covers 5 rows"):
        stats.rsa(rdms, model[:5, :5])
    with pytest.raises(ValueError, match="symmetric"):
        stats.rsa(np.triu(rdms[0]), model)
    with pytest.raises(ValueError, match="one entry for each of 6 rows"):
        stats.rsa(rdms, model, blocks=[0, 1])
    rdms[1] = 1 - np.eye(6)
    with pytest.raises(ValueError, match="Layer 1 of rdm is constant"):
        stats.rsa(rdms, model)
    rdms[0, 1, 2] = np.nan
    with pytest.raises(ValueError, match="layer 0 of rdm is not finite"):
        stats.rsa(rdms, model)


def test_identical_rows_cannot_score_by_rounding_error():
    x = np.tile(np.random.default_rng(0).normal(size=50), (8, 1)) * np.arange(1, 9)[:, None]
    with pytest.raises(ValueError, match="constant"):
        stats.rsa(stats.rdm(x), stats.label_rdm([0, 0, 0, 0, 1, 1, 1, 1]))


@pytest.mark.parametrize("decimals", [0, 1, 12])
def test_a_sorted_rdm_matches_scipy_with_any_number_of_ties(decimals):
    rng = np.random.default_rng(0)
    rdm, labels = stats.rdm(rng.normal(size=(30, 4))).round(decimals), rng.integers(4, size=30)
    pairs = np.triu(rng.random((30, 30)) < 0.7, k=1)
    expected = spearmanr(rdm[pairs], stats.label_rdm(labels)[pairs]).statistic
    assert SortedRDM(rdm, pairs).rho(labels).rho == pytest.approx(expected)
    with pytest.raises(stats.InputError, match="model is constant"):
        SortedRDM(rdm, pairs).rho(np.arange(30))
    with pytest.raises(stats.InputError, match="An RDM is constant"):
        SortedRDM(0 * rdm, pairs)
