"""Every analysis that needs only activations, under the paper's protocol and the controls."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from experiments.fars.design import PARTS, Activations, Design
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
from experiments.workers import each, workers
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
STEPS = 2  # of the paper's analysis, and of the controlled one
# Time grows with the square of each.
MAX_STIMULI = 3240
MAX_CONCEPTS = 200
MAX_FORMS = 32
_WORTH_WORKERS = 2**21  # values; fewer are analysed sooner than processes start

Advance = Callable[[], None]
Attempt = Findings | InputError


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


def _attempt(analyse: Callable[..., Findings], *arguments: object) -> Attempt:
    """A worker says nothing. It returns why the design cannot support an analysis."""
    try:
        return analyse(*arguments)
    except InputError as error:
        return error


def _take(findings: Findings, title: str, attempt: Attempt) -> bool:
    if isinstance(attempt, InputError):
        findings.skip(title, str(attempt))
        return False
    findings.add(attempt)
    return True


def paper_analysis(
    features: Features,
    design: Design,
    surface: Matrix | None,
    settings: Settings,
    advance: Advance,
) -> Findings:
    """Every analysis under the paper's protocol."""
    findings, activations = Findings(), features.rotated
    subspaces = _attempt(paper_subspaces.paper_subspaces, features, design, settings)
    advance()
    models = full_space.model_rdms(design, surface, findings)
    jobs: list[tuple] = [
        (full_space.model_rsa, activations, models, settings),
        (full_space.form_cka, activations, design, settings),
        (full_space.agnostic_neurons, features.neurons, design, "trained"),
    ]
    if isinstance(subspaces, Findings):
        _, best = features.at(paper_subspaces.best_layer(subspaces.tables["subspace"]))
        spaces = ["full", "fars", "fars_shuffled"] if settings.controlled else ["full", "fars"]
        at_best = [paper_subspaces.rank_sweep, unseen_concepts.paper_leave_out]
        jobs += [(analyse, best, design, settings) for analyse in at_best]
        jobs += [(paper_subspaces.tsne_view, best, design, settings, space) for space in spaces]
    rsa, cka, neurons, *found = each(_attempt, jobs[::-1])[::-1]  # the slow t-SNE starts first
    if _take(findings, "RSA", rsa):
        findings.attempt("the peak of RSA", full_space.paper_middle_peak, findings.tables["rsa"])
    _take(findings, "CKA", cka)
    _take(findings, "agnostic neurons", neurons)
    if _take(findings, "subspaces", subspaces):
        sweep, leave_out, *views = found
        _take(findings, "the rank sweep", sweep)
        _take(findings, "leaving concepts out", leave_out)
        for view in views:
            if not _take(findings, "t-SNE", view):
                break
    advance()
    return findings


def _held_out_cka(x: Activations, design: Design, name: str) -> Findings:
    return Findings(evidence={f"{name}/cka": full_space.cross_instance_cka(x, design)})


def _held_out(
    features: Features, design: Design, settings: Settings, name: str
) -> tuple[dict[str, Attempt], dict[str, Attempt]]:
    """By title: the analyses that the model and each baseline get, and those of this one alone."""
    scores = _attempt(controlled_subspaces.nested, features, design, settings, name)
    shared, own, x = {"held-out scores": scores}, {}, features.rotated
    cka = _attempt(_held_out_cka, x, design, name)
    if name == "untrained":
        neurons = _attempt(full_space.agnostic_neurons, features.neurons, design, name)
        own["agnostic neurons (untrained)"] = neurons
    if name == "trained" and isinstance(cka, Findings) and design.has_triforms_forms:
        own["the convergence of CKA"] = _attempt(full_space.cka_convergence, x, design)
    if isinstance(scores, Findings):
        choices = partial(controlled_subspaces.read_choices, scores.tables["choices"], design, name)
        given = features, design, choices(), settings, name
        shared["each hidden form"] = _attempt(form_by_form.hidden_forms, *given)
        shared["leaving concepts out, held out"] = _attempt(
            unseen_concepts.controlled_leave_out, *given
        )
        if name == "trained":
            own["the held-out rank sweep"] = _attempt(
                controlled_subspaces.rank_sweep, x, design, choices(), settings
            )
            own["form RSA in the subspace"] = _attempt(
                form_by_form.form_suppression, features, design, choices(hide_form=False), settings
            )
            own["the peak of held-out RSA"] = _attempt(full_space.middle_peak, x, design)
    return shared | {"held-out CKA": cka}, own


def controlled_evidence(
    features: Mapping[str, Features], design: Design, settings: Settings
) -> Findings:
    """All that the verdicts rest on. `features` holds any `trained` first, then each baseline."""
    jobs = [(x, design, settings, name) for name, x in features.items()]
    findings, found = Findings(), dict(zip(features, each(_held_out, jobs), strict=True))
    for name, (shared, _) in found.items():
        for title, attempt in shared.items():
            if name == "trained":
                _take(findings, title, attempt)
            # A baseline is of no use without what it stands beside.
            elif "trained" not in found or isinstance(found["trained"][0].get(title), Findings):
                _take(findings, f"{title} ({name})", attempt)
    for _, own in found.values():
        for title, attempt in own.items():
            _take(findings, title, attempt)
    if fars := findings.evidence.get("trained/fars_concept_rsa"):
        centred = findings.evidence["trained/centred_concept_rsa"]
        findings.evidence["rsa_gain"] = Measure(fars.values - centred.values, null=0.0)
        if "narrow_rsa" not in findings.evidence:
            findings.skip("the verdict on rank", f"it needs more than {settings.k + 1} concepts")
    return findings


def controlled_curves(
    features: Mapping[str, Features], design: Design, settings: Settings
) -> Findings:
    """Held-out scores by layer, with each baseline's score as a column beside them."""
    table = controlled_subspaces.by_layer(features["trained"], design, settings)
    for name in sorted(features.keys() - {"trained"}):
        baseline = controlled_subspaces.by_layer(features[name], design, settings)
        keys = ["space", "metric"]
        if features[name].depth > 1:  # a baseline of one layer stands beside every layer
            keys.append("layer")
        table = table.merge(baseline[[*keys, "value"]].rename(columns={"value": name}), on=keys)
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
    findings.add(controlled_evidence(features, core, settings))
    advance()
    findings.attempt("held-out scores by layer", controlled_curves, features, core, settings)
    advance()
    return findings
