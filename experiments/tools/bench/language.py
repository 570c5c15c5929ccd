"""The benchmarks on language models: patching, extraction, steering, and a whole study."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from experiments.fars.commands import run_study
from experiments.fars.options import Options, load_design
from experiments.fars.stages.model_stages import ModelStages
from experiments.language_models.language_model import Loaded
from experiments.language_models.loading import evenly_spaced
from experiments.language_models.steering import FoundSubspace
from experiments.tools.bench import peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup
from experiments.tools.bench.subjects import gpt2, logit_tolerance, random_model, torch_rate
from llm_bridge.forward.generation import continue_prompts
from llm_bridge.last_token import extract, patched_logits, read_last_tokens
from llm_bridge.loading.models import find_blocks, text_config, tokenize
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import Edit, Site
from stats.inputs import Inputs
from stats.subspace import random_basis

_PROMPT_TOKENS = 37


def _block_flops(module: torch.nn.Module) -> int:
    """For one token: two operations for each weight of a matrix, and none for attention."""
    return 2 * sum(weights.numel() for weights in module.parameters() if weights.ndim > 1)


def patching(setup: Setup) -> Benchmark:
    model, tokenizer = gpt2(setup)
    count, each = (2, 2) if setup.small else (2, 16) if setup.on_cpu else (16, 16)
    every = tokenize(model, tokenizer, [row.text for row in build_triform()])
    prompts = sorted(every, key=lambda ids: abs(len(ids) - _PROMPT_TOKENS))[:count]
    depth = len(find_blocks(model))
    layers = np.repeat(evenly_spaced(depth, 8), each)
    hooked = HookedModel(model)  # its first call checks it against plain hooks
    clean = read_last_tokens(hooked, prompts)[:, layers]
    noise = np.random.default_rng(setup.seed).normal(size=clean.shape)
    vectors = (clean + 0.3 * noise * clean.std(axis=-1, keepdims=True)).astype(np.float32)
    edits = [Edit.swap(Site(layer), vectors[:, at]) for at, layer in enumerate(layers.tolist())]
    variants = [[peers.Swap(-1, edit)] for edit in edits]
    peer = partial(peers.swapping, loaded=(model, tokenizer), prompts=prompts, variants=variants)
    # On a CPU, 32 copies of a prompt already fill the matrix units.
    size = 32 if setup.on_cpu else len(layers)
    config, block = text_config(model), _block_flops(find_blocks(model)[0])
    passes = depth * sum(map(len, prompts)) + count * (depth - 1 - layers).sum()
    head = 2 * config.hidden_size * config.vocab_size * count * len(layers)
    return Benchmark(
        size=f"{count} prompts of {np.mean([*map(len, prompts)]):.0f} tokens, "
        f"{len(set(layers))} layers × {each} variants",
        ours=Entry(partial(hooked.logits, Inputs.at_last_tokens(prompts), edits)),
        peers=[
            peer("nnsight", 20, size=size),
            peer("TransformerLens", 20, size=size),
            peer("a forward a variant", 60, size=1),
        ],
        tolerance=logit_tolerance(model, peers.plain_logits(model, prompts[0])),
        flops=block * passes + head,
        rate=partial(torch_rate, model, setup),
    )


def extraction(setup: Setup) -> Benchmark:
    model, tokenizer = gpt2(setup)
    texts = [row.text for row in build_triform()][:: 27 if setup.small else 1]
    prompts, blocks = tokenize(model, tokenizer, texts), find_blocks(model)

    def entry(read: Callable[[list[list[int]]], np.ndarray]) -> Entry:
        return Entry(partial(read, prompts), warm_up=partial(read, prompts[:12]))

    tokens = sum(map(len, prompts))
    spared = _block_flops(getattr(blocks[-1], "mlp", torch.nn.Identity())) * (tokens - len(texts))
    return Benchmark(
        size=f"{len(texts)} stimuli, {tokens:,} tokens",
        ours=entry(partial(read_last_tokens, HookedModel(model))),
        peers=[
            Peer("a forward a text", lambda: entry(partial(peers.extract_by_hooks, model)), 3),
            Peer("nnsight", lambda: entry(peers.nnsight_extractor(model)), 1),
        ],
        tolerance=logit_tolerance(model, extract(model, tokenizer, texts[:4])),
        flops=_block_flops(blocks) * tokens - spared,
        rate=partial(torch_rate, model, setup),
    )


def single_edits(setup: Setup) -> Benchmark:
    """`patched_logits` on many texts, which can share no work."""
    model, tokenizer = gpt2(setup)
    every = tokenize(model, tokenizer, [row.text for row in build_triform() if row.form == "en"])
    lengths, layer = np.resize(range(5, 10), 6 if setup.small else 96), len(find_blocks(model)) // 2
    texts = [tokenizer.decode(ids[:length]) for length, ids in zip(lengths, cycle(every))]
    vectors = np.roll(extract(model, tokenizer, texts)[:, layer], 1, axis=0)

    def batched_hook() -> np.ndarray:
        prompts = tokenizer(texts).input_ids
        return peers.patch_each_text(model, prompts, layer, vectors)

    return Benchmark(
        size=f"{len(texts)} texts of 5 to 9 tokens, with one edit each",
        ours=Entry(partial(patched_logits, model, tokenizer, texts, layer, vectors)),
        peers=[Peer("one batched hook", lambda: Entry(batched_hook), 1)],
        tolerance=logit_tolerance(model, batched_hook()),
        repeats=7,
    )


def steering(setup: Setup) -> Benchmark:
    """Strength 0 does all the work of any other, and must write the plain model's tokens."""
    model, tokenizer = gpt2(setup)
    count, new_tokens = (2, 3) if setup.small else (8, 32)
    texts = [row.text for row in build_triform() if row.form == "en"][:count]
    prompts = [ids[:8] for ids in tokenize(model, tokenizer, texts)]
    basis = random_basis(1, text_config(model).hidden_size, seed=setup.seed)
    site = Site(len(find_blocks(model)) // 2)
    subspace = FoundSubspace(site, basis, {"one": basis[0], "other": -basis[0]})

    def plain() -> np.ndarray:
        written = continue_prompts(model, prompts, new_tokens=new_tokens, temperature=0, seed=0)
        return np.concatenate(written)

    def steered() -> np.ndarray:
        with subspace.steer(model, toward="one", strength=0):
            return plain()

    return Benchmark(
        size=f"{count} prompts, {new_tokens} new tokens each",
        ours=Entry(steered),
        peers=[Peer("unsteered generation", lambda: Entry(plain), 1 / 1.1)],
        repeats=7,
    )


def study(setup: Setup) -> Benchmark:
    """`llm-study` from an empty folder to the report, with its untrained control."""
    model, tokenizer = random_model("llama", setup)
    options = Options(seed=setup.seed)
    if setup.small:
        options = Options(
            seed=setup.seed, preset="smoke", pairs="en-math", layers=1, protocol="paper"
        )
    stages = ModelStages(Loaded(model, tokenizer, "random-llama"), options, load_design(options))

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            run_study(stages, Path(folder))

    return Benchmark(
        size=f"a Llama of {model.num_parameters():,} random weights, in {stages.source.dtype}",
        ours=Entry(ours, warm_up=lambda: extract(model, tokenizer, ["1 + 1"])),
        most_seconds=60,
    )
