"""The benchmarks on arrays: RSA and cross-form probes, at the size of a 7B model's study."""

from functools import partial

import jax
import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import spearmanr
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

import stats
from experiments.fars.design import Activations, Design
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup
from llm_bridge.triform import build_triform
from stats.geometry.correlation import rsa_of_models
from stats.inference import p_value


def planted(setup: Setup) -> tuple[Design, Activations]:
    """Noise, with a strong effect of the form and a weak one of the concept."""
    design = Design.of(build_triform())
    rng = np.random.default_rng(setup.seed)
    shape = (2, 64) if setup.small else (32, 4096)
    x = rng.standard_normal((len(design.form), *shape), dtype=np.float32)
    for labels, size in ((design.form, 1.0), (design.concept, 0.1)):
        x += size * rng.standard_normal((labels.max() + 1, *shape), dtype=np.float32)[labels]
    return design, x


def rsa(setup: Setup) -> Benchmark:
    """The answers are the values of rho. Each tool draws its own permutations."""
    design, x = planted(setup)
    permutations = 5 if setup.small else 1000
    rdms = stats.rdm(x)
    surface = np.random.default_rng(setup.seed).normal(size=(len(x), 3))
    models = [stats.label_rdm(labels) for labels in (design.concept, design.form, design.form < 3)]
    models.append(stats.rdm(surface, "euclidean"))

    def ours() -> np.ndarray:
        found = rsa_of_models(rdms, models, permutations=permutations, seed=setup.seed)
        return np.stack([result.rho for result in found], axis=1)

    def scikit_bio() -> Entry:
        in_float64 = jax.config.read("jax_enable_x64")
        from skbio import DistanceMatrix
        from skbio.stats.distance import mantel

        jax.config.update("jax_enable_x64", in_float64)  # its import turns this on for good
        theirs = [DistanceMatrix(model, validate=False) for model in models]

        def run(layers: np.ndarray) -> np.ndarray:
            test = partial(mantel, method="spearman", permutations=permutations, seed=setup.seed)
            matrices = (DistanceMatrix(layer, validate=False) for layer in layers)
            return np.array([[test(matrix, model)[0] for model in theirs] for matrix in matrices])

        return Entry(partial(run, rdms), warm_up=partial(run, rdms[:1]))

    def scipy_loop(draws: int) -> np.ndarray:
        rng = np.random.default_rng(setup.seed)
        pairs = squareform(rdms[0])
        found = []
        for model in models:
            orders = [np.arange(len(x)), *(rng.permutation(len(x)) for _ in range(draws))]
            rho, *null = (spearmanr(pairs, squareform(model[np.ix_(o, o)]))[0] for o in orders)
            found.append((rho, p_value(rho, np.array(null))))
        return np.array(found)[None, :, 0]

    draws = min(permutations, 100)  # the whole loop would take most of an hour
    share = (draws + 1) / (permutations + 1) / len(rdms)
    loop = Entry(partial(scipy_loop, draws), warm_up=partial(scipy_loop, 1), share=share)
    return Benchmark(
        size=f"{len(x)} stimuli, {len(rdms)} layers, 4 RDMs, {permutations:,} permutations",
        ours=Entry(ours),
        peers=[Peer("scikit-bio", scikit_bio, 10), Peer("a SciPy loop", lambda: loop, 1000)],
        tolerance=1e-9,
    )


def ridge(setup: Setup) -> Benchmark:
    """The answers are the cross-form probes' accuracies, for each layer and pair of forms."""
    design, x = planted(setup)
    layers = range(x.shape[1])
    forms = len(design.forms)

    def ours() -> np.ndarray:
        return np.nan_to_num(stats.cross_form_probe(x, design.concept, design.form))

    def loop() -> np.ndarray:
        """One fit for each layer and source form, scored on all other forms at once."""
        accuracy = np.zeros((len(layers), forms, forms))
        for layer in layers:
            rows = x[:, layer].astype(np.float64)
            for source in range(forms):
                train = design.form == source
                scaler = StandardScaler()
                probe = RidgeClassifier(alpha=0.1)
                probe.fit(scaler.fit_transform(rows[train]), design.concept[train])
                right = probe.predict(scaler.transform(rows[~train])) == design.concept[~train]
                accuracy[layer, source] = np.bincount(design.form[~train], right, forms)
        return accuracy / np.bincount(design.form)

    return Benchmark(
        size=f"{len(x)} stimuli, {len(layers)} layers, width {x.shape[2]:,}",
        ours=Entry(ours),
        peers=[Peer("scikit-learn", lambda: Entry(loop))],
        tolerance=1e-9,
    )
