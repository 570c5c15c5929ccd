"""Swaps, extraction and alignment search, as an expert would write them with other tools.

The model is frozen, and computes logits at the last position only, or not at all.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import groupby, islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from experiments.tools.bench.benchmark import Entry, Peer
from llm_bridge.forward.batches import in_batches
from llm_bridge.forward.layouts import pad_right
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import input_device, rows_per_call
from llm_bridge.loading.models import Model, Tokenizer, find_blocks
from stats.edits import Edit, Site
from stats.inputs import Ragged as Prompts
from stats.subspace import Basis

Ids = Int[Tensor, "batch seq"]
Place = tuple[int, str]
"""A layer, and `block` for its output or `head` for the outputs of all its heads."""
Write = Callable[[Tensor], None]
"""Changes the activations `[batch, seq, ...]` of a place, in place."""
Forward = Callable[[Ids, Mapping[Place, Write]], Float[Tensor, "batch vocab"]]
"""Gives the last position's logits. The places come in the order in which the model runs them."""

_LAST_ONLY = {"logits_to_keep": 1, "use_cache": False}
# With one epoch, the cheapest of some twenty tried that come near our held-out effect.
SEARCH_PAIRS, _SEARCH_BATCH, _SEARCH_RATE = 172, 4, 0.004


class Swap(NamedTuple):
    position: int
    edit: Edit
    """It has a vector for each text."""


Variant = Sequence[Swap]
"""The swaps that act in one pass."""


class SearchPairs(NamedTuple):
    bases: Ids
    sources: Ids
    targets: Int[Tensor, " batch"]
    """Which of the two logits should lead after the swap."""


Search = Callable[[int, int, SearchPairs], Basis]
"""Takes a layer and a position, and gives one direction."""


