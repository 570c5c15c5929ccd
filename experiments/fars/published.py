"""The figures that Yuan and Su report, to show beside ours."""

import pandas as pd

from llm_bridge.triform import DOMAINS
from llm_bridge.triform.problem import FORMS

MODELS = {
    "openai-community/gpt2-xl": "GPT-2 XL",
    "Qwen/Qwen2.5-3B": "Qwen2.5-3B",
    "Qwen/Qwen2.5-7B": "Qwen2.5-7B",
    "mistralai/Mistral-7B-v0.3": "Mistral-7B",
    "meta-llama/Llama-3.1-8B": "Llama-3.1-8B",
}

# One entry for each of MODELS, or None where the paper gives none.
_VALUES: dict[str, tuple[float | None, ...]] = {
    # Table 1
    "concept_rsa": (0.100, 0.126, 0.150, 0.200, 0.165),
    "form_rsa": (0.430, 0.501, 0.485, 0.529, 0.525),
    "probe": (0.327, 0.528, 0.598, 0.603, 0.539),
    "agnostic_share": (0.200, 0.233, 0.195, 0.208, 0.211),
    # Table 2
    "cka_linguistic": (0.751, 0.812, 0.844, 0.867, 0.835),
    "cka_symbolic": (0.756, 0.775, 0.817, 0.833, 0.819),
    "cka_structural": (0.726, 0.768, 0.792, 0.823, 0.817),
    # Table 3
    "en-math": (0.708, 0.684, 0.654, 0.726, 0.677),
    "en-zh": (0.496, 0.343, 0.376, 0.437, 0.272),
    "en-code": (0.221, 0.216, 0.186, 0.215, 0.162),
    "code-math": (0.255, 0.141, 0.158, 0.345, 0.170),
    # Table 4
    "fars_rsa": (0.317, 0.357, 0.367, 0.366, 0.368),
    "fars_form_rsa": (0.118, 0.056, 0.009, 0.008, 0.015),
    "fars_probe": (0.528, 0.644, 0.680, 0.705, 0.719),
    "control_form_rsa": (0.626, 0.634, 0.638, 0.631, 0.634),
    "control_concept_rsa": (-0.003, -0.005, -0.010, -0.003, -0.007),
    # Table 5
    "fars_overlap": (0.904, 0.922, 0.943, 0.955, 0.941),
    "pca_overlap": (0.645, 0.595, 0.632, 0.740, 0.641),
    "full_overlap": (0.474, 0.436, 0.478, 0.557, 0.465),
    "fars_ablation": (0.430, 0.125, 0.144, 0.054, 0.063),
    "form_ablation": (0.704, 1.951, 2.017, 0.886, 1.315),
    # Table 11, K = 9
    "left_out_rsa": (0.28, None, None, 0.33, 0.31),
}

# Table 10, by the models' places in MODELS: (CCA, centroid RSA).
_ALIGNMENT = {
    (0, 1): (0.81, 0.79),
    (0, 2): (0.83, 0.82),
    (0, 3): (0.80, 0.78),
    (0, 4): (0.79, 0.77),
    (1, 2): (0.92, 0.93),
    (1, 3): (0.85, 0.84),
    (1, 4): (0.84, 0.82),
    (2, 3): (0.88, 0.87),
    (2, 4): (0.86, 0.85),
    (3, 4): (0.90, 0.89),
}

PAIR_SEPARATOR = " vs "


def has_papers_design(stimuli: pd.DataFrame) -> bool:
    """Whether a table of stimuli has TriForm's concepts and forms. The paper's figures say nothing
    about any other."""
    concepts = {concept.__name__ for domain in DOMAINS.values() for concept in domain}
    return set(stimuli["concept"]) == concepts and set(stimuli["form"]) == set(FORMS)


def published(model: str) -> dict[str, tuple[float, str]]:
    """Each quantity's published value and its model: `model` if it was run, else GPT-2 XL.

    For "A vs B" it gives the alignment of that pair, or else of the paper's least aligned.
    """
    names, labels = list(MODELS), list(MODELS.values())
    places = sorted(names.index(name) for name in model.split(PAIR_SEPARATOR) if name in names)
    if PAIR_SEPARATOR in model:
        first, second = places if len(set(places)) == 2 else (0, 4)
        source = labels[first] + PAIR_SEPARATOR + labels[second]
        cca, centroid_rsa = _ALIGNMENT[first, second]
        return {"cca": (cca, source), "centroid_rsa": (centroid_rsa, source)}
    found = {}
    for place in (0, *places):  # GPT-2 XL first, so that it fills the model's gaps
        for name, values in _VALUES.items():
            value = values[place]
            if value is not None:
                found[name] = (value, labels[place])
    reported = {name: value for name, (value, _) in found.items()}
    _, source = found["probe"]
    cka = [reported[f"cka_{name}"] for name in ("linguistic", "symbolic", "structural")]
    derived = {
        "cka": sum(cka) / 3,
        "probe_boost": reported["fars_probe"] - reported["probe"],
        "rsa_gain": reported["fars_rsa"] - reported["concept_rsa"],
        "cka_spread": max(cka) - min(cka),
        "form_suppressed": reported["form_rsa"] - reported["fars_form_rsa"],
        "fars_rank": reported["fars_rsa"],
        "fars_shared": reported["fars_rsa"],
        "asymmetry": reported["en-math"] / reported["en-code"],
        "over_pca": reported["fars_overlap"] - reported["pca_overlap"],
    }
    return found | {name: (value, source) for name, value in derived.items()}
