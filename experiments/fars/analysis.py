"""Every analysis that needs only activations, under the paper's protocol and the controls."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments.common.verdicts import Measure
from experiments.fars import geometry, in_sample, leave_out, out_of_sample
from experiments.fars.design import Activations, Design
from experiments.fars.findings import Findings
from experiments.fars.settings import Settings
from stats.checks import Matrix
from stats.errors import InputError

TABLES = (
    *("rsa", "subspace", "neurons", "cka", "rank_sweep", "leave_out", "tsne"),
    *("held_out", "choices", "analysis_evidence"),
)
PAPER_STEPS = 3
MAX_STIMULI = 3240  # the RDMs of all layers are held at once, and grow with its square

Advance = Callable[[], None]


def check_analysis_size(design: Design) -> None:
    if len(design.stimuli) > MAX_STIMULI:
        raise InputError(
            f"The analysis takes up to {MAX_STIMULI} stimuli, not {len(design.stimuli)}. "
            "Lower --instances."
        )


def ngram_features(texts: Sequence[str]) -> Activations:
    """Character n-grams as a one-layer model: what the spelling alone gives away."""
    counter = TfidfVectorizer(
        analyzer="char", ngram_range=(1, 4), min_df=2, max_features=4096, sublinear_tf=True
    )
    return counter.fit_transform(texts).toarray()[:, None, :]


def paper_analysis(
    activations: Activations, design: Design, surface: Matrix, settings: Settings, advance: Advance
) -> Findings:
    findings = geometry.model_rsa(activations, design, surface, settings)
    findings.add(geometry.form_cka(activations, design, controlled=settings.controlled))
    findings.add(geometry.agnostic_neurons(activations, design, "trained"))
    advance()
    findings.add(in_sample.paper_subspaces(activations, design, settings))
    advance()
    best = activations[:, in_sample.best_layer(findings.tables["subspace"])].astype(np.float64)
    for analyse in (in_sample.rank_sweep, leave_out.paper_leave_out, in_sample.tsne_views):
        findings.add(analyse(best, design, settings))
    advance()
    return findings


def controlled_evidence(
    features: Mapping[str, Activations], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """All that the verdicts rest on. `features` holds `trained`, and each baseline by name."""
    findings = Findings()
    for name, activations in features.items():
        findings.add(out_of_sample.nested(activations, design, settings, name))
        findings.add(leave_out.controlled_leave_out(activations, design, settings, name))
        findings.evidence[f"{name}/cka"] = geometry.cross_instance_cka(activations, design)
        advance()
    if "untrained" in features:
        findings.add(geometry.agnostic_neurons(features["untrained"], design, "untrained"))
    choices = out_of_sample.hidden_form_choices(findings.tables["choices"], design, "trained")
    findings.add(out_of_sample.rank_sweep(features["trained"], design, choices, settings))
    fars, full = (findings.evidence[f"trained/{space}_concept_rsa"] for space in ("fars", "full"))
    findings.evidence["rsa_gain"] = Measure(fars.values - full.values, null=0.0)
    return findings


def controlled_curves(
    features: Mapping[str, Activations], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """Held-out scores by layer, with each baseline's score as a column beside them."""
    table = out_of_sample.by_layer(features["trained"], design, settings)
    advance()
    for name in sorted(features.keys() - {"trained"}):
        baseline = out_of_sample.by_layer(features[name], design, settings)
        keys = ["space", "metric", *["layer"] * (features[name].shape[1] > 1)]
        table = table.merge(baseline[[*keys, "value"]].rename(columns={"value": name}), on=keys)
        advance()
    return Findings({"subspace": table})
