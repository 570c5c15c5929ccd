"""How much of the concept subspace is simply the logits of the tokens that come next."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.linalg import orth

from experiments.fars.causal.effects import Extraction
from experiments.fars.causal.subspaces import concept_basis
from experiments.fars.design import DesignError
from stats.checks import group_means
from stats.edits import Edit, Site
from stats.inputs import Inputs
from stats.subspace import Basis

_MOST_OF_THE_WIDTH = 1 / 8  # more tokens would span so much that any subspace overlaps them
_END = 4  # tokens: enough for the model to check its gradients through attention


def unembedding_basis(extraction: Extraction) -> Basis:
    """Spans the directions, after the last block, that set the commonest next tokens against each
    other. They are gradients, and so include the gains of the final norm."""
    _, depth, width = extraction.activations.shape
    # A text's last activation fixes its logits. With that put in, the text itself need not run.
    prompts = list(extraction.prompts.values())
    swap = Edit.swap(Site(depth - 1), extraction.activations[list(extraction.prompts), -1])
    inputs = Inputs.continuing([ids[-1:] for ids in prompts], [[0]] * len(prompts))
    tokens = pd.Series(extraction.model.run(inputs, [swap]).likeliest[0])
    commonest, *others = tokens.value_counts().index[: 1 + int(_MOST_OF_THE_WIDTH * width)]
    if not others:
        raise DesignError("the model would write the same token after every text")
    texts = np.array([(tokens == token).idxmax() for token in others])
    ends, answers = [prompts[text][-_END:] for text in texts], [[token] for token in others]
    inputs = replace(Inputs.continuing(ends, answers), foils=[[commonest]] * len(others))
    ((directions,),) = extraction.model.grad(inputs, [swap.at_marks(texts)])
    return orth(directions.T.astype(np.float64)).T


def unembedding_overlap(extraction: Extraction, layers: Sequence[int], k: int) -> pd.DataFrame:
    """At each layer, the share of the centroids' variance in the subspace that lies along the
    unembedding, beside that of a random subspace."""
    design, unembedding, rows = extraction.design, unembedding_basis(extraction), []
    for layer in layers:
        x = extraction.activations[:, layer].astype(np.float64)
        basis, centroids = concept_basis(x, design, k), group_means(x, design.concept)
        inside = (centroids - centroids.mean(axis=0)) @ basis.T @ basis
        share = ((inside @ unembedding.T) ** 2).sum() / (inside**2).sum()
        rows.append({"layer": layer, "share": share})
    rank, width = unembedding.shape
    return pd.DataFrame(rows).assign(chance=rank / width, tokens=rank + 1)
