"""The paths to the logits under many interventions, and the choice of the fastest that is right.

Each takes interventions in the order of the layers that they leave untouched. A text's *tail* runs
from its first mark to its end. No edit changes what comes before the tail, nor the layers below it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from llm_bridge.forward import layouts
from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.kernels import ArrangedWeights, faster_kernels
from llm_bridge.forward.passes import Logits, edited_logits
from llm_bridge.forward.proofs import agreement
from llm_bridge.forward.proofs.packing import why_not_packed
from llm_bridge.forward.proofs.structure import require_finite_logits
from llm_bridge.forward.recall import Recall
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import rows_per_call
from llm_bridge.loading.models import Model
from stats.edits import CLEAN, Edit, Intervention, Site, at_marks, edits_of
from stats.errors import is_out_of_memory
from stats.inputs import Inputs

Path = Callable[[Inputs, Sequence[Intervention]], Logits]
Place = tuple[int, str]
Places = tuple[Place, ...]

_COPIED_SLOTS = 384  # in one packed call, whose attention is quadratic in them
_CACHED_ROWS = 64  # in one call, where each row holds a copy of the cache


@dataclass(frozen=True)
class PathChoice:
    """The path used, its largest logit error in the check, and why faster ones were not used."""

    name: str
    error: float
    rejected: dict[str, str]
    recalls: bool = False
    """Whether the texts' starts come from an earlier pass."""

    @property
    def is_packed(self) -> bool:
        return self.name == Paths.shared_prefix.__name__


def tail_lengths(inputs: Inputs) -> list[int]:
    return [len(ids) - start for ids, start in zip(inputs.ids, inputs.tail_starts, strict=True)]


