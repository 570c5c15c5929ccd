"""Each argument of each public function is spoiled in turn, and must be refused."""

import inspect

import numpy as np
import pandas as pd
import pytest

import stats

X, Y = np.random.default_rng(0).normal(size=(2, 12, 3))
LABELS, FORMS = np.arange(12) % 3, np.arange(12) // 6
BASIS = np.eye(3)[:2]


def with_first(array, value):
    changed = np.array(array, dtype=type(value))
    changed.flat[0] = value
    return changed


def numbers(good):
    """A valid value, and then the invalid ones."""
    good = np.asarray(good, dtype=float)
    spoiled = [with_first(good, value) for value in (np.nan, np.inf, -np.inf, 1e200, 1j)]
    masked = np.ma.masked_array(good, with_first(np.zeros(good.shape), True))
    too_long = with_first(good, 2**60 + 1)
    return good, [*spoiled, masked, too_long, [], [[1.0, 2.0], [3.0]], "text", {"a": 1}]


def labels(good):
    missing = [[value, *good[1:].tolist()] for value in (None, np.nan, np.inf, pd.NA, "0")]
    missing_text = [[value, *good[1:].astype(str).tolist()] for value in (None, np.nan)]
    in_pandas = pd.Series([None, *good[1:].astype(str)], dtype="string")
    unsortable = [object() for _ in good]
    return good, [*missing, *missing_text, in_pandas, unsortable, X[:, 0], good[:, None], [], 3]


def also(argument, *more):
    return argument[0], [*argument[1], *more]


def row_labels(good):
    return also(labels(good), good[1:])


def count(good):
    return good, [good + 0.5, float(good), -1, True, np.True_, np.nan, "2", [good]]


def number(good, *outside):
    return good, [*outside, np.nan, np.inf, "0.5", None, True, [good, good]]


SEED = 0, [-1, 0.5, "0"]
ROWS = also(numbers(X), X[0], X[:0], None)
VARYING_ROWS = also(ROWS, np.full_like(X, 0.1))
VECTORS = also(numbers(X), X[:, :1], X[:, :2], 1.0, None)
TOWARD = also(numbers(Y), Y[:, :1], Y[:5], np.nan, None)
ORTHONORMAL = also(numbers(BASIS), 2 * BASIS, BASIS[[0, 0]], np.eye(4)[:2], BASIS[0])
RDM = stats.rdm(X)
MASK = 1 - np.eye(12)

CALLS = {
    stats.rdm: {"x": also(ROWS, 0 * X), "metric": ("cosine", ["cityblock", None])},
    stats.label_rdm: {"labels": labels(LABELS)},
    stats.rsa: {
        "rdm": also(numbers(RDM), RDM[1:, 1:], MASK, np.triu(RDM), 1.0),
        "model": also(numbers(stats.label_rdm(LABELS)), MASK, np.ones(5)),
        "permutations": also(count(5), 10**12),
        "blocks": row_labels(np.arange(12)),
        "strata": row_labels(FORMS),
        "mask": also(numbers(MASK), 0 * MASK, MASK / 2, MASK[1:, 1:]),
        "seed": SEED,
    },
    stats.fdr: {"p": also(numbers([0.1, 0.2]), [-0.1], [1.1], [0.1, None])},
    stats.bootstrap_ci: {
        "values": also(numbers(X[:, 0]), X),
        "groups": also(row_labels(LABELS), 0 * LABELS),
        "resamples": also(count(5), 0, 10**12),
        "confidence": number(0.9, 0, 1, 95),
        "seed": SEED,
    },
    stats.cka: {"x": VARYING_ROWS, "y": also(VARYING_ROWS, Y[1:]), "debiased": (True, [])},
    stats.cca: {"x": VARYING_ROWS, "y": also(VARYING_ROWS, Y[1:], np.tile(Y, 3))},
    stats.pca: {"x": also(VARYING_ROWS, X[:1]), "k": also(count(2), 0, 4)},
    stats.centroid_pca: {
        "x": VARYING_ROWS,
        "labels": also(row_labels(LABELS), 0 * LABELS),
        "k": also(count(1), 0, 3),
    },
    stats.random_basis: {"k": also(count(1), 0, 4), "width": also(count(3), 0), "seed": SEED},
    stats.patch: {"target": VECTORS, "source": TOWARD, "basis": ORTHONORMAL},
    stats.ablate: {"x": VECTORS, "basis": ORTHONORMAL, "mean": TOWARD},
    stats.leace: {"x": ROWS, "labels": also(row_labels(LABELS), np.arange(12))},
    stats.cross_form_probe: {
        "x": ROWS,
        "labels": also(row_labels(LABELS), 0 * LABELS, np.arange(12)),
        "forms": also(row_labels(FORMS), 0 * FORMS),
        "alpha": number(0.1, 0, -1, 1e-300, 1e300),
    },
    stats.format_entropy: {"x": ROWS, "forms": also(row_labels(FORMS), 0 * FORMS)},
    stats.agnostic_neurons: {"entropy": ROWS, "percentile": number(90, -1, 101)},
    stats.pca(X).project: {"x": VECTORS},
    stats.leace(X, LABELS).erase: {"x": VECTORS},
    stats.leace(X, LABELS).top: {"k": count(1)},
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_input_without_meaning_is_refused(function):
    arguments = CALLS[function]
    assert list(arguments) == list(inspect.signature(function).parameters)
    valid = {name: good for name, (good, _) in arguments.items()}
    function(**valid)
    for name, (_, spoiled) in arguments.items():
        for value in spoiled:
            with pytest.raises(stats.InputError):
                function(**valid | {name: value})
                pytest.fail(f"{name}={value!r} was taken")


def test_every_public_function_is_tried():
    assert {function.__name__ for function in CALLS} >= set(stats.__all__) - {"InputError"}


def test_a_refusal_names_the_place():
    with pytest.raises(stats.InputError, match="source is not finite at row 0, column 0"):
        stats.patch(X, with_first(Y, np.nan), BASIS)
    with pytest.raises(stats.InputError, match="labels has no value at row 2"):
        stats.label_rdm(["a", "b", np.nan])
    with pytest.raises(stats.InputError, match="real-valued"):
        stats.leace(X, X[:, 0].round(1))
