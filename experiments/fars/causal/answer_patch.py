"""Patch in another concept, and ask whether the model applies it to the target's own instance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from experiments.fars.causal.answers import Questions
from experiments.fars.causal.donors import Rows, donor_rows
from experiments.fars.causal.effects import in_pieces
from experiments.fars.causal.patch import Method
from experiments.fars.causal.subspaces import strict_bases
from experiments.fars.design import Activations, Design, DesignError
from experiments.fars.settings import Settings
from experiments.method.controls import random_bases
from experiments.method.intervene import log_probability
from experiments.method.model import Model
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from stats.checks import Matrix
from stats.edits import CLEAN, Intervention, Site, at_marks


@dataclass(frozen=True)
class Trial:
    """Rows of the design, and answers. All donors are in the part after the target's."""

    target: int
    donor: int
    third: int
    """A donor of neither the target's concept nor the donor's."""
    same: int
    """A donor of the target's concept."""
    wanted: str
    """The answer to the donor's concept in the target's instance and form."""
    donors_answer: str


def _can_tell_apart(first: str, second: str) -> bool:
    """The probability of "2" includes that of "24"."""
    first, second = first.strip(), second.strip()
    return not (first.startswith(second) or second.startswith(first))


def _trials(design: Design, pair: str, seed: int) -> Iterator[Trial]:
    source, target = design.split_pair(pair)
    answers = {stimulus.cell: answer for stimulus, answer in design.answers.items()}
    donors_of = partial(donor_rows, design, source, target, seed, strict=True)
    rng, sources = np.random.default_rng([seed, 1]), design.rows_of(source)
    for row, donor, same in zip(
        design.rows_of(target), donors_of(donor="other"), donors_of(donor="same"), strict=True
    ):
        if min(donor, same) < 0:
            continue
        asked, lent = design.stimuli[row], design.stimuli[donor]
        wanted = answers.get((lent.concept, asked.instance, target), "")
        # Neither leaving the output alone nor copying the donor's may count as a success.
        rivals = answers.get(asked.cell, ""), answers.get(lent.cell, "")
        is_third = ~np.isin(design.concept[sources], design.concept[[row, donor]])
        thirds = sources[is_third & (design.part[sources] == design.part[donor])]
        if len(thirds) and all(_can_tell_apart(wanted, rival) for rival in rivals):
            yield Trial(row, donor, rng.choice(thirds), same, wanted, rivals[1])


def _patches(
    x: Matrix, design: Design, trials: pd.DataFrame, layer: int, settings: Settings
) -> dict[str, Intervention]:
    """By method, at one layer."""
    targets, width = trials["target"].to_numpy(), x.shape[1]
    fars = Method("fars", strict_bases(x, design, targets, settings.k))
    (random,) = random_bases(min(design.rank(settings.k), width), width, 1, [settings.seed, layer])
    methods = {
        "fars": (fars, "donor"),
        "equal_norm": (replace(fars, along=random), "donor"),
        "third": (fars, "third"),
        "same": (fars, "same"),
        "full": (Method("full"), "donor"),
    }
    return {
        name: method.patch(Site(layer), x, design, targets, x[trials[donor]])
        for name, (method, donor) in methods.items()
    }


def patch_answers(
    model: Model,
    questions: Questions,
    activations: Activations,
    pair: str,
    layers: Sequence[int],
    settings: Settings,
    keep: Keep = keep_nothing,
) -> pd.DataFrame:
    """A row for each target, layer and method. `activations` are at the end of each question."""
    design = questions.design
    trials = pd.DataFrame(_trials(design, pair, settings.seed))
    if trials.empty:
        raise DesignError(
            f"No patch of {pair} can be scored on its answer. That needs three concepts that "
            "share their instance labels, and answers that differ by concept and by instance."
        )
    wanted = {
        (layer, method): patch
        for layer in layers
        for method, patch in _patches(
            activations[:, layer], design, trials, layer, settings
        ).items()
    }
    # By the column of the answer that is scored.
    patches = {
        "wanted": wanted,
        "donors_answer": {(layer, "donors_answer"): wanted[layer, "fars"] for layer in layers},
    }

    def measure(chosen: Rows) -> Piece:
        """The probabilities of whole answers: without a patch, and then with each."""
        piece, rows = {}, trials["target"].iloc[chosen].tolist()
        for answer, own in patches.items():
            tokens = list(map(questions.tokens, rows, trials[answer].iloc[chosen]))
            each = [CLEAN, *(at_marks(patch, chosen) for patch in own.values())]
            piece[answer] = np.exp(log_probability(questions.inputs(rows, tokens))(model, each)).T
        return piece

    pieces = in_pieces(np.arange(len(trials)), measure, keep)
    labels = pd.DataFrame(design.stimuli)
    each_target = labels.loc[trials["target"], ["concept", "instance"]].assign(
        donor_concept=labels["concept"].to_numpy()[trials["donor"]],
        donor_instance=labels["instance"].to_numpy()[trials["donor"]],
    )
    tables = []
    for answer, own in patches.items():
        found = np.concatenate([piece[answer] for piece in pieces])
        table = each_target.assign(answer=trials[answer].to_numpy(), unpatched=found[:, 0])
        table = table.merge(pd.DataFrame(list(own), columns=["layer", "method"]), how="cross")
        tables.append(table.assign(probability=found[:, 1:].ravel()))
    source, target = design.split_pair(pair)
    return pd.concat(tables, ignore_index=True).assign(pair=pair, source=source, target=target)
