"""Labelled inputs, as the method takes them. They know nothing of where they came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from experiments.method.model import Model
from stats.edits import Site
from stats.inputs import Inputs, Scores
from stats.lookup import trivial_by

Column = Int[np.ndarray, " example"]

EVERYWHERE = "everywhere"


def all_correct(
    scores: Scores, owners: Int[np.ndarray, " answer"], count: int
) -> Bool[np.ndarray, "edit owner"]:
    """Whether all the answer tokens of each text or outcome are right. Greedy decoding would then
    write them, so one pass stands in for generation."""
    return np.stack([np.bincount(owners, ~right, count) == 0 for right in scores.correct])


@dataclass(frozen=True)
class Examples:
    """Marked positions, each with the value of one or more variables."""

    inputs: Inputs
    marks: Column
    """Which of the inputs' marks each example is."""
    labels: Mapping[str, Column]
    """By variable."""
    keys: Mapping[str, Column]
    """What else is known of each example without a model, such as its token."""
    positions: pd.DataFrame
    """Where each example lies in its text, in the columns by which accuracy is broken down."""
    units: Column
    """Examples of one unit stay on one side of every split, and are resampled together."""
    longer: Bool[np.ndarray, " example"]
    """Those from longer texts than any in the fit. They are scored apart."""
    guesses: Mapping[str, Mapping[str, Column]]
    """For scored examples, by variable: what `majority` and any lookups guess without a model."""


@dataclass(frozen=True)
class Sample:
    """The examples at one set of positions, for a fit and for its test."""

    place: str
    """The name of those positions."""
    fit: Examples
    test: Examples
    shuffled: Callable[[str, int], Column]
    """A variable's labels for the fit, under each numbered shuffle."""
    markers: Sequence[int]
    """The values, such as EOS, that mark a place in a sequence and are no item of it."""

    def is_trivial(self, name: str) -> bool:
        inside, labels = ~self.test.longer, self.test.labels[name]
        guesses = self.test.guesses[name]
        return bool(trivial_by({key: (guesses[key] == labels)[inside].mean() for key in guesses}))


class Read(NamedTuple):
    """A sample's activations."""

    fit: Float[np.ndarray, "fit_example layer width"]
    test: Float[np.ndarray, "test_example layer width"]


def read_samples(model: Model, samples: Sequence[Sample], layers: Sequence[int]) -> dict[str, Read]:
    """By place. Examples that share their inputs are read in one pass."""
    sites = [Site(layer) for layer in layers]
    read = cache(lambda inputs: model.read(inputs, sites))

    def activations(examples: Examples) -> Float[np.ndarray, "example layer width"]:
        return np.stack([read(examples.inputs)[site][examples.marks] for site in sites], axis=1)

    return {each.place: Read(activations(each.fit), activations(each.test)) for each in samples}


@dataclass(frozen=True)
class Trials:
    """Texts on which the model's whole answer is scored."""

    inputs: Mapping[str, Inputs]
    """The same texts, marked at each sample's place and `EVERYWHERE`."""
    lengths: Int[np.ndarray, " text"]


@dataclass(frozen=True)
class Pairs:
    """Counterfactuals: what the model should write on a base, given a source's variable.

    An *outcome* is one thing that it should write, which may take several tokens.
    """

    base: Inputs
    """Its marks are swapped, and its answers are the counterfactual ones."""
    source: Inputs
    """It has a mark for each of the base's."""
    wrong_source: Inputs
    """So has this. Swapping from it shows what damage alone scores."""
    outcomes: Int[np.ndarray, " answer"]
    changed: Bool[np.ndarray, " outcome"]
    """Those that the swap should change."""
    kept: Bool[np.ndarray, " outcome"]
    """Those that it should leave as they were. An outcome that is neither is not scored."""
    units: Int[np.ndarray, " outcome"]


PairSets = Mapping[str, Pairs]
"""One variable's pairs for `fit`, `validation` and `test`. It may also have `longer` ones, and
`single` ones that are swapped at one position."""
