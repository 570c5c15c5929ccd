"""Every analysis that needs only activations, under the paper's protocol and the controls."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from experiments.fars.design import PARTS, Design
from experiments.fars.geometry import (
    controlled_subspaces,
    form_by_form,
    full_space,
    paper_subspaces,
    unseen_concepts,
)
from experiments.fars.geometry.features import Features
from experiments.fars.settings import Settings
from experiments.language_models.memory import require_memory
from experiments.method.checks import Measure
from experiments.method.findings import Findings
from experiments.workers import workers
from llm_bridge.stimuli.spelling import ngram_features
from stats.checks import Matrix
from stats.errors import InputError

TABLES = (
    "rsa",
    "subspace",
    "neurons",
    "cka",
    "rank_sweep",
    "leave_out",
    "tsne",
    "held_out",
    "choices",
    "hidden_forms",
    "form_pairs",
    "analysis_evidence",
    "skipped",
)
PAPER_STEPS = 3
# Time grows with the square of each.
MAX_STIMULI = 3240
MAX_CONCEPTS = 200
MAX_FORMS = 32
_WORTH_WORKERS = 2**21  # values; fewer are analysed sooner than processes start

Advance = Callable[[], None]


def check_analysis_size(design: Design, values_a_row: int = 0) -> None:
    """`values_a_row` is layers × width."""
    rows = len(design.stimuli)
    for count, limit, what in (
        (rows, MAX_STIMULI, "stimuli"),
        (len(design.concepts), MAX_CONCEPTS, "concepts"),
        (len(design.forms), MAX_FORMS, "forms"),
    ):
        if count > limit:
            raise InputError(
                f"The analysis takes up to {limit} {what}, not {count}. "
                "Give it fewer, or use llm-extract, which takes more."
            )
    if len(design.concepts) < 2:
        raise InputError("The analysis compares concepts, and the stimuli have only one.")
    needed = 400 * rows**2 + 32 * rows * values_a_row
    require_memory(needed, f"The analysis of {rows} stimuli", "Give it fewer.")


def sharing_cores(design: Design, values_a_row: int) -> AbstractContextManager[None]:
    """Inside, an analysis of this size and its figures use every core, if that is worth it."""
    rows = len(design.stimuli)
    return workers(200 * rows**2) if rows * values_a_row >= _WORTH_WORKERS else nullcontext()


def paper_analysis(
    features: Features,
    design: Design,
    surface: Matrix | None,
    settings: Settings,
    advance: Advance,
) -> Findings:
    """Every analysis under the paper's protocol. `advance` is called `PAPER_STEPS` times."""
    findings, activations = Findings(), features.rotated
    if findings.attempt("RSA", full_space.model_rsa, activations, design, surface, settings):
        findings.attempt("the peak of RSA", full_space.paper_middle_peak, findings.tables["rsa"])
    cka = partial(full_space.form_cka, controlled=settings.controlled)
    findings.attempt("CKA", cka, activations, design)
    findings.attempt(
        "agnostic neurons", full_space.agnostic_neurons, features.neurons, design, "trained"
    )
    advance()
    found = findings.attempt(
        "subspaces", paper_subspaces.paper_subspaces, features, design, settings
    )
    advance()
    if found:
        layer = paper_subspaces.best_layer(findings.tables["subspace"])
        best = activations[:, layer].astype(np.float64)
        findings.attempt("the rank sweep", paper_subspaces.rank_sweep, best, design, settings)
        findings.attempt(
            "leaving concepts out", unseen_concepts.paper_leave_out, best, design, settings
        )
        findings.attempt("t-SNE", paper_subspaces.tsne_views, best, design, settings)
    advance()
    return findings


def _held_out_cka(features: Features, design: Design, name: str) -> Findings:
    measure = full_space.cross_instance_cka(features.rotated, design)
    return Findings(evidence={f"{name}/cka": measure})


