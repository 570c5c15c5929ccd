"""A Hugging Face model that is read and edited at any sites and positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from llm_bridge.forward import layouts, passes
from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.kernels import ArrangedWeights, faster_kernels
from llm_bridge.forward.passes import Logits
from llm_bridge.forward.paths import Path, PathChoice, Paths, edits_per_call, tail_lengths
from llm_bridge.forward.proofs.batching import Batching
from llm_bridge.forward.proofs.gradients import prove_gradients
from llm_bridge.forward.proofs.structure import PartsProof, prove_blocks, require_finite
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import frozen, input_device, rows_per_call, to_device
from llm_bridge.loading.models import Model, require_head, text_config
from llm_bridge.loading.prompts import require_runnable
from stats.edits import Edit, Site
from stats.errors import InputError, is_out_of_memory
from stats.inputs import Inputs, Scores, Search
from stats.subspace import Basis

Result = TypeVar("Result")
BySite = dict[Site, Float[np.ndarray, "mark width"]]
Measure = Callable[[Path, Inputs, list[Edit]], Tensor]

_MARKS_ON_DEVICE = 512  # the host waits for the device no more often than this


def _expected(inputs: Inputs, device: torch.device) -> Int[Tensor, " answer"]:
    tokens = [token for answers in inputs.answers for token in answers]
    return to_device(torch.tensor(tokens, dtype=torch.long), device)


def _log_probabilities(logits: Logits, inputs: Inputs) -> Float[Tensor, "edit answer"]:
    if inputs.foils is not None:
        return logits[..., 0] - logits[..., 1]
    expected = _expected(inputs, logits.device)[None, :, None]
    return logits.take_along_dim(expected, dim=2)[..., 0] - logits.logsumexp(dim=2)


def _with_an_answer(inputs: Inputs) -> Inputs:
    """A text without answers still has logits at its last token."""
    if all(map(len, inputs.answers)):
        return inputs
    answers = [answers if len(answers) else [0] for answers in inputs.answers]
    return replace(inputs, answers=answers, foils=None)


def _gather(
    inputs: Inputs,
    sites: Sequence[Site],
    batches: Iterator[tuple[list[int], list[Tensor]]],
    on_progress: Callable[[int], None],
) -> BySite:
    """Each batch's rows for each site, on the host and in the order of the marks."""
    found: BySite = {}
    texts, waiting, left = [], [], len(inputs)
    for batch, rows in batches:
        texts += batch
        waiting.append(rows)
        marks = inputs.marks_of(texts)
        if rows[0].is_cpu or len(marks) >= _MARKS_ON_DEVICE or len(texts) == left:
            for site, parts in zip(sites, zip(*waiting, strict=True), strict=True):
                if site not in found:
                    found[site] = np.empty((inputs.mark_starts[-1], parts[0].shape[1]), np.float32)
                found[site][marks] = torch.cat(parts).cpu().numpy()
            on_progress(len(texts))
            texts, waiting, left = [], [], left - len(texts)
    return found


