"""The benchmarks on the work of `ask`: its map of swaps, every head, joint swaps, a program's
interchange, and a whole study."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from experiments.api.ask import ask as run_ask
from experiments.ask.method.choices import Choices
from experiments.ask.method.targets import Place, Target
from experiments.ask.program.hypothesis import Hypothesis
from experiments.ask.program.running import load_programs
from experiments.ask.question import read_study_table
from experiments.method.examples import VALIDATION
from experiments.method.pairs import PairedExamples
from experiments.method.together import carried_up, spans
from experiments.tables.columns import read_columns
from experiments.tools.bench import peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Setup
from experiments.tools.bench.subjects import (
    AlignedTexts,
    Loaded,
    agreement_table,
    gpt2,
    indirect_object_table,
    logit_tolerance,
    random_model,
)
from llm_bridge.loading.models import tokenize
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import CLEAN, Edit, Site
from stats.inputs import Inputs, Ragged
from stats.naming import named
from stats.subspace import random_basis

_CPU_ROWS, _GPU_ROWS = 48, 1536  # in a peer's batch: more are no faster
_REPEATED_NAME, _LAST = 10, 14  # positions in the texts about indirect objects


def _beside(
    tools: Sequence[str],
    target: float,
    setup: Setup,
    loaded: Loaded,
    *,
    ours: Callable[[], Float[np.ndarray, "text variant ..."]],
    prompts: Ragged,
    variants: Sequence[peers.Variant],
    words: Sequence[int],
    answer: Callable[[Float[np.ndarray, "text variant word"]], np.ndarray] = np.asarray,
) -> Benchmark:
    """The peers do the first quarter of the texts, and compute only the logits of `words`."""
    narrow = peers.with_few_logits(loaded[0], words)
    peer = partial(
        peers.swapping,
        loaded=(narrow, loaded[1]),
        prompts=prompts,
        variants=variants,
        size=_CPU_ROWS if setup.on_cpu else _GPU_ROWS,
        share=1 / 4,
        answer=answer,
    )
    return Benchmark(
        size=f"{len(prompts)} texts of {len(prompts[0])} tokens, {len(variants)} variants each",
        ours=Entry(ours),
        peers=[peer(tool, target) for tool in tools],
        tolerance=logit_tolerance(narrow, peers.plain_logits(narrow, prompts[0])),
    )


def _swapping(setup: Setup, part: str, count: int, target: float) -> Benchmark:
    """The answers are the margins under each swap."""
    model, tokenizer = gpt2(setup)
    count, length = (2, 4) if setup.small else (count if setup.on_cpu else 8 * count, 16)
    every = tokenize(model, tokenizer, [row.text for row in build_triform()])
    prompts, hooked = [ids[:length] for ids in every[:count]], HookedModel(model)
    heads: Sequence[int | None] = range(hooked.sites.heads) if part == "head" else [None]
    sites = [Site(layer, part, head) for layer in range(hooked.depth) for head in heads]
    bases = [None] if part == "head" else [None, random_basis(1, hooked.sites.width(sites[0]))]
    x = hooked.read(Inputs.at_last_tokens(prompts).marked_everywhere(), sites)
    sources = {site: np.roll(x[site].reshape(count, length, -1), 1, axis=0) for site in sites}
    edits = {
        at: [Edit.swap(site, sources[site][:, at], basis) for site in sites for basis in bases]
        for at in ([length - 1] if part == "head" else range(length))
    }
    answer, foil = prompts[0][:2]

    def margins(position: int) -> Float[np.ndarray, "variant text"]:
        choices = Choices(prompts, [[answer]] * count, [[foil]] * count, np.full(count, position))
        return choices.margins(np.arange(count))(hooked, edits[position])

    return _beside(
        ["nnsight", "TransformerLens"],
        target,
        setup,
        (model, tokenizer),
        ours=lambda: np.vstack([margins(position) for position in edits]).T,
        prompts=prompts,
        variants=[[peers.Swap(at, edit)] for at, each in edits.items() for edit in each],
        words=[answer, foil],
        answer=lambda logits: logits[..., 0] - logits[..., 1],
    )


def swap_map(setup: Setup) -> Benchmark:
    """The whole vector and a subspace, at every layer and position."""
    return _swapping(setup, "block", 4, 3)


def heads(setup: Setup) -> Benchmark:
    """Every head at the last token, with no estimate."""
    return _swapping(setup, "head", 8, 20)


def _indirect_objects(setup: Setup) -> tuple[Loaded, pd.DataFrame, AlignedTexts]:
    table = indirect_object_table(80 if setup.small else 240 if setup.on_cpu else 1920, setup.seed)
    loaded = gpt2(setup)
    return loaded, table, AlignedTexts(loaded, table)


def _joint_shifts(place: Place, span: Sequence[Site], design: PairedExamples) -> Iterator[Edit]:
    fitted = [place.subspace(site, design) for site in span]
    for site, own, basis in zip(span, fitted, carried_up([at.basis for at in fitted]), strict=True):
        target = Target(place, site, own._replace(basis=basis), is_joint=True)
        yield place.here_only(target.edit("shift", design, design.swappable(VALIDATION)))


def joint_swap(setup: Setup) -> Benchmark:
    """As `ask` chooses a span of layers. The answers are the validation rows' margins, without an
    edit and under each span's shift at both the repeated name and the last token."""
    loaded, table, texts = _indirect_objects(setup)
    design = read_study_table(table, None, [], None, setup.seed).design
    places = texts.places([_REPEATED_NAME, _LAST], design.learning_rows)
    variants = [
        [peers.Swap(at, edit) for at in places for edit in _joint_shifts(places[at], span, design)]
        for span in [[], *spans(texts.sites[:-1], 1)]
    ]
    joint = [tuple(swap.edit for swap in variant) for variant in variants]
    rows, words = design.swappable(VALIDATION), np.unique([texts.answers, texts.foils])
    signs = (texts.answers[rows] == words).astype(float) - (texts.foils[rows] == words)
    return _beside(
        ["nnsight", "pyvene"],
        10,
        setup,
        loaded,
        ours=lambda: texts.at(list(places)).margins(rows)(texts.hooked, joint).T,
        prompts=texts.prompts[rows].tolist(),
        variants=variants,
        words=words.tolist(),
        answer=lambda logits: np.einsum("tvw,tw->tv", logits, signs[: len(logits)]),
    )


