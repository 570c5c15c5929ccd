"""The report's sections on the FARS study, in reading order: claims, figures, tables."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from experiments.fars.causal.answer_summary import LEAST_ACCURACY
from experiments.fars.causal.summary import ALL
from experiments.fars.published import has_papers_design
from experiments.fars.report import figures, form_figures, views
from experiments.fars.report.opening import ALIGNMENT, FOUR_WAYS, PROTOCOLS, lead_figure, opening
from experiments.method.checks import RULE
from experiments.method.vocabulary import EARLIER_RULES
from experiments.report.dose import dose_sections
from experiments.report.page import Section, Tables
from experiments.report.presentation import Presentation
from experiments.run_folder.files import where

_HOW_TO_READ = (
    "The subspace, called FARS in the tables, is spanned by the main directions of the concepts' "
    "mean activations. A patch copies it from a donor text into a target text, at one layer at a "
    "time, and its effect is averaged over the layers named. A score on the fitted texts flatters "
    "the subspace; the next column shows what that gives with concept labels shuffled, or with a "
    "donor of another concept. The verdict rests on the controlled value, which never scores an "
    f"instance or a form that the subspace was fitted on. {RULE} Every verdict is confounded if "
    "spelling alone beats chance on the stimuli."
)
_PAPER = (
    'These are the claims of Yuan and Su, "Beyond Language: Format-Agnostic Reasoning Subspaces in '
    'Large Language Models". Published values are for their own stimuli and models. '
)


class _Drawn(NamedTuple):
    table: str
    draw: Callable[[Tables], Figure]
    title: str
    caption: str
    in_paper: str = ""


_FIGURES = (
    _Drawn(
        "answer_summary",
        form_figures.answers,
        "Patching, scored on the answer",
        "Each panel patches from a donor in one form into a target in another. The donor has "
        "another concept and another instance. If the model uses the subspace, the blue line "
        "rises above the controls: the answer moves to the donor's concept applied to the "
        "target's own instance. The purple line rises if the patch only carries the donor's own "
        "answer. Replacing the whole activation is shown for scale. Bands are 95% intervals.",
    ),
    _Drawn(
        "subspace", figures.protocols, "Concept structure by layer", PROTOCOLS, "Figures 2 and 12"
    ),
    _Drawn(
        "rsa",
        figures.geometry,
        "What shapes each layer, and format-agnostic neurons",
        "Left: how well the distances between activations follow concept, form, surface counts "
        "(bias) and prose against notation (language type). A dotted line is what the best layer "
        "reaches by chance one time in twenty. Right: the share of a layer's neurons that are "
        "among the tenth of all neurons whose activity is most even across forms, so that 0.1 is "
        "an even spread over layers.",
        "Figure 2",
    ),
    _Drawn(
        "cka",
        figures.cka,
        "How alike two forms are represented",
        "CKA is 1 when the same instances are arranged alike in two forms. The biased estimator is "
        "high even for unrelated data of this shape, and the debiased one is then 0.",
        "Figure 10",
    ),
    _Drawn(
        "tsne",
        figures.tsne,
        "The texts as a map (t-SNE), at the best layer",
        "Each point is a text, and near points have similar activations. The subspace was fitted "
        "to these points, so compare its clusters with those of a subspace fitted to labels "
        "shuffled between instances.",
        "Figure 5",
    ),
    _Drawn(
        "rank_sweep",
        figures.rank_sweep,
        "How many dimensions",
        "Left: how well the subspace's first k directions tell concepts apart, with a 95% band. "
        "Right: how much of the spread between the concepts' means those directions hold.",
        "Figure 7",
    ),
    _Drawn(
        "leave_out",
        figures.leave_out,
        "Concepts left out of the fit",
        "Whether a subspace that was fitted without K concepts still tells those K apart, and does "
        "so better than a random subspace. Bars are standard deviations over the choice of them.",
        "Figure 8",
    ),
    _Drawn(
        "patch_summary",
        figures.patching,
        "Patching by layer",
        "How much of the target's next-token distribution survives each kind of patch: the share "
        "of its ten likeliest tokens, and the KL divergence, with 95% bands. Where a dashed line "
        "follows the solid one, the donor's concept makes no difference.",
        "Figure 3",
    ),
    _Drawn(
        "patch_summary",
        figures.asymmetry,
        "Replacing the whole activation, by pair of forms",
        "The share of the target's ten likeliest next tokens that survive. With a shared ending, "
        "every text closes on the same token. A dotted line is how much the source's and the "
        "target's outputs overlap with no patch.",
        "Figures 4, 11 and 13",
    ),
    _Drawn("patch_summary", figures.four_ways, "Each kind of patch", FOUR_WAYS, "Figure 6"),
    _Drawn(
        "ablation_summary",
        figures.ablation,
        "Ablation by layer",
        "How far the next-token distribution moves when a subspace is removed. Setting it to zero "
        "also removes its mean. The held-out and random subspaces are set to the mean of the "
        "text's own form. Bands are 95% intervals.",
    ),
)


def _is_papers(tables: Tables) -> bool:
    return "stimuli" in tables and has_papers_design(tables["stimuli"])


def _caption(tables: Tables, text: str, in_paper: str) -> str:
    return f"{text} Compare the paper's {in_paper}." if in_paper and _is_papers(tables) else text


def _claims(tables: Tables) -> Iterator[Section]:
    is_papers = _is_papers(tables)
    heading, text = ("The paper's claims", _PAPER) if is_papers else ("Verdicts", "")
    text += _HOW_TO_READ
    for model, rows in tables["claims"].groupby("model", sort=False):
        if views.has_earlier_verdicts(rows):
            text = EARLIER_RULES
        yield Section(
            f"{heading}: {model}", text, views.full_claims(rows, with_published=is_papers)
        )
        text = ""
    if "checks" in tables:
        yield Section(
            "Every check behind the verdicts",
            "A margin is the measure less its baseline, with a 95% interval. Smallest is the least "
            "margin that would matter.",
            views.checks(tables["checks"]),
            folded=True,
        )


def _form_by_form(tables: Tables) -> Iterator[Section]:
    table = views.form_by_form(tables)
    texts = {
        "verdict: shared": "A form shares the subspace if, when it is left out of the fit, its "
        "texts still lie near their own concept's texts in the other forms.",
        "verdict: used": "The subspace is used in a form if patching in another concept raises the "
        "probability of that concept's answer beyond every control. That is tested only where the "
        f"model gives the right answer to at least {LEAST_ACCURACY:.0%} of the texts.",
    }
    if len(table):
        yield Section(
            "Form by form", " ".join(texts[name] for name in texts if name in table), table
        )


def _figures(tables: Tables) -> Iterator[Section]:
    """Every figure but the one that the report opens with."""
    models, lead = views.drawn_models(tables), lead_figure(tables)
    lead_name = lead.name if lead else None
    if "alignment" in tables:
        text = (
            f"{ALIGNMENT} Held out, one model's texts are paired with the other's texts of the "
            "same concept in another instance and form."
        )
        yield Section(
            "Alignment between models",
            _caption(tables, text, "Table 10"),
            views.alignment(tables["alignment"]),
            None if lead_name == "alignment" else ("alignment", partial(figures.alignment, tables)),
        )
        yield Section(
            "The models side by side",
            "How well all the dimensions of each layer tell concepts apart, over every pair of "
            "texts, and where the format-agnostic neurons lie. Dotted lines are chance.",
            figure=("across_models", partial(figures.across_models, tables)),
        )
    for model in models:
        model_tables = {
            name: where(table, model=model) for name, table in tables.items() if "model" in table
        }
        suffix = f": {model}" if len(models) > 1 else ""
        for drawn in _FIGURES:
            name = drawn.draw.__name__ + suffix
            if len(model_tables.get(drawn.table, ())) and name != lead_name:
                yield Section(
                    drawn.title + suffix,
                    _caption(tables, drawn.caption, drawn.in_paper),
                    figure=(name, partial(drawn.draw, model_tables)),
                )


def _table(
    tables: Tables, title: str, text: str, table: pd.DataFrame, in_paper: str = ""
) -> Section:
    return Section(title, _caption(tables, text, in_paper), table)


def _analysis_tables(tables: Tables) -> Iterator[Section]:
    section, is_papers = partial(_table, tables), _is_papers(tables)
    if {"rsa", "subspace", "neurons"} <= set(tables):
        yield section(
            "The full space",
            "Each score at its best layer, over all texts and dimensions. A neuron's evenness "
            "across forms is judged from its mean absolute activation, or from the absolute form "
            "means.",
            views.representation(tables, with_published=is_papers),
            "Table 1",
        )
    if "cka" in tables:
        yield section(
            "CKA between forms",
            "How alike the same instances are arranged in two forms, at the best layer. With the "
            "built-in forms, linguistic compares the languages; symbolic compares English, code "
            "and maths; and structural compares those three with structured records.",
            views.cka(tables["cka"], with_published=is_papers),
            "Table 2",
        )
    if "subspace" in tables:
        yield section(
            "The concept and form subspaces",
            "Each is fitted and scored on the same texts. The best layer is that of highest "
            "concept RSA.",
            views.subspaces(tables["subspace"], with_published=is_papers),
            "Table 4",
        )
    if "held_out" in tables:
        yield section(
            "Held-out scores",
            "Fitted on a third of the instances, with the layer and rank chosen there too, and "
            "scored on the rest. centred is every dimension of the subspace's layer, less the "
            "mean; form_centred is the same less each form's own mean, which takes no concept "
            "label. Intervals are 95%, over concepts.",
            views.held_out(tables["held_out"]),
        )
    if "rank_sweep" in tables:
        yield section(
            "Concept RSA by rank",
            "How well the subspace's first k directions tell concepts apart, at the best layer.",
            views.rank_sweep(tables["rank_sweep"]),
            "Table 9",
        )
    if "leave_out" in tables:
        yield section(
            "Scores on concepts left out",
            "Means and standard deviations over the choice of concepts that the subspace was "
            "fitted without. Among K concepts, a probe's chance is 1/K.",
            views.leave_out(tables["leave_out"]),
            "Table 11",
        )


def _intervention_tables(tables: Tables) -> Iterator[Section]:
    section, is_papers = partial(_table, tables), _is_papers(tables)
    summary = tables["patch_summary"]
    if "answer_summary" in tables:
        yield section(
            "The gain in the answer's probability",
            "How much likelier each patch makes the donor's concept applied to the target's "
            "instance, averaged over layers. fars patches the subspace. The controls are a random "
            "change of equal norm, a donor of a third concept or of the target's own (same), and "
            "the gain in the donor's own answer. full replaces the whole activation.",
            views.answers(tables["answer_summary"]),
        )
    yield section(
        "Full replacement",
        "The share of the ten likeliest next tokens that survive when the whole activation comes "
        "from the same instance in another form, averaged over layers, with 95% intervals.",
        views.pairs(summary, with_published=is_papers),
        "Table 3",
    )
    yield section(
        "Full replacement, with its controls",
        "The share of the ten likeliest next tokens that survive, beside a donor of another "
        "concept and no patch at all. With a shared ending, every text closes on the same token.",
        views.endings(summary),
    )
    yield section(
        "Subspace patching and ablation",
        "The share of the ten likeliest next tokens that survive a patch, and the KL divergence "
        "when a subspace is set to zero. Both are averaged over the pairs, layers and forms that "
        "were run, and each interval resamples whole concepts.",
        views.causal(tables, with_published=is_papers),
        "Table 5",
    )
    yield section(
        "Subspace patching, with its controls",
        "A held_out basis is fitted without the patched instance and its form. A strict method "
        "also takes its donor from another instance, which its basis has not seen either. "
        "equal_norm is a random subspace's change, scaled to the length of fars_strict's. "
        "donor_shift is how many nats closer the patch brings the output to the donor's own.",
        views.methods(summary, ALL, ("overlap", "kl", "donor_shift", "change_norm")),
    )
    if "ablation_summary" in tables:
        yield section(
            "Ablation, with its controls",
            "How far removing a subspace moves the output, as KL(clean ‖ ablated) in nats, and the "
            "length of the change to the activation.",
            views.ablations(tables["ablation_summary"]),
        )
    if "unembedding" in tables:
        yield section(
            "The subspace and the unembedding",
            "The share of the concepts' variance in the subspace that lies along the unembedding "
            "of the commonest next tokens, and the share that a random subspace would have. Where "
            "it is high, a patch sets those tokens' logits directly, and shows no computation.",
            tables["unembedding"][["model", "layer", "share", "chance", "tokens"]],
        )
    if "patch_domains" in tables:
        yield section(
            "Overlap by domain",
            "The share of the ten likeliest next tokens that survive, at the layer where a patch "
            "of the subspace keeps the most, and over all layers. A domain has few concepts, so "
            "its interval is rough.",
            views.domains(tables["patch_domains"]),
            "Table 12",
        )


def sections(tables: Tables) -> Iterator[Section]:
    yield from _form_by_form(tables)
    yield from dose_sections(tables)
    if "claims" in tables:
        yield from _claims(tables)
    if "spelling" in tables:
        yield Section(
            "Spelling alone",
            "Three stand-ins for a model that know only how a text is spelled, put through the "
            "same test of a subspace on a new form. If any beats chance, every verdict is "
            "confounded. If only their CKA between forms does, that confounds CKA and centroid "
            "RSA alone.",
            views.spelling(tables["spelling"]),
        )
    skipped = views.skipped(tables)
    if len(skipped):
        yield Section("Skipped", "What these stimuli or activations cannot support.", skipped)
    yield from _figures(tables)
    yield from _analysis_tables(tables)
    if "patch_summary" in tables:
        yield from _intervention_tables(tables)
    if "stimuli" in tables:
        for model, rows in tables["stimuli"].groupby("model", sort=False):
            yield Section(f"Stimuli: {model}", "Lengths in this model's tokens.", views.forms(rows))
            counts = rows.groupby("concept", sort=False).agg(
                instances=("instance", "nunique"), stimuli=("text", "size")
            )
            yield Section(f"Concepts: {model}", "", counts.reset_index(), folded=True)


PRESENTATION = Presentation(opening, sections)
