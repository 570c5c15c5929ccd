"""The first screen of a FARS report: is the concept readable, and does the output depend on it?"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from experiments.fars.causal.summary import ALL
from experiments.fars.report import figures, views
from experiments.pages.page import Opening, Tables
from experiments.pages.wording import counted, layer_list, listed, spanned
from experiments.run_folder.files import where

_LONGEST_SAMPLE = 240
_SUBSPACE = "a small subspace (FARS) that holds a text's concept whatever form it is written in"


class Lead(NamedTuple):
    """The figure that a report opens with."""

    name: str
    draw: Callable[[], Figure]
    caption: str


def _rows(tables: Tables, name: str, **equal: object) -> pd.DataFrame:
    return where(tables[name], **equal) if name in tables else pd.DataFrame()


def _controlled(tables: Tables, claim: str) -> pd.DataFrame:
    """A claim's row for each model on which it was tested against the controls."""
    rows = _rows(tables, "claims", claim=claim)
    return rows.dropna(subset="value") if len(rows) else rows


def _lead_is(passed: pd.Series) -> str:
    """Whether a score stands clear of its controls, given that for each model."""
    if passed.all():
        return "a clear lead"
    if passed.any():
        return f"a clear lead in {passed.sum()} of {len(passed)} models"
    return "no clear lead"


def _agreement(tables: Tables) -> str:
    """How alike the models' subspaces are, as a clause. Empty unless models were compared."""
    cca = _rows(tables, "alignment", metric="cca")
    if cca.empty:
        return ""
    held_out = where(cca, protocol="held_out", features="trained")
    if len(held_out):
        texts, rows = "unseen texts", held_out
        control = where(cca, protocol="held_out", features="untrained")["value"]
        control_name = "between untrained models"
        if control.empty:
            control, control_name = held_out["null"], "by chance"
    else:
        texts, rows = "the texts they were fitted to", where(cca, protocol="paper")
        control, control_name = rows["null"].dropna(), "with shuffled labels"
    against = f"against {spanned(control, '{:z.2f}')} {control_name}" if len(control) else ""
    return (
        f"; on {texts}, the models' subspaces correlate at {spanned(rows['value'], '{:z.2f}')} "
        f"(CCA), {against or 'with no control'}"
    )


def _readable(tables: Tables) -> list[str]:
    claims = _controlled(tables, "fars_probe")
    if claims.empty:
        return _readable_in_sample(tables)
    checks = _rows(tables, "checks", claim="fars_probe")
    controls = f"{spanned(claims['null'])} by chance"
    untrained = where(checks, against="an untrained model")["baseline"]
    if len(untrained):
        controls += f" and {spanned(untrained)} in an untrained model"
    # Losing to spelling is no evidence against the subspace, so it has a sentence of its own.
    passed = checks[checks["against"] != "character n-grams"].groupby("model")["passed"].all()
    return [
        "On unseen texts in an unseen form, a linear probe in that subspace names the concept "
        f"{spanned(claims['value'])} of the time, against {controls}: {_lead_is(passed)}.",
        *_spelling(tables),
    ]


def _readable_in_sample(tables: Tables) -> list[str]:
    claims = _rows(tables, "claims", claim="fars_probe")
    if claims.empty:
        return []
    shuffled = claims["paper_null"].dropna()
    if len(shuffled):
        control = f"{spanned(shuffled)} with shuffled labels"
    else:
        concepts = tables["stimuli"].groupby("model")["concept"].nunique()
        control = f"{spanned(1 / concepts)} by guessing"
    return [
        f"A linear probe in that subspace names the concept {spanned(claims['paper'])} of the "
        f"time, against {control}.",
        "The subspace was fitted to the very texts that were scored, which flatters it, and the "
        "probe was not tested on unseen ones.",
    ]


def _spelling(tables: Tables) -> list[str]:
    same_test = {"held_out": "instance_and_form", "space": "fars", "metric": "probe"}
    ngrams = _rows(tables, "held_out", features="ngram", **same_test)
    if ngrams.empty:
        return []
    score = spanned(ngrams["value"])
    if (ngrams["low"] > ngrams["null"]).any():
        return [
            f"Spelling also tells these stimuli apart (character n-grams score {score}), so they "
            "can neither show nor rule out that the subspace holds more than spelling."
        ]
    return [f"Spelling alone (character n-grams) scores {score}, not clearly above chance."]


