"""The report on the FARS study, in reading order: verdicts, figures, tables."""

from collections.abc import Iterator
from functools import partial

from experiments.fars.causal.answer_summary import LEAST_ACCURACY
from experiments.fars.report import figures, paper_tables, patch_figures, views
from experiments.fars.report.answer import answer, facts
from experiments.fars.report.beside_paper import is_papers
from experiments.fars.verdicts import RULE
from experiments.report.cells import every_check
from experiments.report.dose import dose_sections
from experiments.report.page import Opening, Section, Tables
from experiments.report.presentation import Presentation
from experiments.report.views import View, only, opening_with, sections_of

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

_FORM_PAIRS = View(
    ["form_pairs"],
    "Form against form",
    "Does the subspace find the concept in a form that it has never seen? It is fitted to the "
    "concepts' mean activations without the row's form. A cell says how much closer a text in that "
    "form then lies to texts of its own concept in the column's form than to other concepts' "
    "texts. This rank correlation, concept RSA, is 0 by chance, and the scale ends at the most "
    "that these stimuli allow. Blue cells show more than spelling only if the panel for spelling "
    "stays white.",
    figure=figures.form_by_form,
)
_SIDE_BY_SIDE = View(
    ["subspace", "neurons"],
    "The models side by side",
    "How well all the dimensions of each layer tell concepts apart, over every pair of texts, and "
    "where the format-agnostic neurons lie. Dotted lines are chance.",
    figure=figures.across_models,
)
_PROTOCOLS = View(
    ["subspace"],
    "Concept structure by layer",
    "How well each layer tells concepts apart, in all its dimensions (left) and in the concept "
    "subspace (right). Top: how much closer texts of one concept lie than others (RSA). Bottom: a "
    "probe's accuracy. Red lines score the texts that were fitted. Blue and green lines, if there "
    "are any, score unseen texts, with 95% bands: see whether the green line, or on the left the "
    "blue, rises above the untrained model and the dotted null. Character n-grams show what "
    "spelling alone gives.",
    figure=figures.protocols,
    in_paper="Figures 2 and 12",
)
_FOUR_WAYS = View(
    ["patch_summary"],
    "Each kind of patch",
    "How many of the ten likeliest next tokens survive each kind of patch, averaged over pairs of "
    "forms and layers, with 95% intervals. A patch that changes little keeps them too, so only a "
    "gap between donors of the same and of another concept shows that the concept matters.",
    figure=patch_figures.four_ways,
    in_paper="Figure 6",
)
_BY_FORM = View(
    [],
    "Form by form",
    "A form shares the subspace if, when it is left out of the fit, its texts still lie near their "
    "own concept's texts in the other forms. The subspace is used in a form if patching in another "
    "concept raises the probability of that concept's answer beyond every control. That is tested "
    f"only where the model gives the right answer to at least {LEAST_ACCURACY:.0%} of the texts.",
    views.form_by_form,
    optional=["form_verdicts", "accuracy"],
)
_CONTROLS = (
    every_check("checks"),
    View(
        ["spelling"],
        "Spelling alone",
        "Three stand-ins for a model that know only how a text is spelled, put through the same "
        "test of a subspace on a new form. If any beats chance, every verdict is confounded. If "
        "only their CKA between forms does, that confounds CKA and centroid RSA alone.",
        views.spelling,
    ),
    View(
        ["alignment"],
        "Alignment between models",
        "How alike each pair of models' subspaces are, by two measures, with 95% intervals. A "
        "score on the fitted texts (paper) is high by construction, so compare it with the null "
        "of shuffled labels. Held out, one model's texts are paired with the other's texts of the "
        "same concept in another instance and form. Agreement that was learned lies above that of "
        "the untrained models, and the ceiling is what a model scores against a copy of itself.",
        paper_tables.table_10,
        in_paper="Table 10",
    ),
)
_FIGURES = (
    View(
        ["answer_summary"],
        "Patching, scored on the answer",
        "Each panel patches from a donor in one form into a target in another. The donor has "
        "another concept and another instance. If the model uses the subspace, the blue line "
        "rises above the controls: the answer moves to the donor's concept applied to the "
        "target's own instance. The purple line rises if the patch only carries the donor's own "
        "answer. Replacing the whole activation is shown for scale. Bands are 95% intervals.",
        figure=patch_figures.answers,
    ),
    _PROTOCOLS,
    View(
        ["rsa"],
        "What shapes each layer, and format-agnostic neurons",
        "Left: how well the distances between activations follow concept, form, surface counts "
        "(bias) and prose against notation (language type). A dotted line is what the best layer "
        "reaches by chance one time in twenty. Right: the share of a layer's neurons that are "
        "among the tenth of all neurons whose activity is most even across forms, so that 0.1 is "
        "an even spread over layers.",
        figure=figures.geometry,
        optional=["neurons"],
        in_paper="Figure 2",
    ),
    View(
        ["cka"],
        "How alike two forms are represented",
        "CKA is 1 when the same instances are arranged alike in two forms. The biased estimator is "
        "high even for unrelated data of this shape, and the debiased one is then 0.",
        figure=figures.cka,
        in_paper="Figure 10",
    ),
    View(
        ["tsne"],
        "The texts as a map (t-SNE), at the best layer",
        "Each point is a text, and near points have similar activations. The subspace was fitted "
        "to these points, so compare its clusters with those of a subspace fitted to labels "
        "shuffled between instances.",
        figure=figures.tsne,
        in_paper="Figure 5",
    ),
    View(
        ["rank_sweep"],
        "How many dimensions",
        "How well the subspace's first k directions tell concepts apart at the best layer, with a "
        "95% band, and how much of the spread between the concepts' means those directions hold.",
        paper_tables.table_9,
        figures.rank_sweep,
        in_paper="Table 9 and Figure 7",
    ),
    View(
        ["leave_out"],
        "Concepts left out of the fit",
        "Whether a subspace that was fitted without K concepts still tells those K apart, and does "
        "so better than a random subspace. Means and standard deviations are over the choice of "
        "them. Among K concepts, a probe's chance is 1/K.",
        paper_tables.table_11,
        figures.leave_out,
        in_paper="Table 11 and Figure 8",
    ),
    View(
        ["patch_summary"],
        "Patching by layer",
        "How much of the target's next-token distribution survives each kind of patch: the share "
        "of its ten likeliest tokens, and the KL divergence, with 95% bands. Where a dashed line "
        "follows the solid one, the donor's concept makes no difference.",
        figure=patch_figures.patching,
        in_paper="Figure 3",
    ),
    View(
        ["patch_summary"],
        "Replacing the whole activation, by pair of forms",
        "The share of the target's ten likeliest next tokens that survive, beside a donor of "
        "another concept. With a shared ending, every text closes on the same token. A dotted line "
        "is how much the source's and the target's outputs overlap with no patch.",
        figure=patch_figures.asymmetry,
        in_paper="Figures 4, 11 and 13",
    ),
    _FOUR_WAYS,
    View(
        ["ablation_summary"],
        "Ablation, with its controls",
        "How far removing a subspace moves the next-token distribution, with 95% bands. Setting "
        "it to zero also removes its mean. The held-out and random subspaces are set to the mean "
        "of the text's own form.",
        figure=patch_figures.ablation,
    ),
)
_TABLES = (
    View(
        ["stimuli", "rsa", "subspace", "neurons"],
        "The full space",
        "Each score at its best layer, over all texts and dimensions. A neuron's evenness across "
        "forms is judged from its mean absolute activation, or from the absolute form means.",
        paper_tables.table_1,
        in_paper="Table 1",
    ),
    View(
        ["stimuli", "cka"],
        "CKA between forms",
        "How alike the same instances are arranged in two forms, at the best layer. With the "
        "built-in forms, linguistic compares the languages; symbolic compares English, code "
        "and maths; and structural compares those three with structured records.",
        paper_tables.table_2,
        in_paper="Table 2",
    ),
    View(
        ["stimuli", "subspace"],
        "The concept and form subspaces",
        "Each is fitted and scored on the same texts. The best layer has the highest concept RSA.",
        paper_tables.table_4,
        in_paper="Table 4",
    ),
    View(
        ["held_out"],
        "Held-out scores",
        "Fitted on a third of the instances, with the layer and rank chosen there too, and "
        "scored on the rest. centred is every dimension of the subspace's layer, less the "
        "mean; form_centred is the same less each form's own mean, which takes no concept "
        "label. Intervals are 95%, over concepts.",
        views.held_out,
    ),
    View(
        ["stimuli", "patch_summary"],
        "Full replacement",
        "The share of the ten likeliest next tokens that survive when the whole activation comes "
        "from the same instance in another form, averaged over layers, with 95% intervals.",
        paper_tables.table_3,
        in_paper="Table 3",
    ),
    View(
        ["stimuli", "patch_summary"],
        "Subspace patching and ablation",
        "The share of the ten likeliest next tokens that survive a patch, and the KL divergence "
        "when a subspace is set to zero. Both are averaged over the pairs, layers and forms that "
        "were run, and each interval resamples whole concepts.",
        paper_tables.table_5,
        optional=["ablation_summary"],
        in_paper="Table 5",
    ),
    View(
        ["patch_summary"],
        "Subspace patching, with its controls",
        "A held_out basis is fitted without the patched instance and its form. A strict method "
        "also takes its donor from another instance, which its basis has not seen either. "
        "equal_norm is a random subspace's change, scaled to the length of fars_strict's. "
        "donor_shift is how many nats closer the patch brings the output to the donor's own.",
        views.methods,
    ),
    View(
        ["unembedding"],
        "The subspace and the unembedding",
        "The share of the concepts' variance in the subspace that lies along the unembedding "
        "of the commonest next tokens, and the share that a random subspace would have. Where "
        "it is high, a patch sets those tokens' logits directly, and shows no computation.",
        lambda rows: rows[["model", "layer", "share", "chance", "tokens"]],
    ),
    View(
        ["patch_domains"],
        "Overlap by domain",
        "The share of the ten likeliest next tokens that survive, at the layer where a patch "
        "of the subspace keeps the most, and over all layers. A domain has few concepts, so "
        "its interval is rough.",
        paper_tables.table_12,
        in_paper="Table 12",
    ),
    View(["stimuli"], "Stimuli", "Lengths in this model's tokens.", views.forms, each="model"),
    View(["stimuli"], "Concepts", "", views.concepts, folded=True),
)


