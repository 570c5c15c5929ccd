"""The features of a sparse autoencoder as a direction: those that a user names, or the best few."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Int

from experiments.ask.method.targets import DRAWS, Supplied
from experiments.ask.question import StudyTable
from experiments.ask.supplied.directions import Direction, with_random_controls
from experiments.directions.autoencoder import CONFIG, WEIGHTS, Autoencoder, Encoder
from experiments.directions.vectors import span_of
from experiments.method.examples import FIT, Codes
from experiments.method.model import BySite
from experiments.run_folder.files import digest, file_hash
from stats.checks import Matrix
from stats.edits import Site
from stats.errors import InputError
from stats.subspace import Basis

_SPARE, _MOST_PICKED = 2, 16  # features: beyond one for each label, and in all
_MOST_ROWS, _ROWS_A_PASS = 512, 64


def best_features(encode: Encoder, x: Matrix, labels: Codes) -> Int[np.ndarray, " picked"]:
    """Those whose mean differs most between the labels, strongest first."""
    means = []
    for label in np.unique(labels):
        own = x[labels == label]
        passes = np.array_split(own, -(-len(own) // _ROWS_A_PASS))
        means.append(sum(encode(rows).sum(axis=0) for rows in passes) / len(own))
    spread = np.std(means, axis=0)
    best = np.argsort(-spread, kind="stable")[: min(len(means) + _SPARE, _MOST_PICKED)]
    return best[spread[best] > 0]


class Features(Direction):
    def __init__(self, autoencoder: Autoencoder, named: Sequence[int]) -> None:
        folder, site = autoencoder.folder, autoencoder.site
        self._autoencoder, self._named = autoencoder, named
        self.name, self.width = folder.resolve().name, autoencoder.width
        self.part, self.layers = site.part, [site.layer]
        self.model = autoencoder.model
        self._basis = span_of(autoencoder.rows(named)) if named else None
        if not named:
            autoencoder.encoder()  # which refuses what it cannot run, before any work
        self.digest = digest(named, [file_hash(folder / name) for name in (CONFIG, WEIGHTS)])

    def _scrambled(self, x: Matrix, labels: Codes, seed: int) -> list[Basis]:
        """Picking from thousands of directions finds some that go with the label, even if they are
        random. So the controls are picked too, from the dictionary with its axes shuffled."""
        encode, mean, bases = self._autoencoder.encoder(), x.mean(axis=0), []
        rng = np.random.default_rng(seed)
        for _ in range(DRAWS):
            order, signs = rng.permutation(self.width), rng.choice([-1, 1], self.width)
            picked = best_features(encode, mean + signs * (x - mean)[:, order], labels)
            rows = self._autoencoder.rows(picked.tolist() or [0])
            bases.append(span_of((signs * rows)[:, order.argsort()]))
        return bases

    def at(self, position: str, x: BySite, table: StudyTable) -> dict[Site, Supplied]:
        ((site, here),), examples = x.items(), table.design
        if self._basis is not None:
            named = with_random_controls(self._basis, site, examples.seed)
            return {site: named._replace(features=self._named)}
        rows = np.random.default_rng(examples.seed).permutation(examples.rows(FIT))[:_MOST_ROWS]
        here, labels = here[rows], examples.as_classes.labels[rows]
        picked = best_features(self._autoencoder.encoder(), here, labels).tolist()
        if not picked:
            raise InputError(
                f"No feature of {self.name} differs between the labels at the position {position}. "
                "Give another --at, or name some with --features."
            )
        controls = cache(lambda: self._scrambled(here, labels, examples.seed))
        return {site: Supplied(span_of(self._autoencoder.rows(picked)), controls, None, picked)}