class HookedModel:
    """The weights must not change while this is in use. They are left as they came.

    Texts run in batches of similar lengths, which are halved if memory runs out. They run one at a
    time in a model whose batches fail a check against single texts. It may hold `spare_memory`
    bytes of weights in a layout that multiplies faster.
    """

    def __init__(self, module: Model, *, spare_memory: float = 0) -> None:
        self.module = module
        self.sites = Sites(module)
        self.depth = len(self.sites.blocks)
        self._weights = ArrangedWeights(spare_memory)
        self._paths = Paths(module, self.sites, self._weights)
        self.recall = self._paths.recall
        """Once `read` has seen the texts that this expects, later calls run only their ends."""
        self._batching = Batching(module, self.sites, self._weights)
        self._has_gradients = False
        self._parts = PartsProof(module, self.sites)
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
        budget = rows_per_call(self.module) if batched else 0
        if len(inputs.prefix):  # the texts then share one row, and attention is quadratic in it
            budget //= 2
        return in_batches(sizes, budget, in_state)

    def _edited(
        self, inputs: Inputs, edits: Sequence[Edit], measure: Measure, *, gradients: bool = False
    ) -> Iterator[tuple[list[int], Float[Tensor, "edit token *value"]]]:
        """What `measure` finds on the chosen path, for each batch of texts."""
        if not edits:
            raise InputError("Give at least one edit. Edit(site) changes nothing.")
        require_head(self.module)
        widths = {site: self.sites.width(site) for site in {edit.site for edit in edits}}
        self._parts.require(widths)
        for edit in edits:
            edit.require_fit(inputs.mark_starts[-1], widths[edit.site])
        order = np.argsort([edit.site.last_untouched_layer for edit in edits], kind="stable")
        restore: Any = slice(None) if (np.diff(order) > 0).all() else np.argsort(order).tolist()
        per_call, choice = min(edits_per_call(inputs), len(edits)), None
        recalls = not gradients and self.recall.holds(inputs)

        def work(texts: list[int]) -> Tensor:
            nonlocal choice
            batch, marks = inputs.take(texts), inputs.marks_of(texts)
            ordered = [edits[at].at_marks(marks) for at in order]
            choice = choice or self._paths.choose(
                _with_an_answer(batch), ordered, recalls=recalls, among=inputs
            )
            self.path = choice
            # A cache is updated in place, which a backward pass cannot always follow.
            path = (
                self._paths.plain_hooks
                if gradients and not choice.is_packed
                else self._paths[choice]
            )
            parts = [
                measure(path, batch, ordered[first : first + per_call])
                for first in range(0, len(edits), per_call)
            ]
            return (torch.cat(parts) if len(parts) > 1 else parts[0])[restore]

        tails = zip(inputs.ids, tail_lengths(inputs), strict=True)
        sizes = [len(ids) + (per_call - 1) * tail for ids, tail in tails]
        batched = len(inputs) > 1 and self.may_batch(inputs)
        return self._in_batches(inputs, sizes, work, batched=batched, gradients=gradients)

    def run(self, inputs: Inputs, edits: Sequence[Edit]) -> Scores:
        """Score the answers under each edit, on the fastest path that agrees with plain hooks."""

        def score(path: Path, batch: Inputs, some: list[Edit]) -> Float[Tensor, "edit answer 2"]:
            logits = path(batch, some)
            values = _log_probabilities(logits, batch)
            if batch.foils is None:
                return torch.stack([logits.argmax(2) == _expected(batch, logits.device), values], 2)
            return torch.stack([values > 0, values], dim=2)

        found = np.empty((len(edits), inputs.answer_starts[-1], 2), np.float32)
        for texts, scores in self._edited(inputs, edits, score):
            found[:, inputs.answers_of(texts)] = scores.cpu().numpy()
        return Scores(found[..., 0] > 0, found[..., 1])

    def logits(self, inputs: Inputs, edits: Sequence[Edit]) -> Iterator[tuple[int, Logits]]:
        """As `run`, but each text's number and its whole logits, which stay on the device. A text
        without answers gets those of its last token. The longest text comes first."""
        inputs = _with_an_answer(inputs)
        for texts, logits in self._edited(
            inputs, edits, lambda path, batch, some: path(batch, some)
        ):
            counts = [len(inputs.answers[text]) for text in texts]
            yield from zip(texts, logits.split(counts, dim=1), strict=True)

    def _single_passes(
        self,
        inputs: Inputs,
        work: Callable[[list[int], layouts.Layout], Result],
        *,
        batched: bool,
        gradients: bool = False,
    ) -> Iterator[tuple[list[int], Result]]:
        """`work` on batches with one variant of each text. A prefix runs once, if that is right."""
        lengths = [len(ids) for ids in inputs.ids]

        recalls = not gradients and self.recall.holds(inputs)

        def check(texts: list[int]) -> PathChoice:
            batch = _with_an_answer(inputs.take(texts))
            batch = batch if recalls else batch.marked_everywhere()
            return self._paths.choose(batch, [Edit(Site(0))], recalls=recalls)

        is_packed = False
        if len(inputs.prefix) or recalls:
            require_head(self.module)  # the check compares logits
            self.path = next(self._in_batches(inputs, lengths, check, batched=batched))[1]
            is_packed = self.path.recalls if recalls else self.path.is_packed

        def lay_out_and_work(texts: list[int]) -> Result:
            if is_packed:
                return work(texts, self._paths.packed_layout(inputs.take(texts), recalls=recalls))
            return work(texts, layouts.whole_texts(self.module, inputs.take(texts)))

        sizes = lengths if is_packed else [len(inputs.prefix) + length for length in lengths]
        return self._in_batches(
            inputs, sizes, lay_out_and_work, batched=batched, gradients=gradients
        )

    def read(
        self,
        inputs: Inputs,
        sites: Sequence[Site],
        on_progress: Callable[[int], None] = lambda count: None,
    ) -> BySite:
        """The activations at the marks, as float32. `on_progress` is told of finished texts."""
        sites = list(dict.fromkeys(sites))
        self._parts.require(sites)
        is_safe = self.may_batch(inputs)

        def read(layout: layouts.Layout) -> list[Tensor]:
            with faster_kernels(self.module, self._weights) if is_safe else nullcontext():
                return passes.read_marks(self.module, self.sites, layout, sites, shortcut=is_safe)

        def read_and_keep(texts: list[int], layout: layouts.Layout) -> list[Tensor]:
            cache = DynamicCache()
            arguments = layout.arguments | {
                layouts.cache_argument(self.module): cache,
                "use_cache": True,
            }
            try:
                found = read(replace(layout, arguments=arguments))
            except Exception:  # a family that wants a cache of its own, or no room for one
                self.recall.forget()
                return read(layout)
            self.recall.keep([inputs.ids[text] for text in texts], cache)
            return found

        if not is_safe:
            self.recall.forget()
        is_whole = Site(self.depth - 1) in sites and not len(inputs.prefix)
        can_keep = is_whole and not self.recall.holds(inputs)

        def work(texts: list[int], layout: layouts.Layout) -> list[Tensor]:
            if can_keep and self.recall.awaits([inputs.ids[text] for text in texts]):
                return read_and_keep(texts, layout)
            return read(layout)

        batches = self._single_passes(inputs, work, batched=is_safe)
        found = _gather(inputs, sites, batches, on_progress)
        for site in sorted(sites, key=lambda site: site.layer):
            require_finite(self.module, site.layer, bool(np.isfinite(found[site]).all()))
        return found

    def _require_gradients(self, inputs: Inputs) -> None:
        require_head(self.module)
        if not self._has_gradients:
            self._once(lambda: prove_gradients(self.module, self.sites, inputs), gradients=True)
            self._has_gradients = True

    def gradients(self, inputs: Inputs, sites: Sequence[Site]) -> BySite:
        """Of the log-probability of a text's answers, with respect to each marked activation. One
        backward pass gives those of all the sites."""
        sites = list(dict.fromkeys(sites))

        def work(texts: list[int], layout: layouts.Layout) -> list[Tensor]:
            def objective(logits: Logits) -> Tensor:
                return _log_probabilities(logits, inputs.take(texts)).sum()

            return passes.mark_gradients(self.module, self.sites, layout, sites, objective)

        self._parts.require(sites)
        self._require_gradients(inputs)
        batches = self._single_passes(inputs, work, batched=self.may_batch(inputs), gradients=True)
        return _gather(inputs, sites, batches, lambda count: None)

    def gradients_under(
        self, inputs: Inputs, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "edit mark width"]:
        """As `gradients`, for each edit by itself, at the activations that it leaves at its site.
        The sites must have one width."""
        self._require_gradients(inputs)
        device, width = input_device(self.module), self.sites.width(edits[0].site)

        def gradient(path: Path, batch: Inputs, some: list[Edit]) -> Tensor:
            shifts: Any = np.zeros((len(some), batch.mark_starts[-1], width), np.float32)
            for shift, edit in zip(shifts, some, strict=True):
                shift += 0 if edit.shift is None else edit.shift
            shifts = to_device(torch.from_numpy(shifts), device).requires_grad_()
            shifted = [replace(edit, shift=shift) for edit, shift in zip(some, shifts, strict=True)]
            total = _log_probabilities(path(batch, shifted), batch).sum()
            return torch.autograd.grad(total, shifts)[0]

        found = np.empty((len(edits), inputs.mark_starts[-1], width), np.float32)
        for texts, gradients in self._edited(inputs, edits, gradient, gradients=True):
            found[:, inputs.marks_of(texts)] = gradients.cpu().numpy()
        return found

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """A subspace of each rank."""
        self._parts.require([search.site])
        self._require_gradients(inputs)
        with torch.inference_mode(False):
            return [self._search_rank(inputs, search, rank) for rank in ranks]

    def _search_rank(self, inputs: Inputs, search: Search, rank: int) -> Basis:
        device = input_device(self.module)
        columns = torch.tensor(search.start[:, :rank], dtype=torch.float32, device=device)
        within = columns.new_tensor(search.within)
        optimizer = torch.optim.Adam([columns.requires_grad_()], lr=search.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(search.batches))
        batched = self.may_batch(inputs)
        for step in search.batches:

            def gradient(texts: list[int], layout: layouts.Layout, step: Any = step) -> Tensor:
                chosen = step[texts]
                basis: Any = torch.linalg.qr(within @ columns)[0].T
                swap = Edit.swap(search.site, search.source[inputs.marks_of(chosen)], basis)
                logits = passes.edited_logits(self.module, self.sites, layout, [swap])
                found = _log_probabilities(logits, inputs.take(chosen))[0]
                loss = -found @ found.new_tensor(search.weights[inputs.answers_of(chosen)])
                return torch.autograd.grad(loss / len(step), columns)[0]

            batches = self._single_passes(
                inputs.take(step), gradient, batched=batched, gradients=True
            )
            columns.grad = torch.stack([part for _, part in batches]).sum(dim=0)
            optimizer.step()
            schedule.step()
        return torch.linalg.qr(within @ columns.detach())[0].T.double().cpu().numpy()
