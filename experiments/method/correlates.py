"""Keep a variable's subspace apart from those of whatever changes together with it."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.linalg import lstsq

from experiments.method.examples import Column, Examples, Sample
from jax_rasp.probe import Activations
from stats.checks import encode, one_hot
from stats.lookup import lookup, trivial_by

_LEAST_ROWS_A_VALUE = 10


def _others(examples: Examples, name: str) -> dict[str, Column]:
    # Quoted, since a variable may have the name of a key.
    variables = {f'"{other}"': labels for other, labels in examples.labels.items() if other != name}
    return variables | {f"the {key.replace('_', ' ')}": at for key, at in examples.keys.items()}


def inseparable_from(sample: Sample, name: str) -> list[str]:
    """The variables and keys that each all but determine this one, so that they never disagree."""
    fit, test = sample.fit, sample.test

    def accuracy(guesses: Column) -> float:
        return float((guesses == test.labels[name])[~test.longer].mean())

    majority, new, found = accuracy(test.guesses[name]["majority"]), _others(test, name), []
    for other, known in _others(fit, name).items():
        guessed = accuracy(lookup(known, fit.labels[name], new[other]))
        if trivial_by({"majority": majority, "lookup": guessed}) == "lookup":
            found.append(other)
    return found


def decorrelated(
    x: Activations, labels: Column, others: Mapping[str, Column], seed: int
) -> Activations:
    """Activations as they would be if the `others` were independent of the labels.

    One regression on all of them tells their parts apart, by the rows in which they disagree. The
    others' part is then shuffled among the rows. Taking it out instead would hide its directions
    from an eraser, which would then be thrown off by them.
    """
    codes = [encode(column, len(x)) for column in others.values()]
    parts = [one_hot(each) for each in codes if 0 < each.max() < len(x) / _LEAST_ROWS_A_VALUE]
    if not parts:
        return x
    theirs, flat = np.hstack(parts), x.reshape(len(x), -1).astype(np.float64)
    design = np.hstack([theirs, one_hot(encode(labels, len(x)))])
    weights = lstsq(design - design.mean(axis=0), flat - flat.mean(axis=0), cond=1e-6)[0]
    their_part = theirs @ weights[: theirs.shape[1]]
    moved = flat - their_part + np.random.default_rng(seed).permutation(their_part)
    # In the activations' own type, whose rounding an eraser knows to leave alone.
    return moved.reshape(x.shape).astype(x.dtype)


def without_markers(labels: Column, markers: Sequence[int], seed: int) -> Column:
    """The labels, with the other values dealt at random to the rows that hold a marker. An eraser
    that is fitted to them leaves alone what tells a marker from the rest.

    A variable with fewer than two other values is a flag or a sign, and one that goes below the
    markers is a signed number. Both stay as they are.
    """
    is_marker = np.isin(labels, markers)
    if len(np.unique(labels[~is_marker])) < 2 or labels.min() < min(markers):
        return labels
    dealt = labels.copy()
    dealt[is_marker] = np.random.default_rng(seed).choice(labels[~is_marker], is_marker.sum())
    return dealt


def held_apart(x: Activations, sample: Sample, name: str, seed: int) -> Activations:
    """The fit's activations, with one variable independent of all that it can be told from."""
    tied = inseparable_from(sample, name)
    others = {key: column for key, column in _others(sample.fit, name).items() if key not in tied}
    return decorrelated(x, sample.fit.labels[name], others, seed)
