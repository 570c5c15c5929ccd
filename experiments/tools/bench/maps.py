"""The benchmarks on the work of `ask`: its map of swaps, every head, and a whole study."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from experiments.api.ask import ask as run_ask
from experiments.ask.method.choices import Choices
from experiments.tools.bench import peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup
from experiments.tools.bench.subjects import agreement_table, gpt2, logit_tolerance, random_model
from llm_bridge.loading.models import tokenize
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import CLEAN, Edit, Site
from stats.inputs import Inputs
from stats.subspace import random_basis

_CPU_ROWS, _GPU_ROWS = 48, 1536  # in a peer's batch: more are no faster


def _swapping(setup: Setup, part: str, count: int, target: float) -> Benchmark:
    """The answers are the margins under each swap. The peers do the first of the texts."""
    model, tokenizer = gpt2(setup)
    count, length = (2, 4) if setup.small else (count if setup.on_cpu else 8 * count, 16)
    every = tokenize(model, tokenizer, [row.text for row in build_triform()])
    prompts, hooked = [ids[:length] for ids in every[:count]], HookedModel(model)
    heads: Sequence[int | None] = range(hooked.sites.heads) if part == "head" else [None]
    sites = [Site(layer, part, head) for layer in range(hooked.depth) for head in heads]
    positions = [length - 1] if part == "head" else range(length)
    bases = [None] if part == "head" else [None, random_basis(1, hooked.sites.width(sites[0]))]
    x = hooked.read(Inputs.at_last_tokens(prompts).marked_everywhere(), sites)
    sources = {site: np.roll(x[site].reshape(count, length, -1), 1, axis=0) for site in sites}
    swaps = [
        peers.Swap(site, position, sources[site][:, position], basis)
        for site in sites
        for position in positions
        for basis in bases
    ]
    answer, foil = prompts[0][:2]
    choices = Choices(prompts, [[answer]] * count, [[foil]] * count, None)

    def ours() -> np.ndarray:
        found = np.empty((count, len(swaps)))
        for position in positions:
            here = [at for at, swap in enumerate(swaps) if swap.position == position]
            edits = [Edit.swap(swaps[at].site, swaps[at].source, swaps[at].basis) for at in here]
            there = replace(choices, positions=np.full(count, position))
            found[:, here] = there.margins(np.arange(count))(hooked, edits).T
        return found

    narrow = peers.with_two_logits(model, [answer, foil])
    entry = partial(
        peers.swapping,
        model=narrow,
        prompts=prompts[: max(1, count // 4)],
        swaps=swaps,
        size=_CPU_ROWS if setup.on_cpu else _GPU_ROWS,
        answer=lambda logits: logits[..., 0] - logits[..., 1],
    )
    return Benchmark(
        size=f"{count} texts of {length} tokens, {len(swaps)} swaps each",
        ours=Entry(ours),
        peers=[
            Peer("nnsight", lambda: entry(peers.nnsight_forward(narrow)), target),
            Peer("TransformerLens", lambda: entry(peers.lens_forward(narrow, tokenizer)), target),
        ],
        tolerance=logit_tolerance(model, peers.plain_logits(narrow, prompts[0])),
    )


def swap_map(setup: Setup) -> Benchmark:
    """The whole vector and a subspace, at every layer and position."""
    return _swapping(setup, "block", 4, 3)


def heads(setup: Setup) -> Benchmark:
    """Every head at the last token, with no estimate."""
    return _swapping(setup, "head", 8, 20)


def ask(setup: Setup) -> Benchmark:
    """`ask` from an empty folder to the report. Each text's answer is the one that the random
    model prefers, so that it can do the task and every swap runs."""
    model, tokenizer = random_model("llama", setup)
    table = agreement_table(40 if setup.small else 200, setup.seed)
    words, prompts = np.array(["is", "a"]), tokenize(model, tokenizer, table["text"].tolist())
    first, second = (tokenizer(f" {word}").input_ids for word in words)
    last = np.array([len(ids) - 1 for ids in prompts])
    choices = Choices(prompts, [first] * len(table), [second] * len(table), last)
    margins = partial(choices.margins(np.arange(len(table))), HookedModel(model), [CLEAN])
    prefers_second = (margins()[0] < 0).astype(int)
    table = table.assign(answer=words[prefers_second], foil=words[1 - prefers_second])

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
            preset, at = ("smoke", "last") if setup.small else ("quick", None)
            result = run_ask(table, model, tokenizer, at=at, out=folder, preset=preset)
        if "subspace" not in set(result.sites["measure"]):
            raise RuntimeError("Nothing was swapped, so the time would mean nothing.")

    return Benchmark(
        size=f"{len(table)} texts, a Llama of {model.num_parameters():,} random weights",
        ours=Entry(ours, warm_up=margins),
    )
