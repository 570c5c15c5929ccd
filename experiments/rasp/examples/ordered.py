"""An intermediate that is a number or a circle, as one of the engine's ordered variables."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from experiments.method.examples import FIT, LONGER, NO_SPLIT, Codes, Rows
from experiments.rasp.examples.sample import Sample
from jax_rasp.language.program import BOS, EOS, NULL
from jax_rasp.tasks.labels import Tokens, baseline_guesses, baseline_means
from stats.errors import InputError
from stats.lookup import lookup
from stats.naming import Declared
from stats.variables import ORDERED, levels


def _markers(name: str, tokens: Tokens) -> list[int]:
    """BOS and EOS are −1 and −2, which a signed number takes too. Such a number has other negative
    values, or is −1 where the text's layout does not say so."""
    values = tokens.labels[name]
    is_bos = values == BOS
    bos_has_a_place = any((lookup(at, is_bos, at) == is_bos).all() for at in tokens.keys.values())
    if bos_has_a_place and np.isin(values[values < 0], (BOS, EOS, NULL)).all():
        return [BOS, EOS, NULL]
    return [] if np.isin((NULL - 1, NULL + 1), values).all() else [NULL]


def as_numbers(
    name: str, kind: Declared, tokens: Tokens
) -> tuple[Tokens, Bool[np.ndarray, " token"]]:
    """The tokens, with a circle's values taken round to its period, and which hold no marker."""
    values = tokens.labels[name]
    is_number = ~np.isin(values, _markers(name, tokens))
    numbers = values % kind.period if kind.period else values
    return replace(tokens, labels=tokens.labels | {name: numbers}), is_number


def require_enough_values(name: str, kind: Declared, numbers: Codes) -> None:
    count, fewest = len(np.unique(numbers)), ORDERED[kind.name].FEWEST_VALUES
    if count < fewest:
        raise InputError(
            f"The intermediate {name!r} takes {count} different values where it is studied, apart "
            f"from any markers. A {kind.name} needs {fewest}, so that some can be held out. Vary "
            "the inputs more, or leave out its kind."
        )


def with_kind(
    sample: Sample,
    name: str,
    kind: Declared,
    every: Tokens,
    splits: Codes,
    kept: Rows,
    donors: Callable[..., Rows],
) -> Sample:
    """`sample` has the `kept` ones of `every` token, and `splits` has the split of each token.
    `donors` says whose labels the rows of the fit get under a shuffle."""
    every, is_number = as_numbers(name, kind, every)
    numbers, is_short = every.labels[name], is_number & (splits != LONGER)
    is_known, is_marker = is_number & (splits == FIT), ~is_number[kept]
    fitted = numbers[kept[is_known[kept]]]
    require_enough_values(name, kind, fitted)
    codes, values = levels(numbers[is_short])
    # A longer sequence may have new values, which differ from their labels' by `rounding`.
    labels = values.searchsorted(numbers).clip(max=len(values) - 1)
    labels[is_short] = codes
    labels[~is_number] = np.random.default_rng(sample.seed).choice(codes, (~is_number).sum())
    variable = ORDERED[kind.name](values, kind.period).smooth_over(len(np.unique(fitted)))
    known, tokens = every.take(is_known), every.take(kept)
    return replace(
        sample,
        labels=labels[kept],
        splits=np.where(is_marker, NO_SPLIT, sample.splits),
        variable=variable,
        rounding=(numbers - values[labels])[kept],
        guesses=baseline_guesses(name, known, tokens),
        estimates=baseline_means(variable.targets_of(numbers[is_known]), known, tokens),
        shuffled=lambda *shuffle: labels[donors(*shuffle)],
        marker_rows=np.flatnonzero(is_marker & (sample.splits == FIT)).tolist(),
    )
