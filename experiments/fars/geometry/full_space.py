"""The geometry of the full space: RSA against four model RDMs, neuron entropy, and CKA."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.spatial.distance import squareform
from scipy.special import entr

import stats
from experiments.fars.design import PARTS, Activations, Design, RowMask
from experiments.fars.geometry.fold_scores import concept_rsa
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from llm_bridge.triform.problem import NATURAL_FORMS
from stats.checks import Matrix
from stats.errors import InputError
from stats.geometry.correlation import RSAResult, rsa_of_models
from stats.geometry.similarity import gram_alignment
from stats.inference import jackknife_values, p_value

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
        shares = np.array(list(Counter(ids).values())) / len(ids)
        rows.append((len(ids), entr(shares).sum(), len(shares) / len(ids)))
    return pd.DataFrame(rows, columns=SURFACE_COLUMNS)


def model_rdms(design: Design, surface: Matrix | None, findings: Findings) -> dict[str, Matrix]:
    """`findings` are told of those that the design cannot have."""
    models = {"concept": stats.label_rdm(design.concept), "form": stats.label_rdm(design.form)}
    if surface is None:
        findings.skip("the bias RDM", "it needs the model's tokens")
    else:
        spread = surface.std(axis=0)
        models["bias"] = stats.rdm(surface / np.where(spread > 0, spread, 1), "euclidean")
    if design.has_triforms_forms:
        is_prose = [row.form in NATURAL_FORMS for row in design.stimuli]
        models["language_type"] = stats.label_rdm(is_prose)
    else:
        findings.skip("the language-type RDM", "it needs TriForm's forms")
    for name in [name for name, model in models.items() if not np.ptp(squareform(model))]:
        findings.skip(f"the {name} RDM", "it is the same for every pair of stimuli")
        del models[name]
    return models


def model_rsa(activations: Activations, models: dict[str, Matrix], settings: Settings) -> Findings:
    """The paper's RSA: rows permuted freely, with BH over all layers and model RDMs."""
    rows, depth, _ = activations.shape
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
    return Findings({"rsa": table})


def agnostic_neurons(activations: Activations, design: Design, features: str) -> Findings:
    """Each layer's share of format-agnostic neurons, under both of the paper's definitions.

    Its prose takes a form's mean absolute activation, and its Equation 1 the absolute mean.
    """
    form_means = np.stack(
        [activations[design.form == code].mean(axis=0) for code in range(len(design.forms))]
    )
    entropies = {
        "agnostic_share": np.stack(
            [stats.format_entropy(x, design.form) for x in activations.swapaxes(0, 1)]
        ),
        "agnostic_share_of_means": stats.format_entropy(form_means, design.forms),
    }
    shares = {name: stats.agnostic_neurons(found).mean(axis=1) for name, found in entropies.items()}
    table = pd.DataFrame({"features": features, "layer": range(activations.shape[1]), **shares})
    peak = {"paper/agnostic_share": single(shares["agnostic_share"].max())}
    return Findings({"neurons": table}, peak if features == "trained" else {})


