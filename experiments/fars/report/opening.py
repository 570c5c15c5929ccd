"""The first screen of a FARS report: its answer, one figure, and what was run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from experiments.fars.causal.summary import ALL
from experiments.fars.report import figures, form_figures, views
from experiments.fars.report.answer import answer, sizes
from experiments.report.page import Opening, Tables
from experiments.report.wording import layer_list, listed
from experiments.run_folder.files import where

_LONGEST_SAMPLE = 200

ALIGNMENT = (
    "How alike each pair of models' subspaces are, by two measures. Agreement that was learned "
    "puts a held-out point to the right of the untrained models', and the black stroke is what a "
    "model scores against a copy of itself. A score on the fitted texts is high by construction, "
    "so compare it with shuffled labels. Bars are 95% intervals."
)
PROTOCOLS = (
    "How well each layer tells concepts apart, in all its dimensions (left) and in the concept "
    "subspace (right). Top: how much closer texts of one concept lie than others (RSA). Bottom: a "
    "probe's accuracy. Red lines score the texts that were fitted. Blue and green lines, if there "
    "are any, score unseen texts, with 95% bands: see whether the green line, or on the left the "
    "blue, rises above the untrained model and the dotted null. Character n-grams show what "
    "spelling alone gives."
)
FOUR_WAYS = (
    "How many of the ten likeliest next tokens survive each kind of patch, averaged over pairs of "
    "forms and layers, with 95% intervals. A patch that changes little keeps them too, so only a "
    "gap between donors of the same and of another concept shows that the concept matters."
)


class Lead(NamedTuple):
    """The figure that a report opens with."""

    name: str
    draw: Callable[[], Figure]
    caption: str


def _sample(text: str) -> str:
    return text if len(text) <= _LONGEST_SAMPLE else f"{text[:_LONGEST_SAMPLE]}…"


def _samples(stimuli: pd.DataFrame) -> dict[str, str]:
    """One instance in two forms."""
    first = stimuli.iloc[0]
    # Activations that another tool made may come without texts.
    if not (isinstance(first["text"], str) and first["text"]):
        return {}
    facts = {"sample text": _sample(first["text"])}
    item = where(stimuli, concept=first["concept"], instance=first["instance"])
    others = item[item["form"] != first["form"]]
    if len(others):
        facts["in another form"] = _sample(others["text"].iloc[len(others) // 2])
    return facts | {"its concept": first["concept"]}


def _facts(tables: Tables) -> dict[str, str]:
    stimuli = tables["stimuli"]
    facts = {
        "model": listed(stimuli["model"]),
        "stimuli": sizes(stimuli),
        "forms": listed(stimuli["form"]),
        **_samples(stimuli),
    }
    for label, name in (("layers analysed", "subspace"), ("layers patched", "patch_summary")):
        if name in tables:
            rows = tables[name][tables[name]["layer"] != ALL]
            by_model = rows["layer"].astype(int).groupby(rows["model"], sort=False)
            facts[label] = "; ".join(dict.fromkeys(layer_list(layers) for _, layers in by_model))
    return facts


def lead_figure(tables: Tables) -> Lead | None:
    """Form against form. Or else the alignment of models, or one model's layers or patches."""
    if "form_pairs" in tables:
        caption = (
            "Does the subspace find the concept in a form that it has never seen? It is fitted to "
            "the concepts' mean activations without the row's form. A cell says how much closer a "
            "text in that form then lies to texts of its own concept in the column's form than to "
            "other concepts' texts. This rank correlation, concept RSA, is 0 by chance and at most "
            f"{tables['form_pairs']['ceiling'].max():.2f}. Blue cells show more than spelling only "
            "if the panel for spelling stays white."
        )
        return Lead("form_by_form", partial(form_figures.form_by_form, tables), caption)
    if "alignment" in tables:
        return Lead("alignment", partial(figures.alignment, tables), ALIGNMENT)
    if "subspace" in tables:
        name, draw, caption = "subspace", figures.protocols, PROTOCOLS
    elif "patch_summary" in tables:
        name, draw, caption = "patch_summary", figures.four_ways, FOUR_WAYS
    else:
        return None
    model = tables[name]["model"].iloc[0]
    suffix = ""
    if len(views.drawn_models(tables)) > 1:
        suffix, caption = f": {model}", f"The first model, {model}. {caption}"
    model_tables = {name: where(tables[name], model=model)}
    return Lead(draw.__name__ + suffix, partial(draw, model_tables), caption)


def opening(tables: Tables) -> Opening:
    if "stimuli" not in tables:  # a comparison that stopped before it gathered its runs
        sentences, facts = ["The comparison did not finish. Run its command again."], {}
    else:
        sentences, facts = answer(tables), _facts(tables)
    lead = lead_figure(tables)
    if lead is None:
        return Opening(sentences, facts)
    return Opening(sentences, facts, (lead.name, lead.draw), lead.caption)