def _models(tables: Tables) -> dict[str, Tables]:
    """Each model's tables, by what ends the titles and the names of its figures."""
    models = tables["stimuli"]["model"].unique() if "stimuli" in tables else []
    return {f": {model}" * (len(models) > 1): only(tables, "model", model) for model in models}


def opening(tables: Tables) -> Opening:
    """Form against form. Or else the models side by side, or one model's layers or patches."""
    with_figure = partial(opening_with, answer(tables), facts(tables))
    if "form_pairs" in tables or "alignment" in tables or "stimuli" not in tables:
        return with_figure([_FORM_PAIRS, _SIDE_BY_SIDE], tables)
    suffix, first = next(iter(_models(tables).items()))
    about = f"The first model{suffix}. " if suffix else ""
    leads = [view._replace(text=about + view.text) for view in (_PROTOCOLS, _FOUR_WAYS)]
    return with_figure(leads, first, suffix)


def sections(tables: Tables) -> Iterator[Section]:
    cite = is_papers(tables)
    title, paper = ("The paper's claims", _PAPER) if cite else ("Verdicts", "")
    claims = View(["claims"], title, paper + _HOW_TO_READ, views.claims, each="model")
    yield from sections_of([_BY_FORM], tables)
    yield from dose_sections(tables)
    yield from sections_of([claims, *_CONTROLS], tables, cite=cite)
    if len(skipped := views.skipped(tables)):
        yield Section("Skipped", "What these stimuli or activations cannot support.", skipped)
    if "alignment" in tables:
        yield from sections_of([_SIDE_BY_SIDE], tables)
    for suffix, own in _models(tables).items():
        yield from sections_of(_FIGURES, own, suffix, cite=cite)
    yield from sections_of(_TABLES, tables, cite=cite)


PRESENTATION = Presentation(opening, sections)
