"""Patch in another concept, and ask whether the model applies it to the target's own instance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

import stats
from experiments.console import progress
from experiments.fars.causal.answers import Questions
from experiments.fars.causal.donors import Rows, donor_rows
from experiments.fars.causal.patch import as_large_as, in_subspace, strict_patch
from experiments.fars.design import Activations, Design, DesignError
from experiments.fars.settings import Settings
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site

METHODS = ("fars", "equal_norm", "third", "same", "full")

_TARGETS_A_PIECE = 32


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
    lenders = partial(donor_rows, design, source, target, seed, strict=True)
    rng, sources = np.random.default_rng([seed, 1]), design.rows_of(source)
    for row, donor, same in zip(
        design.rows_of(target), lenders(donor="other"), lenders(donor="same"), strict=True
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


def _patched(
    activations: Activations, design: Design, trials: pd.DataFrame, layer: int, settings: Settings
) -> Float[np.ndarray, "method target width"]:
    x, targets = activations[:, layer].astype(np.float64), trials["target"].to_numpy()
    fars = strict_patch(x, design, targets, settings.k)
    rng = np.random.default_rng([settings.seed, layer])
    random = stats.random_basis(min(design.rank(settings.k), x.shape[1]), x.shape[1], seed=rng)
    vectors = {
        "fars": fars(x[targets], x[trials["donor"]]),
        "equal_norm": as_large_as(fars, in_subspace(random))(x[targets], x[trials["donor"]]),
        "third": fars(x[targets], x[trials["third"]]),
        "same": fars(x[targets], x[trials["same"]]),
        "full": x[trials["donor"]],
    }
    return np.stack([vectors[method] for method in METHODS]).astype(np.float32)


def _probabilities(
    model: HookedModel,
    questions: Questions,
    rows: Rows,
    answers: Sequence[str],
    layers: Sequence[int],
    vectors: Float[np.ndarray, "layer method target width"],
) -> Float[np.ndarray, "target variant"]:
    """Of each whole answer: without a patch, and then by layer and method."""
    tokens = [questions.tokens(row, answer) for row, answer in zip(rows, answers, strict=True)]
    inputs = questions.inputs(rows.tolist(), tokens)
    edits = [Edit(Site(model.depth - 1))]
    for layer, by_method in zip(layers, vectors, strict=True):
        edits += [Edit.swap(Site(layer), patched) for patched in by_method]
    scores = model.run(inputs, edits).log_probability
    return np.exp(np.add.reduceat(scores, inputs.answer_starts[:-1], axis=1)).T


def patch_answers(
    model: HookedModel,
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
    vectors = np.stack([_patched(activations, design, trials, at, settings) for at in layers])

    def measure(chosen: slice) -> Piece:
        some = trials[chosen]
        scored = partial(_probabilities, model, questions, some["target"].to_numpy())
        return {
            "wanted": scored(some["wanted"], layers, vectors[:, :, chosen]),
            "donors": scored(some["donors_answer"], layers, vectors[:, :1, chosen]),
        }

    pieces = []
    with progress("Targets", len(trials)) as advance:
        for start in range(0, len(trials), _TARGETS_A_PIECE):
            chosen = slice(start, start + _TARGETS_A_PIECE)
            pieces.append(keep(start, partial(measure, chosen)))
            advance(len(trials[chosen]))

    labels = pd.DataFrame(design.stimuli)
    each_target = labels.loc[trials["target"], ["concept", "instance"]].assign(
        donor_concept=labels["concept"].to_numpy()[trials["donor"]],
        donor_instance=labels["instance"].to_numpy()[trials["donor"]],
    )
    tables = []
    for name, methods, answers in (
        ("wanted", METHODS, trials["wanted"]),
        ("donors", ["donors_answer"], trials["donors_answer"]),
    ):
        found = np.concatenate([piece[name] for piece in pieces])
        variants = pd.MultiIndex.from_product([layers, methods], names=["layer", "method"])
        table = each_target.assign(answer=answers.to_numpy(), unpatched=found[:, 0])
        table = table.merge(variants.to_frame(index=False), how="cross")
        tables.append(table.assign(probability=found[:, 1:].ravel()))
    source, target = design.split_pair(pair)
    return pd.concat(tables, ignore_index=True).assign(pair=pair, source=source, target=target)
