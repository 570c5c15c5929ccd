"""The test that a fast path must pass: large patches, and errors that are small beside them.

A user's own edits may have effects as small as rounding, and then a wrong path would pass too.
"""

from collections.abc import Sequence

import numpy as np
import torch

from llm_bridge.forward import layouts
from llm_bridge.forward.passes import Logits, read_marks
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import to_host
from llm_bridge.loading.models import Model
from stats.edits import Edit, Site
from stats.inputs import Inputs

_TOLERANCE = 2e-3  # of a patch's effect. Rounding alone gives Pythia 5e-4 in float32.
_ROUNDING_STEPS, _ZERO_EDIT_ROUNDING_STEPS = 16, 4
_LEAST_EFFECT = 0.5  # as a share of the logits' spread, for a patch that cannot reach them
_LEAST_SPREAD = 1e-3  # as a share of the likeliest token's lead


def large_patches(
    model: Model, sites: Sites, text: Inputs, places: Sequence[Site]
) -> dict[Site, Edit]:
    """For each place, a random change that is as large as the residual stream there. Each has a
    vector for every mark of `text`."""
    wanted = list(dict.fromkeys([*places, *(Site(place.layer) for place in places)]))
    found = read_marks(model, sites, layouts.whole_texts(model, text), wanted, shortcut=False)
    x = dict(zip(wanted, map(to_host, found), strict=True))
    rng, edits = np.random.default_rng(0), {}
    for place in places:
        noise = rng.normal(size=x[place].shape) / np.sqrt(x[place].shape[1])
        sizes = np.linalg.norm(x[Site(place.layer)], axis=1, keepdims=True)
        edits[place] = Edit.swap(place, x[place] + sizes * noise)
    return edits


def _size(change: Logits) -> torch.Tensor:
    """Of each edit's change. Adding a constant to all the logits changes no probability."""
    return change.var(dim=2).mean(dim=1).sqrt()


def relative_error(found: Logits, truth: Logits, clean: Logits) -> float:
    """The largest error of any patch, as a share of that patch's effect."""
    centred = clean - clean.median(dim=2, keepdim=True).values
    # Where most logits tie, as in a model whose weights are set by rule, their spread is rounding.
    spread = centred.abs().median().clamp(min=_LEAST_SPREAD * centred.max())
    effects = _size(truth - clean).clamp(min=_LEAST_EFFECT * spread + torch.finfo().tiny)
    return (_size(found - truth) / effects).max().item()


def tolerance(dtype: torch.dtype) -> float:
    return max(_TOLERANCE, _ROUNDING_STEPS * torch.finfo(dtype).eps)


def zero_edit_tolerance(dtype: torch.dtype) -> float:
    """Tighter, since both sides come from one call and mostly round alike."""
    return max(_TOLERANCE, _ZERO_EDIT_ROUNDING_STEPS * torch.finfo(dtype).eps)
