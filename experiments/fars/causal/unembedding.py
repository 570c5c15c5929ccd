"""How much of the concept subspace is simply the logits of the tokens that come next."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.linalg import orth

from experiments.fars.causal.effects import Extraction
from experiments.fars.causal.subspaces import concept_basis
from experiments.fars.design import DesignError
from experiments.method.intervene import gradients
from stats.checks import Matrix, group_means
from stats.edits import Edit, Site
from stats.inputs import Inputs
from stats.subspace import Basis

_MOST_OF_THE_WIDTH = 1 / 8  # more tokens would span so much that any subspace overlaps them


def _next_tokens(extraction: Extraction) -> pd.Series:
    """Each text's likeliest. Its last activation fixes that, so one token of it is enough."""
    last = Site(extraction.activations.shape[1] - 1)
    rows, ends = list(extraction.prompts), [ids[-1:] for ids in extraction.prompts.values()]
    inputs = Inputs(ends, [[0]] * len(rows), [[0]] * len(rows))
    scores = extraction.model.run(inputs, [Edit.swap(last, extraction.activations[rows, -1])])
    return pd.Series(scores.likeliest[0], rows)


def unembedding_basis(extraction: Extraction) -> Basis:
    """Spans the directions, after the last block, that set the commonest next tokens against each
    other. They are gradients, and so include the gains of the final norm."""
    _, depth, width = extraction.activations.shape
    tokens = _next_tokens(extraction)
    commonest, *others = tokens.value_counts().index[: 1 + int(_MOST_OF_THE_WIDTH * width)]
    if not others:
        raise DesignError("the model would write the same token after every text")
    prompts = [extraction.prompts[(tokens == token).idxmax()] for token in others]
    answers, foils = [[token] for token in others], [[commonest]] * len(others)
    inputs = Inputs(prompts, [[len(ids) - 1] for ids in prompts], answers, foils=foils)
    (directions,) = gradients(extraction.model, inputs, [Site(depth - 1)]).values()
    return orth(directions.T.astype(np.float64)).T


def share_along(differences: Matrix, directions: Basis) -> float:
    return float(((differences @ directions.T) ** 2).sum() / (differences**2).sum())


def unembedding_overlap(extraction: Extraction, layers: Sequence[int], k: int) -> pd.DataFrame:
    """At each layer, the share of the centroids' variance in the subspace that lies along the
    unembedding, beside that of a random subspace."""
    design, unembedding, rows = extraction.design, unembedding_basis(extraction), []
    for layer in layers:
        x = extraction.activations[:, layer].astype(np.float64)
        basis, centroids = concept_basis(x, design, k), group_means(x, design.concept)
        inside = (centroids - centroids.mean(axis=0)) @ basis.T @ basis
        rows.append({"layer": layer, "share": share_along(inside, unembedding)})
    rank, width = unembedding.shape
    return pd.DataFrame(rows).assign(chance=rank / width, tokens=rank + 1)
