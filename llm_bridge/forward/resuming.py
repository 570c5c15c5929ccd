"""A scrub reads the same texts once for each layer, with one more edit each time. So a read keeps
the output of a block, and the next one starts from there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import nn

from llm_bridge.forward.kernels import replaced_forward
from stats.edits import Edit, Intervention, Site, at_marks, edits_of
from stats.errors import is_out_of_memory
from stats.inputs import Inputs

BySite = dict[Site, Float[np.ndarray, "mark width"]]
AroundBatch = Callable[[list[int]], AbstractContextManager[Sequence[Edit]]]
"""It yields the edits that the batch can leave out, since they act only on skipped blocks."""
Read = Callable[[Inputs, Intervention, AroundBatch], BySite]


def plainly(texts: list[int]) -> AbstractContextManager[Sequence[Edit]]:
    return nullcontext(())


def _below(layer: int, under: Intervention) -> list[Edit]:
    """Those that change what the block returns."""
    return [edit for edit in edits_of(under) if edit.site.last_untouched_layer < layer]


class _Kept(NamedTuple):
    inputs: Inputs
    layer: int
    edits: list[Edit]
    outputs: dict[tuple[int, ...], Any]
    """The block's, by the numbers of a batch's texts."""


class Resuming:
    """It is wrong for a model whose blocks hand on more than the stream, such as their keys. So the
    first time that some sites are read from some block, one text is also read plainly, and a single
    disagreement ends the resuming."""

    def __init__(self, blocks: nn.ModuleList, tolerance: float) -> None:
        self._blocks, self._tolerance = blocks, tolerance
        self._kept: _Kept | None = None
        self._proved: set[tuple[int, tuple[Site, ...]]] = set()
        self.is_right = True

    @contextmanager
    def _around(
        self, earlier: _Kept | None, now: _Kept, texts: list[int]
    ) -> Iterator[Sequence[Edit]]:
        def keep(_: nn.Module, args: Any, output: Any) -> None:
            now.outputs[tuple(texts)] = output

        with ExitStack() as undo:
            done: Sequence[Edit] = ()
            if earlier and (output := earlier.outputs.pop(tuple(texts), None)) is not None:
                done = earlier.edits
                for block in self._blocks[: earlier.layer + 1]:
                    undo.enter_context(replaced_forward(block, lambda *_, **__: output))
            undo.enter_context(self._blocks[now.layer].register_forward_hook(keep))
            yield done

    def _agrees(self, found: BySite, plain: BySite) -> bool:
        """In the first text, as a share of each token's norm."""
        for site, x in plain.items():
            errors = np.linalg.norm(found[site][: len(x)] - x, axis=1)
            if not (errors <= self._tolerance * np.linalg.norm(x, axis=1)).all():
                return False
        return True

    def read(
        self, read: Read, inputs: Inputs, sites: Sequence[Site], under: Intervention
    ) -> BySite:
        earlier, self._kept = self._kept, None
        layer = min(site.last_untouched_layer for site in sites)
        if not self.is_right or layer < 0:
            return read(inputs, under, plainly)
        is_same = earlier and earlier.inputs is inputs and earlier.layer < layer
        if not (earlier and is_same and earlier.edits == _below(earlier.layer, under)):
            earlier = None
        self._kept = _Kept(inputs, layer, _below(layer, under), {})
        if earlier is None:
            return read(inputs, under, partial(self._around, None, self._kept))
        step, plain = (earlier.layer, tuple(sites)), {}
        if step not in self._proved:
            plain = read(inputs.take([0]), at_marks(under, inputs.marks_of([0])), plainly)
        try:
            found = read(inputs, under, partial(self._around, earlier, self._kept))
            if self._agrees(found, plain):
                self._proved.add(step)
                return found
        except Exception as error:  # a block that misses what others hand on can fail in any way
            if is_out_of_memory(error):
                raise
        self._kept, self.is_right = None, False
        return read(inputs, under, plainly)