def variants_per_call(repeated_lengths: Sequence[int]) -> int:
    return 1 + max(1, _COPIED_SLOTS // max(repeated_lengths))


def _places(intervention: Intervention) -> Places:
    return tuple(
        dict.fromkeys((edit.site.layer, edit.site.part) for edit in edits_of(intervention))
    )


def _for_first_text(patch: Intervention, batch: Inputs) -> Intervention:
    """The other texts are not compared, so any of the first one's vectors will do for them."""
    return at_marks(patch, np.arange(batch.mark_starts[-1]) % batch.mark_starts[1])


def _contrast_error(
    path: Path, text: Inputs, patch: Intervention, truth: Float[Tensor, "answer vocab"]
) -> float:
    """With foils a path may skip the rest of the vocabulary. The error is a share of the range."""
    words = torch.tensor(text.contrasts, device=truth.device)
    error = path(text, [patch])[0].diff() - truth.take_along_dim(words, dim=1).diff()
    return (error.abs().max() / (truth.max() - truth.median())).item()


def _few_texts(batch: Inputs) -> list[int]:
    """Those that stand for a batch whose texts have a row each: the first, and the extremes."""
    lengths, tails = [len(ids) for ids in batch.ids], tail_lengths(batch)
    return sorted({0, int(np.argmax(lengths)), int(np.argmax(tails)), len(batch) - 1})


class _Reach(NamedTuple):
    """How much a call asks of the packed path."""

    length: int
    tail: int
    slots: int
    prefix: int
    places: frozenset[tuple[Place, bool]]
    """Each with whether a variant's copy starts there."""
    recalls: bool
    gradients: bool
    """With them, it takes no shortcuts."""

    @classmethod
    def of(cls, inputs: Inputs, variants: Sequence[Intervention], recalls: bool) -> "_Reach":
        tails, lengths = tail_lengths(inputs), [len(ids) for ids in inputs.ids]
        in_a_row = sum if len(inputs.prefix) else max
        slots = in_a_row(lengths) + (len(variants) - 1) * in_a_row(tails)
        each = [found for found in map(_places, variants) if found]
        places = frozenset(
            {(min(found), True) for found in each} | {(at, False) for found in each for at in found}
        )
        return cls(
            max(lengths),
            max(tails),
            slots,
            len(inputs.prefix),
            places,
            recalls,
            torch.is_grad_enabled(),
        )

    def covers(self, other: "_Reach") -> bool:
        """In all but the places."""
        no_longer = other.length <= self.length and other.tail <= self.tail
        no_wider = other.slots <= self.slots
        is_alike = (other.prefix, other.recalls) == (self.prefix, self.recalls)
        return no_longer and no_wider and is_alike and other.gradients >= self.gradients


class Paths:
    """The paths of one unchanging model. Call them inside `frozen`."""

    def __init__(self, model: Model, sites: Sites, weights: ArrangedWeights) -> None:
        self._model, self._sites, self._weights = model, sites, weights
        self.recall = Recall()
        self._passed: dict[_Reach, PathChoice] = {}
        self._takes_shortcuts: dict[Places, bool] = {}
        self._prefix_cache: dict[tuple[int, ...], layouts.Cache] = {}

    def __getitem__(self, choice: PathChoice) -> Path:
        path = getattr(self, choice.name)
        return partial(path, recalls=True) if choice.recalls else path

    def last_untouched_layer(self, intervention: Intervention) -> int:
        layers = [edit.site.last_untouched_layer for edit in edits_of(intervention)]
        return min(layers, default=len(self._sites.blocks) - 1)

    def repeated_lengths(self, inputs: Inputs) -> list[int]:
        """How many tokens of each text run again for each variant."""
        if self._sites.are_given:
            return [len(inputs.prefix) + len(ids) for ids in inputs.ids]
        return tail_lengths(inputs)

    def whole_texts(
        self, inputs: Inputs, variants: Sequence[Intervention], *, fast: bool
    ) -> Logits:
        """One variant has no work to share, so its texts only run side by side. With `fast`, the
        shortcuts are taken if they change nothing for the last text of the first batch."""
        (variant,), places = variants, _places(variants[0])
        if not fast or places in self._takes_shortcuts:
            return self._side_by_side(inputs, variant, fast=fast and self._takes_shortcuts[places])
        whole, last = replace(inputs.with_an_answer(), foils=None), [len(inputs) - 1]
        found = self._side_by_side(whole, variant, fast=True)
        own = at_marks(variant, inputs.marks_of(last))
        plain = self._side_by_side(whole.take(last), own, fast=False)
        error = agreement.relative_error(found[:, -plain.shape[1] :], plain, plain)
        is_right = self._takes_shortcuts[places] = error <= agreement.tolerance(self._model.dtype)
        if is_right and inputs.foils is None and inputs.with_an_answer() is inputs:
            return found
        return self._side_by_side(inputs, variant, fast=is_right)

    def _side_by_side(self, inputs: Inputs, variant: Intervention, *, fast: bool) -> Logits:
        layout = layouts.whole_texts(self._model, inputs)
        with faster_kernels(self._model, self._weights) if fast else nullcontext():
            return edited_logits(self._model, self._sites, layout, [variant], shortcuts=fast)

    def packed_layout(
        self, inputs: Inputs, after_layers: Sequence[int] = (), *, recalls: bool = False
    ) -> layouts.Layout:
        if recalls:
            ends, cache, known = self.recall.recall(inputs)
            named = {layouts.cache_argument(self._model): cache}
            return layouts.packed(self._model, ends, after_layers, named, known)
        prefix = tuple(inputs.prefix)
        if prefix not in self._prefix_cache:
            self._prefix_cache = {prefix: layouts.cache_of(self._model, prefix)}
        # A pass adds to the cache that it is given, so it gets a copy.
        return layouts.packed(
            self._model, inputs, after_layers, deepcopy(self._prefix_cache[prefix])
        )

    def shared_prefix(
        self, inputs: Inputs, variants: Sequence[Intervention], *, recalls: bool = False
    ) -> Logits:
        """One pass, in which whatever lies below an edit or before its marks runs once."""
        after_layers = [self.last_untouched_layer(each) for each in variants[:-1]]
        layout = self.packed_layout(inputs, after_layers, recalls=recalls)
        with faster_kernels(self._model, self._weights):
            return edited_logits(
                self._model, self._sites, layout, variants, shortcuts=True, skip_vocabulary=True
            )

    def copied_cache(self, inputs: Inputs, variants: Sequence[Intervention]) -> Logits:
        """Each text runs once up to its first mark, and its tail once for each variant."""
        return self._text_by_text(inputs, variants, self._tails_after_cache)

    def stacked_rows(self, inputs: Inputs, variants: Sequence[Intervention]) -> Logits:
        """A row for each text and variant, for a module that takes no mask and no cache."""
        layout = layouts.whole_texts(self._model, inputs, len(variants))
        with faster_kernels(self._model, self._weights):
            return edited_logits(self._model, self._sites, layout, variants)

    def plain_hooks(self, inputs: Inputs, variants: Sequence[Intervention]) -> Logits:
        """One whole pass for each text and variant: slow, and right for every model."""
        return self._text_by_text(inputs, variants, self._whole_passes)

    def _text_by_text(
        self,
        inputs: Inputs,
        variants: Sequence[Intervention],
        run: Callable[[Inputs, list[Intervention]], Logits],
    ) -> Logits:
        parts = []
        for text in range(len(inputs)):
            marks = inputs.marks_of([text])
            parts.append(run(inputs.take([text]), [at_marks(each, marks) for each in variants]))
        return torch.cat(parts, dim=1)

    def _tails_after_cache(self, text: Inputs, variants: list[Intervention]) -> Logits:
        start = min(text.tail_starts[0], text.answering(0).start)
        cache, parts = layouts.cache_of(self._model, [*text.prefix, *text.ids[0][:start]]), []
        for first in range(0, len(variants), _CACHED_ROWS):
            some = variants[first : first + _CACHED_ROWS]
            layout = layouts.tails_after_cache(self._model, text, start, cache, len(some))
            parts.append(edited_logits(self._model, self._sites, layout, some))
        return torch.cat(parts)

    def _whole_passes(self, text: Inputs, variants: list[Intervention]) -> Logits:
        return torch.cat([self._side_by_side(text, each, fast=False) for each in variants])

    def _truth(self, text: Inputs, patches: Sequence[Intervention], *, in_rows: bool) -> Logits:
        length = len(text.prefix) + len(text.ids[0])
        budget = rows_per_call(self._model, length, gradients=torch.is_grad_enabled())

        def side_by_side(some: list[int]) -> Logits:
            layout = layouts.whole_texts(self._model, text, len(some))
            return edited_logits(self._model, self._sites, layout, [patches[at] for at in some])

        batches = in_batches([length] * len(patches), budget * in_rows, side_by_side)
        return torch.cat([logits for _, logits in batches])

    def _zero_edit_errors(
        self, path: Path, text: Inputs, clean: Logits, longest_tail: int
    ) -> tuple[float, float]:
        """How far an edit of zero lies from the path's own clean logits, and those from `clean`.

        It has the shortest tails. There, a variant that sees its neighbour, or that misses the
        state before it, goes most wrong, whatever marks are asked for later.
        """
        marks = [[max(0, len(text.ids[0]) - tail)] for tail in (1, min(2, longest_tail))]
        zero = Edit.steer(Site(0), np.zeros(self._sites.width(Site(0))))
        edited, own = path(replace(text.take([0, 0]), marks=marks), [zero, CLEAN]).split(1)
        clean = clean.repeat(1, 2, 1)
        return (
            agreement.relative_error(edited, own, own),
            agreement.relative_error(own, clean, clean),
        )

    def _large_patches(self, text: Inputs, variants: Sequence[Intervention]) -> list[Intervention]:
        """In the place of each variant, a patch at each of its sites."""
        sites = [dict.fromkeys(edit.site for edit in edits_of(each)) for each in variants]
        wanted = [site for of_variant in sites for site in of_variant] or [Site(0)]
        patches = agreement.large_patches(self._model, self._sites, text, wanted)
        return [tuple(patches[site] for site in of_variant) for of_variant in sites]

    def choose(
        self,
        batch: Inputs,
        variants: Sequence[Intervention],
        *,
        recalls: bool = False,
        among: Inputs | None = None,
        in_rows: bool = False,
    ) -> PathChoice:
        """Compare each path with plain hooks, by large patches of the largest batch's first text.

        The packed path is checked again only for a call that asks more of it than one that passed.
        With `recalls`, it is first tried with the texts' starts from `recall`. `among` has the
        texts of all the batches, since a later one may hold a longer text or tail. `in_rows` says
        that the model may be given batches, so that the plain hooks need only one pass.
        """
        if self._sites.are_given:  # it has proved that a row does not depend on the others
            return PathChoice(self.stacked_rows.__name__, 0.0, {})
        # Each place's last edit lies farthest from the text, where local attention goes wrong.
        checked = {_places(each): at for at, each in enumerate(variants)}.values()
        filler = [at for at in range(len(variants)) if at not in checked]
        room = variants_per_call(tail_lengths(batch)) - len(checked)
        tried = sorted([*checked, *filler[: max(0, room)]])
        reach = _Reach.of(batch, [variants[at] for at in tried], recalls)
        among = among or batch
        longest = len(among.prefix) + max(map(len, among.ids))
        longest_tail = max(*tail_lengths(among), *map(len, among.answers))
        not_packed = why_not_packed(self._model, self._sites, longest)
        covering = [known for known in self._passed if known.covers(reach) and not not_packed]
        if covering and reach.places <= {at for known in covering for at in known.places}:
            return self._passed[covering[0]]
        if not len(batch.prefix):
            texts = _few_texts(batch)
            variants = [at_marks(each, batch.marks_of(texts)) for each in variants]
            batch = batch.take(texts)
        first = replace(batch.take([0]), foils=None)
        patches = self._large_patches(first, [variants[at] for at in checked])
        plain = self._truth(first, [*patches, CLEAN], in_rows=in_rows)
        require_finite_logits(self._model, bool(plain.isfinite().all()))
        truth, clean = plain[:-1], plain[-1:]
        patched = {at: _for_first_text(p, batch) for at, p in zip(checked, patches, strict=True)}
        trial = [patched.get(at, variants[at]) for at in tried]
        rejected: dict[str, str] = {}
        candidates = [PathChoice(name, 0.0, {}) for name in ("shared_prefix", "copied_cache")]
        if recalls:
            candidates.insert(0, replace(candidates[0], recalls=True))
        for candidate in candidates:
            name, path = candidate.name, self[candidate]
            if rejected and recalls:
                self.recall.forget()
            rejected.pop(name, None)
            if candidate.is_packed and not_packed:
                rejected[name] = not_packed
                continue
            try:
                logits = path(replace(batch, foils=None), trial)
                found = logits[[tried.index(at) for at in checked], : truth.shape[1]]
                share = agreement.relative_error(found, truth, clean)
                if batch.foils is not None:
                    share = max(share, _contrast_error(path, batch.take([0]), patches[0], truth[0]))
                moved, drift = self._zero_edit_errors(
                    getattr(self, name), first, clean, longest_tail
                )
            except Exception as failure:  # a family can refuse these inputs with any exception
                if is_out_of_memory(failure):
                    raise
                rejected[name] = f"{type(failure).__name__}: {failure}".splitlines()[0]
                continue
            if not moved <= agreement.zero_edit_tolerance(self._model.dtype):
                rejected[name] = f"an edit of zero moves the logits by {moved:.2g} of their spread"
                continue
            if (share := max(share, drift)) <= agreement.tolerance(self._model.dtype):
                error = (found - truth).abs().max().item()
                choice = replace(candidate, error=error, rejected=rejected)
                if choice.is_packed:
                    self._passed[reach._replace(recalls=choice.recalls)] = choice
                return choice
            rejected[name] = f"logits differ from plain hooks by {share:.2g} of a patch's effect"
        return PathChoice(self.plain_hooks.__name__, 0.0, rejected)
