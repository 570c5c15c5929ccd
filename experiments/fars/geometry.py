"""The geometry of the full space: RSA against four model RDMs, neuron entropy, and CKA."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import entropy

import stats
from experiments.common.verdicts import Measure, single
from experiments.fars.design import PARTS, Activations, Design
from experiments.fars.findings import Findings
from experiments.fars.settings import Settings
from llm_bridge.triform.problem import NATURAL_FORMS
from stats.checks import Matrix, group_means
from stats.inference import jackknife_values
from stats.similarity import gram_alignment

SURFACE_COLUMNS = ["tokens", "token_entropy", "type_token_ratio"]

_FORM_PAIRS = {
    "linguistic": list(combinations(NATURAL_FORMS, 2)),
    "symbolic": list(combinations(("en", "code", "math"), 2)),
    "structural": [(form, "structured") for form in ("en", "code", "math")],
}


def surface_features(prompts: Sequence[Sequence[int]]) -> pd.DataFrame:
    counts = [list(Counter(ids).values()) for ids in prompts]
    rows = [(sum(own), entropy(own), len(own) / sum(own)) for own in counts]
    return pd.DataFrame(rows, columns=SURFACE_COLUMNS)


def model_rsa(
    activations: Activations, design: Design, surface: Matrix, settings: Settings
) -> Findings:
    """The paper's RSA: rows permuted freely, with BH over all layers and model RDMs."""
    spread = surface.std(axis=0)
    models = {
        "concept": stats.label_rdm(design.concept),
        "form": stats.label_rdm(design.form),
        "bias": stats.rdm(surface / np.where(spread > 0, spread, 1), "euclidean"),
        "language_type": stats.label_rdm([row.form in NATURAL_FORMS for row in design.stimuli]),
    }
    rdms, tables = stats.rdm(activations), []
    for name, model in models.items():
        result = stats.rsa(rdms, model, permutations=settings.permutations, seed=settings.seed)
        columns = {"layer": range(len(rdms)), "rdm": name, "rho": result.rho, "p": result.p}
        limits = {
            "ceiling": result.ceiling,
            "null_high": np.quantile(result.null.max(axis=1), 0.95),
        }
        tables.append(pd.DataFrame(columns | {"p_max": result.p_max} | limits))
    table = pd.concat(tables, ignore_index=True)
    table.insert(4, "q", stats.fdr(table["p"]))
    return Findings({"rsa": table})


def agnostic_neurons(activations: Activations, design: Design, features: str) -> Findings:
    agnostic = stats.agnostic_neurons(stats.format_entropy(activations, design.form))
    depth, shares = len(agnostic), agnostic.mean(axis=1)
    table = pd.DataFrame({"features": features, "layer": range(depth), "agnostic_share": shares})
    evidence = {}
    if features == "trained":
        evidence["paper/agnostic_share"] = single(shares.max())
    if third := depth // 3:
        middle = agnostic[third : depth - third].mean(axis=0)
        evidence[f"{features}/middle_share"] = Measure(middle, null=agnostic.mean())
    return Findings({"neurons": table}, evidence)


def _form_pairs() -> Iterator[tuple[str, str, str]]:
    for dimension, pairs in _FORM_PAIRS.items():
        for source, target in pairs:
            yield dimension, source, target


def form_cka(activations: Activations, design: Design, *, controlled: bool) -> Findings:
    """CKA between two forms of the same instances: the paper's estimator, and the debiased one."""
    estimators = {"biased": False} | ({"debiased": True} if controlled else {})
    table = pd.DataFrame(
        {
            "layer": layer,
            "dimension": dimension,
            "source": source,
            "target": target,
            "estimator": estimator,
            "cka": stats.cka(
                activations[design.rows_of(source), layer],
                activations[design.rows_of(target), layer],
                debiased=debiased,
            ),
        }
        for layer in range(activations.shape[1])
        for dimension, source, target in _form_pairs()
        for estimator, debiased in estimators.items()
    )
    curves = table[table["estimator"] == "biased"].groupby(["dimension", "layer"])["cka"].mean()
    return Findings({"cka": table}, {"paper/cka": single(curves.groupby("dimension").max().mean())})


def _centroid_grams(x: Matrix, design: Design) -> Float[np.ndarray, "form part concept concept"]:
    cell = (design.form * PARTS + design.part) * len(design.concepts) + design.concept
    centroids = group_means(x, cell).reshape(len(design.forms), PARTS, len(design.concepts), -1)
    centroids -= centroids.mean(axis=2, keepdims=True)
    return centroids @ centroids.swapaxes(-1, -2)


def cross_instance_cka(activations: Activations, design: Design) -> Measure:
    """Debiased CKA between the concepts in one form and other instances of them in another.

    It is averaged over all layers and form pairs, so that nothing is chosen afterwards.
    """
    grams = np.stack([_centroid_grams(x, design) for x in activations.swapaxes(0, 1)])
    first = grams[:, [design.forms.index(source) for _, source, _ in _form_pairs()]]
    second = grams[:, [design.forms.index(target) for _, _, target in _form_pairs()]]
    second = np.roll(second, 1, axis=2)

    def alignment(kept: np.ndarray) -> float:
        pair = (gram[..., kept, :][..., kept] for gram in (first, second))
        return float(gram_alignment(*pair, debiased=True).mean())

    return Measure(jackknife_values(alignment, np.arange(len(design.concepts))), null=0.0)