def beside_baselines(
    features: Mapping[str, Features], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """The analyses that run on the model and on each baseline."""
    findings, failed = Findings(), set()

    def attempt(label: str, name: str, analyse: Callable[..., Findings], *more: object) -> bool:
        if label in failed:  # a baseline is of no use without what it stands beside
            return False
        title = label if name == "trained" else f"{label} ({name})"
        ran = findings.attempt(title, analyse, features[name], design, *more, name)
        if not ran and name == "trained":
            failed.add(label)
        return ran

    for name in features:
        if attempt("held-out scores", name, controlled_subspaces.nested, settings):
            choices = controlled_subspaces.read_choices(findings.tables["choices"], design, name)
            attempt("each hidden form", name, form_by_form.hidden_forms, choices, settings)
            leave_out = unseen_concepts.controlled_leave_out
            attempt("leaving concepts out, held out", name, leave_out, choices, settings)
        attempt("held-out CKA", name, _held_out_cka)
        advance()
    return findings


def controlled_evidence(
    features: Mapping[str, Features], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """All that the verdicts rest on. `features` holds `trained` first, then each baseline."""
    findings = beside_baselines(features, design, settings, advance)
    trained = features["trained"].rotated
    if "untrained" in features:
        neurons, label = features["untrained"].neurons, "agnostic neurons (untrained)"
        findings.attempt(label, full_space.agnostic_neurons, neurons, design, "untrained")
    if "trained/cka" in findings.evidence and design.has_triforms_forms:
        findings.attempt("the convergence of CKA", full_space.cka_convergence, trained, design)
    if "choices" not in findings.tables:
        return findings
    choices = partial(
        controlled_subspaces.read_choices, findings.tables["choices"], design, "trained"
    )
    findings.add(controlled_subspaces.rank_sweep(trained, design, choices(), settings))
    suppression = partial(form_by_form.form_suppression, features["trained"], design)
    findings.attempt("form RSA in the subspace", suppression, choices(hide_form=False), settings)
    findings.attempt("the peak of held-out RSA", full_space.middle_peak, trained, design)
    fars = findings.evidence["trained/fars_concept_rsa"]
    centred = findings.evidence["trained/centred_concept_rsa"]
    findings.evidence["rsa_gain"] = Measure(fars.values - centred.values, null=0.0)
    return findings


def controlled_curves(
    features: Mapping[str, Features], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """Held-out scores by layer, with each baseline's score as a column beside them."""
    table = controlled_subspaces.by_layer(features["trained"], design, settings)
    advance()
    for name in sorted(features.keys() - {"trained"}):
        baseline = controlled_subspaces.by_layer(features[name], design, settings)
        keys = ["space", "metric"]
        if features[name].neurons.shape[1] > 1:  # a baseline of one layer stands beside every layer
            keys.append("layer")
        table = table.merge(baseline[[*keys, "value"]].rename(columns={"value": name}), on=keys)
        advance()
    return Findings({"subspace": table})


def controlled_analysis(
    models: Mapping[str, Features], design: Design, settings: Settings, advance: Advance
) -> Findings:
    """`models` holds `trained`, and `untrained` if there is one."""
    findings = Findings()
    core, rows = design.core
    if reason := design.why_no_controls:
        findings.skip("the held-out controls", reason)
        return findings
    if left := [name for name in design.concepts if name not in core.concepts]:
        names = f"{', '.join(left):.200}"
        findings.skip(f"the held-out controls for {names}", f"they need at least {PARTS} instances")
    if "untrained" not in models:
        findings.skip("the untrained control", "there are no such activations. Give --untrained")
    features = {name: x.only(rows) for name, x in models.items()}
    try:
        features["ngram"] = Features.of(ngram_features([row.text for row in core.stimuli]))
    except InputError as error:
        findings.skip("the n-gram control", str(error))
    findings.add(controlled_evidence(features, core, settings, advance))
    findings.attempt(
        "held-out scores by layer", controlled_curves, features, core, settings, advance
    )
    return findings
