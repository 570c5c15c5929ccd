"""The benchmark on learned directions: one for each layer and position of Pythia-70m."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from experiments.ask.method.learned import LearnedSubspaces, search_rows
from experiments.ask.question import read_study_table
from experiments.method.examples import FIT, TEST
from experiments.tools.bench import peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup
from experiments.tools.bench.subjects import AlignedTexts, agreement_table, pythia
from llm_bridge.forward.state import input_device
from stats.edits import Edit, Site
from stats.subspace import Basis

Directions = dict[tuple[int, Site], Basis]
"""By position and site."""

_POSITIONS = (1, 2, 3, 4)  # from the subject to the last word


def learned(setup: Setup) -> Benchmark:
    model, tokenizer = pythia(setup)
    table = agreement_table(24 if setup.small else 400, setup.seed)
    texts = AlignedTexts((model, tokenizer), table)
    design = read_study_table(table, None, [], None, setup.seed).design
    # A swap in the last block can reach the answer only from the last word.
    sites = {at: texts.sites if at == _POSITIONS[-1] else texts.sites[:-1] for at in _POSITIONS}
    every = [(position, site) for position in _POSITIONS for site in sites[position]]
    searched = search_rows(design)

    def learn(*, refine: bool) -> Directions:
        """As `ask` does, with the reading that it needs. By default it does not refine."""
        places = texts.places(_POSITIONS, design.learning_rows if refine else design.rows(FIT))
        marks = [place.tokens for place in places.values()]
        slopes = texts.at(_POSITIONS).gradients_at(texts.hooked, searched, texts.sites, marks)
        found: Directions = {}
        for (position, place), gradients in zip(places.items(), slopes, strict=True):
            x = {site: place.x[site] for site in sites[position]}
            search = LearnedSubspaces(place.model, place.choices, x, gradients, design, 1)
            found |= {(position, site): at for site, at in search.learn(refine=refine).items()}
        return found

    def held_out_effect(directions: Directions) -> float:
        """The mean over the sites, on the test groups. 1 reverses the model's choice."""
        rows, effects = design.swappable(TEST), []
        for position, place in texts.places(_POSITIONS, rows).items():
            edits = {
                site: Edit.swap(
                    site, place.x[site][design.sources[rows]], directions[position, site]
                )
                for site in sites[position]
            }
            clean, drops = place.choices.drops(place.model, rows, edits)
            effects += [found.mean() / (2 * np.abs(clean).mean()) for found in drops.values()]
        return float(np.mean(effects))

    def entry(search: peers.Search) -> Entry:
        def run(places: Sequence[tuple[int, Site]], rows: np.ndarray) -> Directions:
            tensor, sources = (
                partial(torch.tensor, device=input_device(model)),
                design.sources[rows],
            )
            parts = texts.prompts[rows], texts.prompts[sources], design.labels[sources]
            pairs = peers.SearchPairs(*map(tensor, parts))
            return {(at, site): search(site.layer, at, pairs) for at, site in places}

        warm_up = partial(run, every[:1], searched[:4])
        return Entry(partial(run, every, searched[: peers.SEARCH_PAIRS]), warm_up)

    verbs = [texts.answers[design.labels == label][0, 0] for label in (0, 1)]
    narrow = peers.with_few_logits(model, verbs)
    return Benchmark(
        size=f"{len(table)} texts of 5 tokens, {len(every)} sites",
        ours=Entry(partial(learn, refine=False)),
        peers=[
            Peer("TransformerLens", lambda: entry(peers.lens_search(narrow, tokenizer)), 20),
            Peer("pyvene", lambda: entry(peers.pyvene_search(narrow)), 20),
            Peer("our refinement", lambda: Entry(partial(learn, refine=True))),
        ],
        score=held_out_effect,
        tolerance=0.01,
        repeats=1,
    )