def _middle_third(depth: int) -> slice:
    if depth < 3:
        raise InputError("it needs three layers")
    return slice(depth // 3, depth - depth // 3)


def _middle_leads(by_layer: Float[np.ndarray, "layer ..."]) -> dict[str, np.ndarray]:
    """How far the mean of the middle third lies above that of the first, the last, and both."""
    middle = _middle_third(len(by_layer))
    level = by_layer[middle].mean(axis=0)
    early = level - by_layer[: middle.start].mean(axis=0)
    late = level - by_layer[middle.stop :].mean(axis=0)
    return {"middle_over_early": early, "middle_over_late": late, "middle_peak": (early + late) / 2}


def paper_middle_peak(rsa: pd.DataFrame) -> Findings:
    """From the table of `model_rsa`."""
    leads = _middle_leads(rsa.loc[rsa["rdm"] == "concept", "rho"].to_numpy())
    return Findings(evidence={"paper/middle_peak": single(float(leads["middle_peak"]))})


def middle_peak(activations: Activations, design: Design) -> Findings:
    """The same over pairs that share neither instance nor form, for each concept."""
    rdms, untested = map(stats.rdm, activations.swapaxes(0, 1)), Settings(permutations=0)
    leads = _middle_leads(np.stack([concept_rsa(design, rdm, untested).values for rdm in rdms]))
    return Findings(evidence={name: Measure(lead, null=0.0) for name, lead in leads.items()})


def _form_pairs(design: Design) -> list[tuple[str, str, str]]:
    """Each with its dimension first."""
    every = {"all": list(combinations(design.forms, 2))}
    by_dimension = _FORM_PAIRS if design.has_triforms_forms else every
    return [(dimension, *pair) for dimension, pairs in by_dimension.items() for pair in pairs]


def form_cka(activations: Activations, design: Design, settings: Settings) -> Findings:
    """CKA between two forms of the same instances: the paper's estimator, and the debiased one."""
    estimators = {"biased": False} | ({"debiased": True} if settings.controlled else {})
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
    peaks = curves.groupby("dimension").max()
    evidence = {"paper/cka": single(peaks.mean())}
    if len(peaks) == len(_FORM_PAIRS):
        evidence["paper/cka_spread"] = single(peaks.max() - peaks.min())
    return Findings({"cka": table}, evidence)


def _centroid_grams(
    activations: Activations, design: Design, rows: RowMask, concepts: np.ndarray
) -> Float[np.ndarray, "layer concept concept"]:
    members = (rows & (design.concept == code) for code in concepts)
    centroids = np.stack([activations[own].mean(axis=0, dtype=float) for own in members], axis=1)
    centroids -= centroids.mean(axis=1, keepdims=True)
    return centroids @ centroids.swapaxes(-1, -2)


def cross_instance_cka(
    activations: Activations, design: Design, dimension: str | None = None
) -> Measure:
    """Debiased CKA between the concepts in one form and other instances of them in another.

    It is averaged over all layers, and over all pairs of forms or those of one `dimension`, so that
    nothing is chosen afterwards.
    """
    cells = defaultdict(list)  # by their concepts, since those of one size are scored together
    pairs = [forms for name, *forms in _form_pairs(design) if dimension in (None, name)]
    for forms, part in product(pairs, range(PARTS)):
        sides = [
            (design.form == design.forms.index(form)) & (design.part == (part - side) % PARTS)
            for side, form in enumerate(forms)
        ]
        shared = np.intersect1d(*(design.concept[rows] for rows in sides))
        if len(shared) > _FEWEST_FOR_CKA:  # the jackknife leaves one out
            grams = [_centroid_grams(activations, design, rows, shared) for rows in sides]
            cells[tuple(shared)].append(grams)
    if not cells:
        raise InputError(f"no two forms share {_FEWEST_FOR_CKA + 1} concepts")
    stacks = {concepts: np.concatenate(grams, axis=1) for concepts, grams in cells.items()}

    def alignment(kept: np.ndarray) -> float:
        scores = []
        for concepts, grams in stacks.items():
            keep = kept[list(concepts)]
            first, second = grams[..., keep, :][..., keep]
            scores.append(gram_alignment(first, second, debiased=True))
        return float(np.concatenate(scores).mean())

    return Measure(jackknife_values(alignment, np.arange(len(design.concepts))), null=0.0)


def cka_convergence(activations: Activations, design: Design) -> Findings:
    """Whether languages, symbols and structure agree about equally, in the middle layers.

    The design must have TriForm's forms.
    """
    middle = activations[:, _middle_third(activations.shape[1])]
    cka = {name: cross_instance_cka(middle, design, name).values for name in _FORM_PAIRS}
    lowest, *_, highest = sorted(cka.values(), key=np.mean)
    evidence = {"cka_spread": Measure(highest - lowest)}
    for name, values in cka.items():
        others = np.mean([cka[other] for other in cka if other != name], axis=0)
        evidence |= {
            f"cka_{name}": Measure(values),
            f"most_of_cka_beside_{name}": Measure(0.8 * others),
        }
    return Findings(evidence=evidence)
