"""The benchmark on learned directions: one for each layer and position of Pythia-70m."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from experiments.ask.method.choices import Choices
from experiments.ask.method.learned import LearnedSubspaces, search_rows
from experiments.ask.question import read_study_table
from experiments.method.examples import FIT, TEST
from experiments.method.model import BySite
from experiments.tools.bench import peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup
from experiments.tools.bench.subjects import agreement_table, pythia
from llm_bridge.forward.state import input_device
from llm_bridge.loading.models import Model, Tokenizer
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.inputs import Inputs
from stats.subspace import Basis

Directions = dict[tuple[int, Site], Basis]
"""By position and site."""

_POSITIONS = (1, 2, 3, 4)  # from the subject to the last word


class AgreementMap:
    """Texts with a token for each word, and the places at which a swap can reach the answer."""

    def __init__(self, model: Model, tokenizer: Tokenizer, texts: int, seed: int) -> None:
        table = agreement_table(texts, seed)
        self._design = read_study_table(table, None, [], None, seed).design

        def tokens(text: str) -> list[int]:
            first, *rest = text.split()
            words = [first, *(f" {word}" for word in rest)]
            return [ids[-1] for ids in tokenizer(words).input_ids]

        verbs = [" are", " is"]  # in the order of the labels, plural and singular
        self.words = [ids[-1] for ids in tokenizer(verbs).input_ids]
        answers = np.take(self.words, self._design.labels)[:, None].tolist()
        foils = np.take(self.words, 1 - self._design.labels)[:, None].tolist()
        self._choices = Choices([tokens(text) for text in table["text"]], answers, foils, None)
        self._hooked = HookedModel(model)
        self._sites = [Site(layer) for layer in range(self._hooked.depth)]
        self.places = [
            (position, site)
            for position in _POSITIONS
            for site in (self._sites if position == _POSITIONS[-1] else self._sites[:-1])
        ]

    def _at(self, position: int) -> Choices:
        return replace(self._choices, positions=np.full(len(self._choices.prompts), position))

    def _read(self, rows: np.ndarray) -> dict[int, BySite]:
        """By position. The other rows hold zeros."""
        prompts = [self._choices.prompts[row] for row in rows]
        inputs = Inputs(prompts, [_POSITIONS] * len(rows), [[]] * len(rows))
        found: dict[int, BySite] = {position: {} for position in _POSITIONS}
        for site, x in self._hooked.read(inputs, self._sites).items():
            for offset, position in enumerate(_POSITIONS):
                if (position, site) in self.places:
                    values = np.zeros((len(self._choices.prompts), x.shape[1]), np.float32)
                    values[rows] = x[offset :: len(_POSITIONS)]
                    found[position][site] = values
        return found

    def learn(self, *, refine: bool = True) -> Directions:
        """As `ask` does, with the reading of the activations that it needs."""
        design = self._design
        found: Directions = {}
        rows = search_rows(design)
        x = self._read(np.flatnonzero(design.splits != TEST) if refine else design.rows(FIT))
        marks = [np.full(len(design.labels), position) for position in _POSITIONS]
        slopes = self._choices.gradients_at(self._hooked, rows, self._sites, marks)
        for position, gradients in zip(_POSITIONS, slopes, strict=True):
            there = self._at(position)
            search = LearnedSubspaces(self._hooked, there, x[position], gradients, design, 1)
            found |= {
                (position, site): basis for site, basis in search.learn(refine=refine).items()
            }
        return found

    def pairs(self, count: int) -> peers.SearchPairs:
        """The first of those that `learn` is given."""
        ids = torch.tensor(self._choices.prompts, device=input_device(self._hooked.module))
        rows = search_rows(self._design)[:count]
        sources = self._design.sources[rows]
        return peers.SearchPairs(
            ids[rows], ids[sources], ids.new_tensor(self._design.labels[sources])
        )

    def held_out_effect(self, directions: Directions) -> float:
        """The mean over the places, on the test groups. 1 reverses the model's choice."""
        rows, effects = self._design.swappable(TEST), []
        for position, x in self._read(rows).items():
            sources = self._design.sources[rows]
            edits = {at: Edit.swap(at, x[at][sources], directions[position, at]) for at in x}
            clean, drops = self._at(position).drops(self._hooked, rows, edits)
            effects += [found.mean() / (2 * np.abs(clean).mean()) for found in drops.values()]
        return float(np.mean(effects))


def learned(setup: Setup) -> Benchmark:
    model, tokenizer = pythia(setup)
    texts = 24 if setup.small else 400
    subject = AgreementMap(model, tokenizer, texts, setup.seed)
    narrow = peers.with_two_logits(model, subject.words)

    def entry(search: peers.Search) -> Entry:
        def run(places: Sequence[tuple[int, Site]], pairs: peers.SearchPairs) -> Directions:
            return {(at, site): search(site.layer, at, pairs) for at, site in places}

        few, every = subject.pairs(4), subject.pairs(peers.SEARCH_PAIRS)
        return Entry(partial(run, subject.places, every), partial(run, subject.places[:1], few))

    return Benchmark(
        size=f"{texts} texts of 5 tokens, {len(subject.places)} sites",
        ours=Entry(subject.learn),
        peers=[
            Peer("TransformerLens", lambda: entry(peers.lens_search(narrow, tokenizer)), 20),
            Peer("pyvene", lambda: entry(peers.pyvene_search(narrow)), 20),
            Peer("our closed form alone", lambda: Entry(partial(subject.learn, refine=False))),
        ],
        score=subject.held_out_effect,
        tolerance=0.01,
        repeats=1,
    )
