"""Whether a model gives each text in a batch what it gives that text alone.

Some do not: 8-bit layers scale their inputs by the whole batch, and some rotary embeddings change
with the longest text.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from llm_bridge.forward import layouts
from llm_bridge.forward.kernels import ArrangedWeights, faster_kernels
from llm_bridge.forward.passes import read_marks
from llm_bridge.forward.proofs.structure import require_finite
from llm_bridge.forward.sites import Sites
from llm_bridge.loading.models import Model
from stats.edits import Site
from stats.errors import is_out_of_memory
from stats.inputs import Inputs

_TOLERANCE = 2e-3  # of an activation's norm. Rounding alone gives Pythia 3e-4 in float32.
_ROUNDING_STEPS = 8


class Batching:
    """The checks of one unchanging model. Call them inside `frozen`."""

    def __init__(self, model: Model, sites: Sites, weights: ArrangedWeights) -> None:
        self._model, self._sites, self._weights = model, sites, weights
        self._passed: list[tuple[int, int]] = []  # the shortest and longest text of each check
        self._failed = False

    def is_safe(self, inputs: Inputs) -> bool:
        """Compare the longest, the median and the shortest text, in one batch and with every
        shortcut, with each alone. Lengths that an earlier check spans are not checked again."""
        order = sorted(range(len(inputs)), key=lambda text: len(inputs.ids[text]))
        low, high = (len(inputs.prefix) + len(inputs.ids[order[end]]) for end in (0, -1))
        spanned = (low == high or (first <= low and high <= last) for first, last in self._passed)
        if self._failed or any(spanned):
            return not self._failed
        trial = inputs.take(list(dict.fromkeys([order[-1], order[len(order) // 2], order[0]])))
        self._failed = not self._agrees(trial)
        if len(trial) > 1:
            # A length at which the model changes would lie inside one of two checks that meet.
            met = [span for span in self._passed if span[0] <= high and low <= span[1]]
            ends = [low, high, *(end for span in met for end in span)]
            self._passed.append((min(ends), max(ends)))
        return not self._failed

    def _read(self, inputs: Inputs, *, shortcut: bool) -> Float[Tensor, "layer mark width"]:
        blocks = [Site(layer) for layer in range(len(self._sites.blocks))]
        layout = layouts.whole_texts(self._model, inputs)
        return torch.stack(read_marks(self._model, self._sites, layout, blocks, shortcut=shortcut))

    def _agrees(self, trial: Inputs) -> bool:
        alone = [self._read(trial.take([text]), shortcut=False) for text in range(len(trial))]
        truth = torch.cat(alone, dim=1)
        for layer, is_finite in enumerate(truth.isfinite().flatten(1).all(dim=1).tolist()):
            require_finite(self._model, layer, is_finite)
        try:
            with faster_kernels(self._model, self._weights):
                found = self._read(trial, shortcut=True)
        except Exception as failure:  # a family can refuse a batch with any exception
            if is_out_of_memory(failure):
                raise
            return False
        share = max(_TOLERANCE, _ROUNDING_STEPS * torch.finfo(self._model.dtype).eps)
        return bool(((found - truth).norm(dim=2) <= share * truth.norm(dim=2)).all())
