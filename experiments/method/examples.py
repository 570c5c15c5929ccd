"""Labelled inputs, as the method takes them. They know nothing of where they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.method.model import Model
from stats.edits import Site
from stats.inputs import Inputs, Scores

Column = Int[np.ndarray, " example"]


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
    units: Column
    """Examples of one unit stay on one side of every split, and are resampled together."""
    longer: Bool[np.ndarray, " example"]
    """Those from longer texts than any in the fit. They are scored apart."""
    guesses: Mapping[str, Mapping[str, Column]]
    """For scored examples, by variable: what `majority` and any lookups guess without a model."""

    def activations(
        self, model: Model, sites: Sequence[Site]
    ) -> Float[np.ndarray, "example site width"]:
        found = model.read(self.inputs, sites)
        return np.stack([found[site][self.marks] for site in sites], axis=1)


@dataclass(frozen=True)
class Trials:
    """Texts on which the model's whole answer is scored."""

    inputs: Inputs
    lengths: Int[np.ndarray, " text"]
    """Every length weighs the same in a mean."""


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
