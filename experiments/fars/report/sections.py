"""The report's sections on the FARS study, in reading order: claims, tables, figures."""

from collections.abc import Iterator
from functools import partial

from experiments.fars.causal.summary import ALL
from experiments.fars.report import figures, views
from experiments.fars.report.opening import lead_figure, opening
from experiments.method.checks import RULE
from experiments.pages.page import Section, Tables
from experiments.pages.report import Presentation
from experiments.run_folder.files import where

_HOW_TO_READ = (
    "The paper's protocol fits and scores on the same stimuli; the next column shows what it gives "
    "with concept labels shuffled, or with a donor of another concept. Published values "
    "are for the paper's own stimuli. A controlled value never scores an instance that its "
    "subspace was fitted on. "
)

# The table that each figure needs, the function that draws it, its title and its caption.
_FIGURES = (
    (
        "subspace",
        figures.protocols,
        "Concept structure by layer, under each protocol",
        "The paper's Figures 2a, 2b and 12, beside the controls. Bands are 95% intervals over "
        "concepts. The baselines and the null follow the strictest protocol in each panel.",
    ),
    (
        "rsa",
        figures.geometry,
        "The four model RDMs, and format-agnostic neurons",
        "Left: a dotted line is the 95th percentile of the best layer under free permutation. "
        "Right (Figure 2c): a neuron is agnostic above the 90th percentile of entropy, pooled over "
        "all layers, so 0.1 is an even spread.",
    ),
    (
        "cka",
        figures.cka,
        "CKA by invariance dimension",
        "Figure 10. The biased estimator is high even for unrelated data of this shape.",
    ),
    (
        "tsne",
        figures.tsne,
        "t-SNE at the best layer",
        "Figure 5. The subspace was fitted to these points, so compare its clusters with those of "
        "a subspace fitted to labels shuffled between instances.",
    ),
    ("rank_sweep", figures.rank_sweep, "How many dimensions", "Figure 7, with a 95% band."),
    (
        "leave_out",
        figures.leave_out,
        "Concepts left out of the fit",
        "Figure 8. Bars are standard deviations over splits.",
    ),
    (
        "patch_summary",
        figures.patching,
        "Patching by layer",
        "Figure 3, for each method, with 95% bands. Where a dashed line follows the solid "
        "one, the donor's concept makes no difference.",
    ),
    (
        "patch_summary",
        figures.asymmetry,
        "Full replacement by pair",
        "Figures 4, 11 and 13. With a shared ending, every text closes on the same token. A dotted "
        "line is how much the source's and the target's outputs overlap with no patch.",
    ),
    (
        "patch_summary",
        figures.four_ways,
        "Subspace patching four ways",
        "Figure 6: means over pairs and layers, with 95% intervals.",
    ),
    (
        "ablation_summary",
        figures.ablation,
        "Ablation by layer",
        "Setting a subspace to zero also removes its mean. The held-out and random subspaces are "
        "set to the mean of the text's own form. Bands are 95% intervals.",
    ),
)
_ANALYSIS_TABLES = (
    (
        "cka",
        views.cka,
        "Table 2: CKA",
        "Each dimension at its best layer. In TriForm, prose is English.",
    ),
    (
        "subspace",
        views.subspaces,
        "Table 4: FARS and the form subspace",
        "Fitted and scored on the same stimuli. The best layer is that of highest concept RSA.",
    ),
    (
        "held_out",
        views.held_out,
        "Tables 1 and 4, held out",
        "Fitted on a third of the instances, with the layer and k chosen there too, and scored "
        "on the rest. Intervals are 95%, over concepts.",
    ),
    ("rank_sweep", views.rank_sweep, "Table 9: concept RSA by rank", "At the best layer."),
    (
        "leave_out",
        views.leave_out,
        "Table 11: concepts left out",
        "Means and standard deviations over splits. Among K concepts, chance is 1/K.",
    ),
)


def _claims(tables: Tables) -> Iterator[Section]:
    for index, (model, rows) in enumerate(tables["claims"].groupby("model", sort=False)):
        text = "" if index else _HOW_TO_READ + RULE
        yield Section(f"The paper's claims: {model}", text, views.full_claims(rows))
    if "checks" in tables:
        yield Section(
            "Every check behind the verdicts",
            "A margin is the measure less its baseline, with a 95% interval. Smallest is the least "
            "margin that would matter.",
            views.checks(tables["checks"]),
            folded=True,
        )


def _figures(tables: Tables) -> Iterator[Section]:
    """Every figure but the one that the report opens with."""
    models, lead = views.drawn_models(tables), lead_figure(tables)
    if "alignment" in tables:
        yield Section(
            "Alignment between models",
            "Table 10, and the numbers of the figure at the top. Held out, one model's rows are "
            "paired with the other's rows of the same concept in another instance and form.",
            views.alignment(tables["alignment"]),
        )
        yield Section(
            "The models side by side",
            "Figure 2: the full space under the paper's protocol.",
            figure=("across_models", partial(figures.across_models, tables)),
        )
    for model in models:
        model_tables = {
            name: where(table, model=model) for name, table in tables.items() if "model" in table
        }
        suffix = f": {model}" if len(models) > 1 else ""
        for needed, draw, title, text in _FIGURES:
            name = draw.__name__ + suffix
            is_lead = lead is not None and name == lead.name
            if len(model_tables.get(needed, ())) and not is_lead:
                yield Section(title + suffix, text, figure=(name, partial(draw, model_tables)))


def _analysis_tables(tables: Tables) -> Iterator[Section]:
    if {"rsa", "subspace", "neurons"} <= set(tables):
        yield Section(
            "Table 1: the full space", "Each score at its best layer.", views.representation(tables)
        )
    for name, view, title, text in _ANALYSIS_TABLES:
        if name in tables:
            yield Section(title, text, view(tables[name]))


def _intervention_tables(tables: Tables) -> Iterator[Section]:
    summary = tables["patch_summary"]
    yield Section(
        "Table 3: full replacement",
        "Top-10 overlap with the clean output, averaged over layers, with 95% intervals.",
        views.pairs(summary),
    )
    yield Section("Table 3, with its controls", "Top-10 overlap.", views.endings(summary))
    yield Section(
        "Table 5: subspace patching and ablation",
        "Averaged over the pairs, layers and forms that were run. Each interval resamples whole "
        "concepts for the very mean that it stands beside.",
        views.causal(tables),
    )
    yield Section(
        "Table 5, with its controls",
        "A held_out basis is fitted without the patched instance. A strict method takes its donor "
        "from another instance, and its basis has seen neither instance nor the target's form. "
        "equal_norm is a random subspace's change, scaled to the length of fars_strict's. "
        "donor_shift is how many nats closer the patch brings the output to the donor's own.",
        views.methods(summary, ALL, ("overlap", "kl", "donor_shift", "change_norm")),
    )
    if "ablation_summary" in tables:
        yield Section(
            "Ablation, with its controls",
            "KL(clean ‖ ablated) in nats, and the length of the change.",
            views.ablations(tables["ablation_summary"]),
        )
    if "patch_domains" not in tables:
        return
    yield Section(
        "Table 12: overlap by domain",
        "At the layer where a FARS patch keeps the most, and over all layers. A domain has few "
        "concepts, so its interval is rough.",
        views.domains(tables["patch_domains"]),
    )


def sections(tables: Tables) -> Iterator[Section]:
    if "claims" in tables:
        yield from _claims(tables)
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