def _patched(tables: Tables) -> list[str]:
    claims = _controlled(tables, "fars_overlap")
    if len(claims):
        kept = claims["value"]
        ending = (
            f"against {spanned(claims['null'])} from a text of another concept: "
            f"{_lead_is(claims['verdict'] == 'supported')}"
        )
    else:
        claims = _rows(tables, "claims", claim="fars_overlap")
        if claims.empty:
            return []
        kept, other = claims["paper"], claims["paper_null"].dropna()
        ending = "but no text of another concept was tried as a control"
        if len(other):
            ending = f"against {spanned(other)} from a text of another concept, with no test"
    return [
        "Patching the subspace in from a text of the same concept in another form keeps "
        f"{spanned(kept)} of the ten likeliest next tokens, {ending}."
    ]


def _answer(tables: Tables) -> list[str]:
    stimuli = tables["stimuli"]
    models = stimuli["model"].unique()
    subject = models[0] if len(models) == 1 else counted(len(models), "model")
    findings = [*_readable(tables), *_patched(tables)]
    if findings:
        return [f"We looked in {subject} for {_SUBSPACE}{_agreement(tables)}.", *findings]
    if len(views.skipped(tables)):
        status = "These stimuli cannot test for a concept subspace; the table Skipped says why."
    elif "patch_summary" in tables:
        status = "No patch crossed from one form to another, so none tests for a concept subspace."
    else:
        status = "Nothing has been tested yet: llm-analyze and llm-patch do that."
    return [f"We saved the activations of {subject} on {_sizes(stimuli)}.", status]


def _sizes(stimuli: pd.DataFrame) -> str:
    rows = where(stimuli, model=stimuli["model"].iloc[0])
    return (
        f"{counted(len(rows), 'text')} of {counted(rows['concept'].nunique(), 'concept')} "
        f"in {counted(rows['form'].nunique(), 'form')}"
    )


def _facts(tables: Tables) -> dict[str, str]:
    stimuli = tables["stimuli"]
    facts = {
        "model": listed(stimuli["model"]),
        "stimuli": _sizes(stimuli),
        "forms": listed(stimuli["form"]),
    }
    first = stimuli.iloc[0]
    # Activations that another tool made may come without texts.
    if isinstance(first["text"], str) and first["text"]:
        text = first["text"][:_LONGEST_SAMPLE]
        facts["sample text"] = text if text == first["text"] else f"{text}…"
        facts["its concept"] = first["concept"]
    for label, name in (("layers analysed", "subspace"), ("layers patched", "patch_summary")):
        if name in tables:
            rows = tables[name][tables[name]["layer"] != ALL]
            by_model = rows["layer"].astype(int).groupby(rows["model"], sort=False)
            facts[label] = "; ".join(dict.fromkeys(layer_list(layers) for _, layers in by_model))
    return facts


def lead_figure(tables: Tables) -> Lead | None:
    """The alignment of compared models; or else the first model's scores by layer, or patches."""
    if "alignment" in tables:
        caption = (
            "How alike each pair of models' subspaces are, by two measures; 1 is the same. "
            "Agreement that was learned puts a held-out point to the right of the untrained "
            "models'. The paper's protocol scores the texts that it fitted, so compare it with "
            "shuffled labels. Bars are 95% intervals."
        )
        return Lead("alignment", partial(figures.alignment, tables), caption)
    if "subspace" in tables:
        name, draw = "subspace", figures.protocols
        caption = (
            "How well each layer tells concepts apart, in all its dimensions (left) and in the "
            "subspace (right). Top: how much closer texts of one concept lie than others (RSA). "
            "Bottom: a probe's accuracy. Red lines score the texts that were fitted. "
        )
        if "held_out" in set(tables["subspace"]["protocol"]):
            caption += (
                "Blue and green score unseen texts, with 95% bands: see whether the green line, "
                "or on the left the blue, rises above the untrained model and the dotted null. "
                "Character n-grams show what spelling alone gives."
            )
    elif "patch_summary" in tables:
        name, draw = "patch_summary", figures.four_ways
        caption = (
            "How many of the ten likeliest next tokens survive each kind of patch, averaged over "
            "pairs of forms and layers, with 95% intervals. A patch that changes little keeps "
            "them too, so only a gap between donors of the same and of another concept shows "
            "that the concept matters."
        )
    else:
        return None
    model = tables[name]["model"].iloc[0]
    suffix = ""
    if len(views.drawn_models(tables)) > 1:
        suffix, caption = f": {model}", f"The first model, {model}. {caption}"
    model_tables = {name: where(tables[name], model=model)}
    return Lead(draw.__name__ + suffix, partial(draw, model_tables), caption.strip())


def opening(tables: Tables) -> Opening:
    if "stimuli" not in tables:  # a comparison that stopped before it gathered its runs
        answer, facts = ["The comparison did not finish. Run its command again."], {}
    else:
        answer, facts = _answer(tables), _facts(tables)
    lead = lead_figure(tables)
    if lead is None:
        return Opening(answer, facts)
    return Opening(answer, facts, (lead.name, lead.draw), lead.caption)