def _other_name(row: Mapping[str, str]) -> str:
    return row["two"] if named("repeated", row["label"]) == "first" else row["one"]


def interchange(setup: Setup) -> Benchmark:
    """As `ask --program` chooses a layer. The answers are the logits of all the names on the
    validation pairs, under each layer's swap and shift at the last token."""
    loaded, table, texts = _indirect_objects(setup)
    columns = read_columns(table.drop(columns=["answer", "foil"]), None)
    (step,) = Hypothesis(columns, load_programs(_other_name), [], setup.seed).steps
    design, pairs = step.table.design, step.sets["validation"]
    place, edits = texts.places([_LAST], design.learning_rows)[_LAST], []
    for site in texts.sites:
        target = Target(place, site, step.fit(place.x[site], is_final=False))
        edits += [target.edit(at, design, pairs.base, pairs.source) for at in ("subspace", "shift")]
    words = np.unique(texts.answers)

    def ours() -> np.ndarray:
        logits = place.choices.of_options(pairs.base, words[:, None].tolist(), as_logits=True)
        return logits(texts.hooked, list(map(place.here_only, edits))).swapaxes(0, 1)

    return _beside(
        ["nnsight", "pyvene"],
        10,
        setup,
        loaded,
        ours=ours,
        prompts=texts.prompts[pairs.base].tolist(),
        variants=[[peers.Swap(_LAST, edit)] for edit in edits],
        words=words.tolist(),
    )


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