def _hidden(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def with_few_logits(model: Model, tokens: Sequence[int]) -> Model:
    """A copy whose head computes only the logits of these tokens."""
    narrow = copy.deepcopy(model).requires_grad_(False)
    rows = narrow.get_output_embeddings().weight[list(tokens)]
    head = torch.nn.Linear(rows.shape[1], len(rows), bias=False)
    head.weight = torch.nn.Parameter(rows, requires_grad=False)
    narrow.set_output_embeddings(head.eval())
    return narrow


@torch.no_grad()
def plain_logits(model: Model, prompt: Sequence[int]) -> Float[np.ndarray, "seq vocab"]:
    return model(torch.tensor([prompt], device=input_device(model))).logits[0].float().cpu().numpy()


def _hooks_forward(model: Model, **arguments: Tensor) -> Forward:
    """Edit the blocks' outputs with PyTorch's forward hooks."""
    blocks = find_blocks(model)

    def hook(write: Write, block: Any, inputs: Any, output: Any) -> None:
        write(_hidden(output))

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        with ExitStack() as undo:
            for (layer, _), write in writes.items():
                undo.enter_context(blocks[layer].register_forward_hook(partial(hook, write)))
            return model(ids, **arguments, **_LAST_ONLY).logits[:, -1]

    return forward


def _traced(model: Model) -> tuple[Any, Callable[[torch.nn.Module], Any]]:
    """A copy of the model under nnsight, and what finds there a module of the original."""
    from nnsight import NNsight

    traced = NNsight(copy.deepcopy(model))
    paths = {module: name.split(".") for name, module in model.named_modules()}
    return traced, lambda module: reduce(getattr, paths[module], traced)


def _nnsight_forward(model: Model) -> Forward:
    """Edit inside an nnsight trace."""
    (traced, find), sites = _traced(model), Sites(model)

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        modules = [
            find(sites.module(Site(layer, part, 0 if part == "head" else None)))
            for layer, part in writes
        ]
        with traced.trace(ids, **_LAST_ONLY):
            for module, ((_, part), write) in zip(modules, writes.items(), strict=True):
                write(module.input if part == "head" else _hidden(module.output))
            logits = traced.output.logits[:, -1].save()
        return logits

    return forward


def _lens_bridge(model: Model, tokenizer: Tokenizer) -> Any:
    """A copy of the model under TransformerLens."""
    from transformer_lens import TransformerBridge

    return TransformerBridge.boot_transformers(
        model.name_or_path or model.config.model_type,
        hf_model=copy.deepcopy(model),
        tokenizer=copy.deepcopy(tokenizer),
        device=input_device(model),
        dtype=model.dtype,
    )


def _lens_forward(model: Model, tokenizer: Tokenizer) -> Forward:
    """Edit with TransformerLens's hooks."""
    bridge, names = _lens_bridge(model, tokenizer), {"block": "hook_out", "head": "attn.hook_z"}

    def change(write: Write, hidden: Tensor, hook: Any) -> Tensor:
        write(hidden)
        return hidden

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        hooks = [
            (f"blocks.{layer}.{names[part]}", partial(change, write))
            for (layer, part), write in writes.items()
        ]
        return bridge.run_with_hooks(ids, fwd_hooks=hooks, **_LAST_ONLY)[:, -1]

    return forward


def _pyvene_forward(model: Model) -> Forward:
    """Edit the blocks' outputs with functions, since pyvene's classes have one basis a batch."""
    import pyvene

    wanted: dict[Place, Write] = {}

    def place(layer: int) -> dict[str, Any]:
        def change(hidden: Tensor, source: None) -> Tensor:
            if write := wanted.get((layer, "block")):
                write(hidden)
            return hidden

        return {"layer": layer, "component": "block_output", "intervention": change}

    places = [place(layer) for layer in range(len(find_blocks(model)))]
    wrapped = pyvene.IntervenableModel(places, copy.deepcopy(model))

    def forward(ids: Ids, writes: Mapping[Place, Write]) -> Tensor:
        wanted.clear()
        wanted.update(writes)
        return wrapped({"input_ids": ids, **_LAST_ONLY})[1].logits[:, -1]

    return forward


def _write_of(swaps: Sequence[tuple[int, Swap]], model: Model) -> Write:
    """All of one place's swaps at once. Each comes with its row, and has that row's vector."""
    tensor, edits = partial(torch.tensor, device=input_device(model)), [at.edit for _, at in swaps]
    index = tensor([(row, at.position, at.edit.site.head or 0) for row, at in swaps]).unbind(1)
    width = Sites(model).width(edits[0].site)

    def stacked(field: str) -> Float[Tensor, "swap k width"]:
        arrays = [getattr(edit, field) for edit in edits]
        filled = [np.zeros((1, width)) if array is None else array for array in arrays]
        return pad_sequence([tensor(at, dtype=model.dtype) for at in filled], batch_first=True)

    basis, source, shift = stacked("read"), stacked("toward"), stacked("shift")
    is_whole = tensor([at.read is None and at.shift is None for at in edits])[:, None, None]

    def write(hidden: Tensor) -> None:
        slices = hidden.flatten(2).unflatten(2, (-1, width))  # a block has one slice
        x = slices[index][:, None]
        partly = x + (source - x) @ basis.mT @ basis + shift
        slices[index] = torch.where(is_whole, source, partly)[:, 0]

    return write


def _batches(
    model: Model, prompts: Prompts, variants: Sequence[Variant], size: int
) -> Iterator[tuple[Ids, dict[Place, Write]]]:
    """A row for each text and variant, `size` of them a pass. None needs padding."""
    every = product(range(len(prompts)), variants)
    for _, of_length in groupby(every, lambda row: len(prompts[row[0]])):
        while rows := list(islice(of_length, size)):
            by_place: dict[Place, list[tuple[int, Swap]]] = defaultdict(list)
            for row, (text, variant) in enumerate(rows):
                for position, edit in variant:
                    own = Swap(position, edit.at_marks(np.array([text])))
                    by_place[edit.site.layer, edit.site.part].append((row, own))
            ids = torch.tensor([prompts[text] for text, _ in rows], device=input_device(model))
            yield ids, {place: _write_of(by_place[place], model) for place in sorted(by_place)}


def swapping(
    name: str,
    target: float,
    *,
    loaded: tuple[Model, Tokenizer],
    prompts: Prompts,
    variants: Sequence[Variant],
    size: int,
    share: float = 1,
    answer: Callable[[Float[np.ndarray, "text variant vocab"]], np.ndarray] = np.asarray,
) -> Peer:
    """The named tool runs each variant of the first `share` of the prompts."""
    (model, tokenizer), some = loaded, prompts[: math.ceil(share * len(prompts))]
    make_forward: Mapping[str, Callable[[Model], Forward]] = {
        "nnsight": _nnsight_forward,
        "pyvene": _pyvene_forward,
        "TransformerLens": partial(_lens_forward, tokenizer=tokenizer),
        "a forward a variant": _hooks_forward,
    }

    def prepare() -> Entry:
        forward = torch.no_grad()(make_forward[name](model))
        batches = list(_batches(model, some, variants, size))

        def run() -> np.ndarray:
            logits = torch.cat([forward(*batch) for batch in batches])
            return answer(logits.unflatten(0, (len(some), -1)).float().cpu().numpy())

        return Entry(run, lambda: forward(*batches[0]).cpu(), share=len(some) / len(prompts))

    return Peer(name, prepare, target)


@torch.no_grad()
def patch_each_text(
    model: Model, prompts: Prompts, layer: int, vectors: Float[np.ndarray, "text width"]
) -> Float[np.ndarray, "text vocab"]:
    """One batch, padded on the left so that all the last tokens share a column."""
    longest, device = max(map(len, prompts)), input_device(model)
    ids = torch.tensor([[0] * (longest - len(text)) + list(text) for text in prompts]).to(device)
    padding = torch.tensor([longest - len(text) for text in prompts], device=device)
    positions = torch.arange(longest, device=device) - padding[:, None]
    patches = torch.from_numpy(vectors).to(device, model.dtype)

    def patch(hidden: Tensor) -> None:
        hidden[:, -1] = patches

    mask = (positions >= 0).long()
    forward = _hooks_forward(model, attention_mask=mask, position_ids=positions.clamp(min=0))
    return forward(ids, {(layer, "block"): patch}).float().cpu().numpy()


@torch.no_grad()
def extract_by_hooks(model: Model, prompts: Prompts) -> Float[np.ndarray, "text layer width"]:
    """Each block's last-token output, from one pass for each prompt."""
    found: list[Tensor] = []

    def keep(hidden: Tensor) -> None:
        found.append(hidden[0, -1].clone())

    forward = _hooks_forward(model)
    reads = {(layer, "block"): keep for layer in range(len(find_blocks(model)))}
    for ids in prompts:
        forward(torch.tensor([ids], device=input_device(model)), reads)
    return torch.stack(found).unflatten(0, (len(prompts), -1)).float().cpu().numpy()


def nnsight_extractor(model: Model) -> Callable[[Prompts], Float[np.ndarray, "text layer width"]]:
    """In batches of similar lengths, as large as ours, and stopping after the last block."""
    traced, find = _traced(model)
    blocks = [find(block) for block in find_blocks(model)]

    @torch.no_grad()
    def last_tokens(prompts: Sequence[Sequence[int]]) -> np.ndarray:
        rows = range(len(prompts))
        ends = [len(ids) - 1 for ids in prompts]
        batch = pad_right(prompts, input_device(model))
        found = []
        with traced.trace(batch, **_LAST_ONLY) as tracer:
            for block in blocks:
                found.append(_hidden(block.output)[rows, ends])
            tracer.stop()
        return torch.stack(found, dim=1).float().cpu().numpy()

    def extract(prompts: Prompts) -> np.ndarray:
        batches = in_batches(
            [len(ids) for ids in prompts],
            rows_per_call(model),
            lambda rows: last_tokens([prompts[row] for row in rows]),
        )
        order, parts = zip(*batches, strict=True)
        return np.concatenate(parts)[np.argsort(np.concatenate(order))]

    return extract


def lens_search(model: Model, tokenizer: Tokenizer) -> Search:
    from transformer_lens.tools.analysis.interchange import fit_das

    bridge = _lens_bridge(model, tokenizer).eval()

    def search(layer: int, position: int, pairs: SearchPairs) -> Basis:
        positions = torch.full((len(pairs.bases),), position)
        found = fit_das(
            bridge,
            f"blocks.{layer}.hook_out",
            *pairs,
            lambda ids: bridge(ids, use_cache=False)[:, -1],
            rank=1,
            base_positions=positions,
            source_positions=positions,
            epochs=1,
            batch_size=_SEARCH_BATCH,
            lr=_SEARCH_RATE,
        )
        return found.basis.T.double().cpu().numpy()

    return search


def pyvene_search(model: Model) -> Search:
    """The sources' activations are collected once, and not again in each step."""
    import pyvene

    model = copy.deepcopy(model)

    def search(layer: int, position: int, pairs: SearchPairs) -> Basis:
        torch.manual_seed(0)
        place = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
        kind = {"intervention_type": pyvene.LowRankRotatedSpaceIntervention}
        wrapped = pyvene.IntervenableModel(place | kind, model)
        wrapped.set_device(model.device)
        (intervention,) = wrapped.interventions.values()
        optimizer = torch.optim.Adam(intervention.parameters(), lr=_SEARCH_RATE)
        read: list[Tensor] = []
        with (
            torch.no_grad(),
            find_blocks(model)[layer].register_forward_hook(
                lambda _, __, output: read.append(output[:, position : position + 1])
            ),
        ):
            model(pairs.sources, use_cache=False)
        order = np.random.default_rng(0).permutation(len(pairs.bases))
        for rows in torch.from_numpy(order).split(_SEARCH_BATCH):
            _, output = wrapped(
                {"input_ids": pairs.bases[rows]},
                unit_locations={"base": position},
                source_representations=read[0][rows],
                use_cache=False,
            )
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(output.logits[:, -1], pairs.targets[rows]).backward()
            optimizer.step()
        return intervention.rotate_layer.weight.detach().T.double().cpu().numpy()

    return search
