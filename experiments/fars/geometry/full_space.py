"""The geometry of the full space: RSA against four model RDMs, neuron entropy, and CKA."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.spatial.distance import squareform
from scipy.stats import entropy

import stats
from experiments.fars.design import PARTS, Activations, Design, RowMask
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from llm_bridge.triform.problem import NATURAL_FORMS
from stats.checks import Matrix
from stats.correlation import RSAResult, rsa_of_models
from stats.errors import InputError
from stats.inference import jackknife_values, p_value
from stats.similarity import gram_alignment

SURFACE_COLUMNS = ["tokens", "token_entropy", "type_token_ratio"]

_RDM_ENTRIES = 2**26  # held at once, over a group of layers
_FEWEST_FOR_CKA = 4
_FORM_PAIRS = {
    "linguistic": list(combinations(NATURAL_FORMS, 2)),
    "symbolic": list(combinations(("en", "code", "math"), 2)),
    "structural": [(form, "structured") for form in ("en", "code", "math")],
}


def surface_features(prompts: Sequence[Sequence[int]]) -> pd.DataFrame:
    """The `SURFACE_COLUMNS` of each tokenized prompt, from which the bias RDM is made."""
    rows = []
    for ids in prompts:
        counts = list(Counter(ids).values())
        rows.append((sum(counts), entropy(counts), len(counts) / sum(counts)))
    return pd.DataFrame(rows, columns=SURFACE_COLUMNS)


def _model_rdms(design: Design, surface: Matrix | None, findings: Findings) -> dict[str, Matrix]:
    models = {"concept": stats.label_rdm(design.concept), "form": stats.label_rdm(design.form)}
    if surface is None:
        findings.skip("the bias RDM", "it needs the model's tokens")
    else:
        spread = surface.std(axis=0)
        models["bias"] = stats.rdm(surface / np.where(spread > 0, spread, 1), "euclidean")
    if design.is_triform:
        is_prose = [row.form in NATURAL_FORMS for row in design.stimuli]
        models["language_type"] = stats.label_rdm(is_prose)
    else:
        findings.skip("the language-type RDM", "it needs TriForm's forms")
    for name in [name for name, model in models.items() if not np.ptp(squareform(model))]:
        findings.skip(f"the {name} RDM", "it is the same for every pair of stimuli")
        del models[name]
    return models


def model_rsa(
    activations: Activations, design: Design, surface: Matrix | None, settings: Settings
) -> Findings:
    """The paper's RSA: rows permuted freely, with BH over all layers and model RDMs."""
    findings = Findings()
    rows, depth, _ = activations.shape
    models = _model_rdms(design, surface, findings)
    if "concept" not in models:
        raise InputError("no two stimuli share a concept")
    results: dict[str, list[RSAResult]] = {name: [] for name in models}
    step = max(1, _RDM_ENTRIES // rows**2)
    for first in range(0, depth, step):  # one seed, so every group meets the same permutations
        rdms = stats.rdm(activations[:, first : first + step])
        found = rsa_of_models(
            rdms, list(models.values()), permutations=settings.permutations, seed=settings.seed
        )
        for name, result in zip(models, found, strict=True):
            results[name].append(result)
    tables = []
    for name, parts in results.items():
        rho = np.hstack([part.rho for part in parts])
        null = np.hstack([part.null for part in parts])
        peaks = null.max(axis=1, keepdims=True)
        columns = {
            "layer": range(depth),
            "rdm": name,
            "rho": rho,
            "p": p_value(rho, null),
            "p_max": p_value(rho, peaks),
            "ceiling": parts[0].ceiling,
            "null_high": np.quantile(peaks, 0.95),
        }
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True)
    table.insert(4, "q", stats.fdr(table["p"]))
    findings.tables["rsa"] = table
    return findings


def agnostic_neurons(activations: Activations, design: Design, features: str) -> Findings:
    """Each layer's share of format-agnostic neurons, and the share in the middle third."""
    agnostic = stats.agnostic_neurons(stats.format_entropy(activations, design.form))
    depth = len(agnostic)
    shares = agnostic.mean(axis=1)
    table = pd.DataFrame({"features": features, "layer": range(depth), "agnostic_share": shares})
    evidence = {}
    if features == "trained":
        evidence["paper/agnostic_share"] = single(shares.max())
    if third := depth // 3:
        middle = agnostic[third : depth - third].mean(axis=0)
        evidence[f"{features}/middle_share"] = Measure(middle, null=agnostic.mean())
    return Findings({"neurons": table}, evidence)


def _form_pairs(design: Design) -> Iterator[tuple[str, str, str]]:
    every = {"all": list(combinations(design.forms, 2))}
    for dimension, pairs in (_FORM_PAIRS if design.is_triform else every).items():
        for source, target in pairs:
            yield dimension, source, target


def form_cka(activations: Activations, design: Design, *, controlled: bool) -> Findings:
    """CKA between two forms of the same instances: the paper's estimator, and the debiased one."""
    estimators = {"biased": False}
    if controlled:
        estimators["debiased"] = True
    paired = {pair: design.paired_rows(*pair[1:]) for pair in _form_pairs(design)}
    paired = {pair: rows for pair, rows in paired.items() if len(rows[0]) >= _FEWEST_FOR_CKA}
    if not paired:
        raise InputError(f"no two forms share {_FEWEST_FOR_CKA} instances")
    table = pd.DataFrame(
        {
            "layer": layer,
            "dimension": dimension,
            "source": source,
            "target": target,
            "estimator": estimator,
            "cka": stats.cka(
                activations[left, layer], activations[right, layer], debiased=debiased
            ),
        }
        for layer in range(activations.shape[1])
        for (dimension, source, target), (left, right) in paired.items()
        for estimator, debiased in estimators.items()
    )
    curves = table[table["estimator"] == "biased"].groupby(["dimension", "layer"])["cka"].mean()
    return Findings({"cka": table}, {"paper/cka": single(curves.groupby("dimension").max().mean())})


def _centroid_grams(
    activations: Activations, design: Design, rows: RowMask, concepts: np.ndarray
) -> Float[np.ndarray, "layer concept concept"]:
    centroids = np.stack(
        [
            activations[rows & (design.concept == code)].mean(axis=0, dtype=float)
            for code in concepts
        ],
        axis=1,
    )
    centroids -= centroids.mean(axis=1, keepdims=True)
    return centroids @ centroids.swapaxes(-1, -2)


def cross_instance_cka(activations: Activations, design: Design) -> Measure:
    """Debiased CKA between the concepts in one form and other instances of them in another.

    It is averaged over all layers and form pairs, so that nothing is chosen afterwards.
    """
    cells = []
    for (_, *forms), part in product(_form_pairs(design), range(PARTS)):
        sides = [
            (design.form == design.forms.index(form)) & (design.part == (part - side) % PARTS)
            for side, form in enumerate(forms)
        ]
        shared = np.intersect1d(*(design.concept[rows] for rows in sides))
        if len(shared) > _FEWEST_FOR_CKA:  # the jackknife leaves one out
            cells.append((shared, [_centroid_grams(activations, design, r, shared) for r in sides]))
    if not cells:
        raise InputError(f"no two forms share {_FEWEST_FOR_CKA + 1} concepts")

    def alignment(kept: np.ndarray) -> float:
        scores = []
        for concepts, grams in cells:
            keep = kept[concepts]
            first, second = (gram[:, keep][..., keep] for gram in grams)
            scores.append(gram_alignment(first, second, debiased=True))
        return float(np.mean(scores))

    return Measure(jackknife_values(alignment, np.arange(len(design.concepts))), null=0.0)
