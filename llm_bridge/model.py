"""A PyTorch model that is read and edited at any sites and positions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from llm_bridge.forward import layouts, passes
from llm_bridge.forward.batches import gather, in_batches, joined
from llm_bridge.forward.effects import log_probabilities
from llm_bridge.forward.kernels import ArrangedWeights, faster_kernels
from llm_bridge.forward.passes import Logits
from llm_bridge.forward.paths import Path, PathChoice, Paths, variants_per_call
from llm_bridge.forward.proofs import agreement
from llm_bridge.forward.proofs.batching import Batching
from llm_bridge.forward.proofs.gradients import prove_gradients
from llm_bridge.forward.proofs.structure import (
    PartsProof,
    prove_blocks,
    require_finite,
    require_finite_logits,
)
from llm_bridge.forward.resuming import AroundBatch, BySite, Resuming, plainly
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import (
    USUAL_ROWS,
    beside,
    frozen,
    input_device,
    rows_per_call,
    to_host,
)
from llm_bridge.loading.models import Model, require_head, text_config
from llm_bridge.loading.prompts import require_runnable
from stats.edits import CLEAN, Edit, Intervention, Site, at_marks, edits_of
from stats.errors import InputError, is_out_of_memory
from stats.inputs import Inputs, Scores, Search
from stats.subspace import Basis

Result = TypeVar("Result")

_MANY_TEXTS = 256


def _columns(values: Float[np.ndarray, "mark all"], widths: Iterable[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(list(widths))[:-1], axis=1)


class HookedModel:
    """The weights must not change while this is in use. They are left as they came.

    Texts run in batches of similar lengths, which are halved if memory runs out. They run one at a
    time in a model whose batches fail a check against single texts. It may hold `spare_memory`
    bytes of weights in a layout that multiplies faster.
    """

    def __init__(
        self, module: Model, *, spare_memory: float = 0, sites: Sites | None = None
    ) -> None:
        self.module = module
        self.sites = sites or Sites(module)
        self.depth = len(self.sites.blocks)
        self._weights = ArrangedWeights(spare_memory)
        self._paths = Paths(module, self.sites, self._weights)
        self.recall = self._paths.recall
        """Once `read` has seen the texts that this expects, later calls run only their ends."""
        self._batching = Batching(module, self.sites, self._weights)
        self.resuming = Resuming(self.sites.blocks, agreement.tolerance(module.dtype))
        self._has_gradients = False
        self._parts = PartsProof(module, self.sites)
        if not self.sites.are_given:  # those are proved on a study's own texts
            self._once(lambda: prove_blocks(module, self.sites))
        self.path: PathChoice | None = None
        """The path of the last call that had a choice."""

    def _once(self, work: Callable[[], Result], *, gradients: bool = False) -> Result:
        """One pass outside the batches, with their message if memory runs out."""
        with frozen(self.module, gradients=gradients):
            return next(in_batches([1], 1, lambda _: work()))[1]

    def may_batch(self, inputs: Inputs) -> bool:
        """A check covers every length that `inputs` spans, so it also serves any part of them."""
        require_runnable([[*inputs.prefix, *ids] for ids in inputs.ids], text_config(self.module))
        try:
            with frozen(self.module):
                return self._batching.is_safe(inputs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False  # two texts do not fit at once

    def _in_batches(
        self,
        inputs: Inputs,
        sizes: Sequence[int],
        work: Callable[[list[int]], Result],
        *,
        batched: bool,
        gradients: bool = False,
    ) -> Iterator[tuple[list[int], Result]]:
        def in_state(texts: list[int]) -> Result:
            with frozen(self.module, gradients=gradients):
                return work(texts)

        require_runnable([[*inputs.prefix, *ids] for ids in inputs.ids], text_config(self.module))
        longest = len(inputs.prefix) + max(sizes)
        budget = rows_per_call(self.module, longest, gradients=gradients) if batched else 0
        if len(inputs.prefix):  # the texts then share one row, and attention is quadratic in it
            budget = min(budget, USUAL_ROWS) // 2
        elif gradients and input_device(self.module).type != "cuda":  # a GPU's budget counts it
            budget //= 3  # a backward pass holds every layer's activations
        return in_batches(sizes, budget, in_state)

    def _require_fit(self, inputs: Inputs, interventions: Sequence[Intervention]) -> None:
        if not interventions:
            raise InputError("Give at least one intervention. An empty tuple changes nothing.")
        require_head(self.module)
        self._require_edits(inputs, [edit for each in interventions for edit in edits_of(each)])

    def _require_edits(self, inputs: Inputs, edits: Sequence[Edit]) -> None:
        widths = {site: self.sites.width(site) for site in {edit.site for edit in edits}}
        self._parts.require(widths)
        for edit in edits:
            edit.require_fit(inputs.mark_starts[-1], widths[edit.site])

    def _intervene(
        self,
        inputs: Inputs,
        interventions: Sequence[Intervention],
        work: Callable[[list[int], Path, list[list[Intervention]]], Result],
        *,
        gradients: bool = False,
    ) -> Iterator[tuple[list[int], Result]]:
        """`work` gets a batch's texts, the chosen path, and the interventions of each call. These
        come in the order of `_order`."""
        self._require_fit(inputs, interventions)
        order, choice = self._order(interventions), None
        tails = self._paths.repeated_lengths(inputs)
        per_call = min(variants_per_call(tails), len(interventions))
        recalls = self.recall.holds(inputs)
        batched = len(inputs) > 1 and self.may_batch(inputs)
        # A backward pass holds all that it ran, so a prefix that each text repeats must be counted.
        repeats = gradients and not self._is_read_packed(inputs, recalls=False, batched=batched)
        repeated = len(inputs.prefix) if repeats else 0
        shares_work = len(interventions) > 1 or len(inputs.prefix) > repeated or recalls
        # Only the packed path spares the vocabulary, which repays its check over many texts.
        spares_vocabulary = batched and inputs.foils is not None and len(inputs) >= _MANY_TEXTS
        whole_texts = partial(self._paths.whole_texts, fast=batched and not gradients)

        def path_for(texts: list[int], variants: list[Intervention]) -> Path:
            nonlocal choice
            if not (shares_work or spares_vocabulary):
                return whole_texts
            batch = inputs.take(texts).with_an_answer()
            choice = choice or self._paths.choose(
                batch, variants, recalls=recalls, among=inputs, in_rows=batched
            )
            if not (shares_work or choice.is_packed):
                return whole_texts
            self.path = choice
            # A cache is updated in place, which a backward pass cannot always follow.
            is_plain = gradients and choice.name == Paths.copied_cache.__name__
            return self._paths.plain_hooks if is_plain else self._paths[choice]

        def on_batch(texts: list[int]) -> Result:
            marks = inputs.marks_of(texts)
            variants: list[Intervention] = [at_marks(interventions[at], marks) for at in order]
            calls = [variants[first : first + per_call] for first in range(0, len(order), per_call)]
            return work(texts, path_for(texts, variants), calls)

        lengths = zip(inputs.ids, tails, strict=True)
        sizes = [repeated + len(ids) + (per_call - 1) * tail for ids, tail in lengths]
        if not shares_work:  # smaller batches then spare more padding than they cost
            sizes = [2 * size for size in sizes]
        return self._in_batches(inputs, sizes, on_batch, batched=batched, gradients=gradients)

    def _order(self, interventions: Sequence[Intervention]) -> Int[np.ndarray, " intervention"]:
        return np.argsort(list(map(self._paths.last_untouched_layer, interventions)), kind="stable")

    def run(self, inputs: Inputs, interventions: Sequence[Intervention]) -> Scores:
        """Score the answers under each, on the fastest path that agrees with plain hooks."""

        def score(logits: Logits, batch: Inputs) -> Float[Tensor, "intervention answer score"]:
            found = torch.stack([log_probabilities(logits, batch), logits.argmax(2).float()], 2)
            if not len(batch.options):
                return found
            if batch.foils is not None:
                return torch.cat([found, logits[..., -len(batch.options) :]], dim=2)
            options = logits[..., beside(np.array(batch.options), logits)]
            return torch.cat([found, options - logits.logsumexp(dim=2, keepdim=True)], dim=2)

        def work(texts: list[int], path: Path, calls: list[list[Intervention]]) -> Tensor:
            batch = inputs.take(texts)
            return torch.cat([score(path(batch, call), batch) for call in calls]).transpose(0, 1)

        found = gather(self._intervene(inputs, interventions, work), inputs.answer_starts)
        found = found[:, np.argsort(self._order(interventions))].transpose(1, 0, 2)
        require_finite_logits(self.module, not np.isnan(found[..., 0]).any())
        return inputs.scores(found[..., 0], found[..., 1], found[..., 2:])

    def logits(
        self,
        inputs: Inputs,
        interventions: Sequence[Intervention],
        reduce: Callable[[Float[Tensor, "intervention vocab"]], Tensor] | None = None,
    ) -> Float[np.ndarray, "answer ..."]:
        """Each answer's whole logits, or what `reduce` makes of them on the device. A text without
        answers gets those of its last token."""
        inputs, restore = inputs.with_an_answer(), np.argsort(self._order(interventions))

        def work(texts: list[int], path: Path, calls: list[list[Intervention]]) -> Tensor:
            logits = joined([path(inputs.take(texts), call) for call in calls])
            if (np.diff(restore) < 0).any():
                logits = logits[beside(restore, logits)]
            by_answer = logits.transpose(0, 1)
            return torch.stack(list(map(reduce, by_answer))) if reduce else by_answer

        return gather(self._intervene(inputs, interventions, work), inputs.answer_starts)

    def grad(
        self, inputs: Inputs, interventions: Sequence[Intervention]
    ) -> list[list[Float[np.ndarray, "mark width"]]]:
        """For each intervention and each of its edits, the gradient of the answers' scores with
        respect to its `shift`, at each mark. One backward pass gives many."""
        self._require_gradients(inputs)
        order, device = self._order(interventions), input_device(self.module)

        def nudged(edit: Edit, marks: int) -> Edit:
            shift: Any = torch.zeros(marks, self.sites.width(edit.site), device=device)
            if edit.shift is not None:
                shift += beside(np.array(edit.shift, np.float32), shift)
            return replace(edit, shift=shift.requires_grad_())

        def work(texts: list[int], path: Path, calls: list[list[Intervention]]) -> Tensor:
            batch = inputs.take(texts)
            marks = batch.mark_starts[-1]
            found = [torch.zeros(marks, 0, device=device)]
            for call in calls:
                variants = [tuple(nudged(edit, marks) for edit in edits_of(each)) for each in call]
                shifts: Any = [edit.shift for edits in variants for edit in edits]
                total = log_probabilities(path(batch, variants), batch).sum()
                found += passes.gradients_of(total, shifts)
            return torch.cat(found, dim=1)

        found = gather(
            self._intervene(inputs, interventions, work, gradients=True), inputs.mark_starts
        )
        edits = {at: edits_of(interventions[at]) for at in order}
        widths = [self.sites.width(edit.site) for each in edits.values() for edit in each]
        columns = iter(_columns(found, widths))
        by_number = {at: [next(columns) for _ in each] for at, each in edits.items()}
        return [by_number[at] for at in sorted(by_number)]

    def _require_gradients(self, inputs: Inputs) -> None:
        def prove() -> None:
            with faster_kernels(self.module, self._weights):
                prove_gradients(self.module, self.sites, inputs)

        require_head(self.module)
        if not self._has_gradients:
            self._once(prove, gradients=True)
            self._has_gradients = True

    def _is_read_packed(self, inputs: Inputs, *, recalls: bool, batched: bool) -> bool:
        """Whether a prefix, or the texts' starts from an earlier pass, can be left out."""
        if not (len(inputs.prefix) or recalls):
            return False

        def check(texts: list[int]) -> PathChoice:
            batch = inputs.take(texts).with_an_answer()
            batch = batch if recalls else batch.marked_everywhere()
            return self._paths.choose(batch, [Edit(Site(0))], recalls=recalls)

        require_head(self.module)  # the check compares logits
        lengths = [len(ids) for ids in inputs.ids]
        self.path = next(self._in_batches(inputs, lengths, check, batched=batched))[1]
        return self.path.recalls if recalls else self.path.is_packed

    def read(
        self,
        inputs: Inputs,
        sites: Sequence[Site],
        on_progress: Callable[[int], None] = lambda count: None,
        *,
        under: Intervention = CLEAN,
    ) -> BySite:
        """The activations at the marks as float32, after the edits of `under` there and below.
        `on_progress` is told of finished texts."""
        self._require_edits(inputs, edits_of(under))
        sites = list(dict.fromkeys(sites))
        self._parts.require(sites)
        read = partial(self._read, sites, on_progress)
        if edits_of(under):
            return self.resuming.read(read, inputs, sites, under)
        return read(inputs, CLEAN, plainly)

    def _read(
        self,
        sites: Sequence[Site],
        on_progress: Callable[[int], None],
        inputs: Inputs,
        under: Intervention,
        around: AroundBatch,
    ) -> BySite:
        is_safe = self.may_batch(inputs)
        shortcut = is_safe and around is plainly  # a block's output that is kept must be whole
        widths: list[int] = []
        if not is_safe:
            self.recall.forget()
        recalls = around is plainly and self.recall.holds(inputs)  # it would copy every layer's
        can_keep = Site(self.depth - 1) in sites and not (len(inputs.prefix) or recalls or under)
        is_packed = self._is_read_packed(inputs, recalls=recalls, batched=is_safe)

        def read(layout: layouts.Layout, edits: Intervention = CLEAN) -> Float[Tensor, "mark all"]:
            with faster_kernels(self.module, self._weights) if is_safe else nullcontext():
                found = passes.read_marks(
                    self.module, self.sites, layout, sites, shortcut=shortcut, under=edits
                )
            widths[:] = [rows.shape[1] for rows in found]
            return torch.cat(found, dim=1)

        def read_and_keep(batch: Inputs, layout: layouts.Layout) -> Tensor:
            cache = DynamicCache()
            filling = {layouts.cache_argument(self.module): cache, "use_cache": True}
            try:
                found = read(replace(layout, arguments=layout.arguments | filling))
            except Exception:  # a family that wants a cache of its own, or no room for one
                self.recall.forget()
                return read(layout)
            self.recall.keep(batch, cache)
            return found

        def work(texts: list[int]) -> Tensor:
            batch, marks = inputs.take(texts), inputs.marks_of(texts)
            if is_packed:
                layout = self._paths.packed_layout(batch, recalls=recalls)
            else:
                layout = layouts.whole_texts(self.module, batch)
            keeps = can_keep and self.recall.awaits(batch.ids)
            with around(texts) as done:
                edits = at_marks(tuple(at for at in edits_of(under) if at not in done), marks)
                found = read_and_keep(batch, layout) if keeps else read(layout, edits)
            on_progress(len(texts))
            return found

        sizes = [len(ids) + (0 if is_packed else len(inputs.prefix)) for ids in inputs.ids]
        values = gather(self._in_batches(inputs, sizes, work, batched=is_safe), inputs.mark_starts)
        found = dict(zip(sites, _columns(values, widths), strict=True))
        for site in sorted(sites, key=lambda site: site.layer):
            require_finite(self.module, site.layer, bool(np.isfinite(found[site]).all()))
        return found

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """A subspace of each rank."""
        self._require_gradients(inputs)
        with torch.inference_mode(False), torch.enable_grad():
            return [self._search_rank(inputs, search, rank) for rank in ranks]

    def _search_rank(self, inputs: Inputs, search: Search, rank: int) -> Basis:
        device = input_device(self.module)
        columns = torch.tensor(search.start[:, :rank], dtype=torch.float32, device=device)
        within = columns.new_tensor(search.within)
        optimizer = torch.optim.Adam([columns.requires_grad_()], lr=search.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(search.batches))
        for step in search.batches:
            basis = torch.linalg.qr(within @ columns)[0].T
            source = search.source[inputs.marks_of(step)]
            weights = search.weights[inputs.answers_of(step)] / len(step)
            optimizer.zero_grad()
            basis.backward(self._slope(inputs.take(step), search.site, source, weights, basis))
            optimizer.step()
            schedule.step()
        return to_host(torch.linalg.qr(within @ columns.detach())[0].T).astype(np.float64)

    def _slope(
        self,
        inputs: Inputs,
        site: Site,
        source: Float[np.ndarray, "mark width"],
        weights: Float[np.ndarray, " answer"],
        basis: Float[Tensor, "k width"],
    ) -> Float[Tensor, "k width"]:
        """Of the weighted cross-entropy after a swap, with respect to its basis."""
        leaf: Any = basis.detach().requires_grad_()

        def work(texts: list[int], path: Path, calls: list[list[Intervention]]) -> Tensor:
            batch = inputs.take(texts)
            (scores,) = log_probabilities(path(batch, calls[0]), batch)
            own = beside(weights[inputs.answers_of(texts)].astype(np.float32), scores)
            return torch.autograd.grad(-scores @ own, leaf)[0]

        batches = self._intervene(inputs, [Edit(site, leaf, leaf, source)], work, gradients=True)
        return torch.stack([slope for _, slope in batches]).sum(dim=0)
