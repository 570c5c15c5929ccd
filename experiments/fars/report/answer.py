"""A FARS study in three sentences: is a subspace shared, in which forms, and is it used?"""

from collections.abc import Iterable, Mapping

import pandas as pd

from experiments.fars.causal.answer_summary import LEAST_ACCURACY
from experiments.fars.causal.summary import ALL
from experiments.fars.claims import ANSWER_CONTROLS
from experiments.fars.geometry.spelling import best_spelling
from experiments.fars.report import views
from experiments.fars.verdicts import FEWEST_CONCEPTS
from experiments.method.vocabulary import EARLIER_RULES
from experiments.report.page import Tables
from experiments.report.wording import counted, listed, spanned
from experiments.run_folder.files import where

FORM_NAMES = {
    "en": "English",
    "zh": "Chinese",
    "fr": "French",
    "code": "code",
    "math": "maths",
    "structured": "structured records",
}

_SUBSPACE = "a small subspace that holds a text's concept across the forms it can be written in"
_RHO = "{:z.2f}"
_FOUND = {
    "supported": "is found in {}",
    "not supported": "is not found in {}",
    "inconclusive": "can be neither shown nor ruled out in {}",
}


def _rows(tables: Tables, name: str, **equal: object) -> pd.DataFrame:
    return where(tables[name], **equal) if name in tables else pd.DataFrame(columns=list(equal))


def _judged(tables: Tables, claim: str) -> pd.DataFrame:
    """A claim's row for each model that has a verdict on it."""
    rows = _rows(tables, "claims", claim=claim)
    return rows[rows["verdict"] != "not tested"] if len(rows) else rows


def _by_verdict(names: Mapping[str, Iterable[str]], clauses: Mapping[str, str]) -> str:
    parts = [text.format(listed(names[key])) for key, text in clauses.items() if key in names]
    return ", and ".join(parts)


def _models_by_verdict(claims: pd.DataFrame) -> dict[str, pd.Series]:
    return {verdict: rows["model"] for verdict, rows in claims.groupby("verdict")}


def _form_names(tables: Tables, forms: Iterable[str]) -> list[str]:
    is_known = set(tables["stimuli"]["form"]) == set(FORM_NAMES)
    return [FORM_NAMES[form] if is_known else form for form in forms]


def _why_untested(tables: Tables, claims: pd.DataFrame) -> str:
    if claims.empty:
        if "held_out" not in tables and "skipped" in tables:
            return "the table Skipped says why"
        return "llm-analyze does that"
    if claims["value"].notna().any():
        return (
            f"a verdict needs {FEWEST_CONCEPTS} concepts, and for a variable with fewer labels "
            "there is subspan ask"
        )
    return (
        f"texts of one concept lie close together in it (RSA {spanned(claims['paper'], _RHO)}), "
        "but those are the very texts that it was fitted to, which flatters it"
    )


def _shared(tables: Tables) -> str:
    claims, models = _judged(tables, "fars_shared"), listed(tables["stimuli"]["model"])
    if claims.empty:
        why = _why_untested(tables, _rows(tables, "claims", claim="fars_rsa"))
        return f"It was not tested whether there is, in {models}, {_SUBSPACE}: {why}."
    score = f"a concept RSA of {spanned(claims['value'], _RHO)}"
    if (claims["verdict"] == "confounded").all():
        return (
            f"These stimuli cannot show whether there is, in {models}, {_SUBSPACE}, because "
            f"spelling alone passes the test: on a form left out of the fit, the subspace reaches "
            f"{score}, and {best_spelling(tables['spelling'])}."
        )
    controls = "0 by chance"
    untrained = _rows(tables, "checks", claim="fars_shared", against="an untrained model")
    if len(untrained):
        controls += f" and {spanned(untrained['baseline'], _RHO)} with untrained weights"
    return (
        f"{_SUBSPACE.capitalize()} {_by_verdict(_models_by_verdict(claims), _FOUND)}: on a form "
        f"left out of the fit, it reaches {score}, against {controls}."
    )


def _in_forms(tables: Tables, rows: pd.DataFrame) -> str:
    """Those of one model's rows that are supported."""
    forms = rows.loc[rows["verdict"] == "supported", "form"]
    if len(forms) == len(rows) > 2:
        return f"all {len(rows)} forms"
    return listed(_form_names(tables, forms)) or "no form"


def _forms(tables: Tables) -> list[str]:
    rows = _rows(tables, "form_verdicts", claim="fars_shared")
    if rows.empty or (rows["verdict"] == "not tested").all():
        return []
    if (rows["verdict"] == "confounded").all():
        means = rows.groupby("form", sort=False)["value"].mean()
        least, most = _form_names(tables, [means.idxmin(), means.idxmax()])
        return [
            f"For the same reason no single form gets a verdict, though the scores run from "
            f"{means.min():z.2f} in {least} to {means.max():z.2f} in {most}."
        ]
    if rows["model"].nunique() > 1:
        models: dict[str, list[str]] = {}
        for model, of_model in rows.groupby("model", sort=False):
            models.setdefault(_in_forms(tables, of_model), []).append(model)
        parts = [f"{forms} in {listed(names)}" for forms, names in models.items()]
        return [f"Form by form, it is found for {'; for '.join(parts)}."]
    if (rows["verdict"] == "supported").all():
        scores = spanned(rows["value"], _RHO)
        return [f"It is found in {_in_forms(tables, rows)}, each left out in turn (RSA {scores})."]
    forms = {key: _form_names(tables, found["form"]) for key, found in rows.groupby("verdict")}
    return [f"Form by form, it {_by_verdict(forms, _FOUND)}."]


def _at_layers(claims: pd.DataFrame) -> str:
    layers = claims["layers"].unique()
    return f"layers {layers[0]}" if len(layers) == 1 else "each model's patched layers"


def _best_layer(tables: Tables) -> str:
    """A mean over layers hides an effect that only a few have."""
    rows = _rows(tables, "answer_summary", method="fars", metric="gain")
    if rows.empty:
        return ""
    gains = rows[rows["layer"] != ALL].groupby("layer")["value"].mean()
    return f" (the best layer, {gains.idxmax()}, gives {gains.max():z.3f})"


def _used_for_answers(tables: Tables, claims: pd.DataFrame) -> str:
    by_form = _rows(tables, "form_verdicts", claim="answer_shift")
    checks = _rows(tables, "checks", claim="answer_shift")
    controls = checks[checks["against"].isin(ANSWER_CONTROLS.values())].groupby("model")["baseline"]
    effect = (
        f"patching in another concept from another form raises the probability of that concept's "
        f"answer by {spanned(claims['value'], '{:z.3f}')} on average over {_at_layers(claims)}, "
        f"against at most {controls.max().max():z.3f} for the controls"
    )
    if (claims["verdict"] == "confounded").all():
        return f"Nor can the stimuli show whether it is used, although {effect}."
    verdicts = _by_verdict(_models_by_verdict(claims), _FOUND)
    if tables["stimuli"]["model"].nunique() > 1:
        unable = [name for name in tables["stimuli"]["model"] if name not in set(claims["model"])]
        rest = f"; use has no verdict in {listed(unable)}" if unable else ""
        return f"Use of the subspace {verdicts}: {effect}{rest}."
    tested = listed(_form_names(tables, by_form["form"]))
    used = _in_forms(tables, by_form)
    if (claims["verdict"] == "supported").all() and (by_form["verdict"] != "supported").any():
        tested += f" (form by form, in {used})"
    accuracy = tables["accuracy"]
    unable = accuracy.loc[accuracy["value"] < LEAST_ACCURACY, "form"]
    rest = ""
    if len(unable):
        names = listed(_form_names(tables, unable))
        rest = f"; in {names}, too few of its answers are right for a verdict"
    verdict = _FOUND[claims["verdict"].item()].format(tested)
    return f"Use of the subspace {verdict}: {effect}{_best_layer(tables)}{rest}."


def _used_for_output(claims: pd.DataFrame, checks: pd.DataFrame) -> str:
    random = where(checks, against=ANSWER_CONTROLS["equal_norm"])["baseline"]
    effect = (
        f"patching in another concept from another form moves the next-token distribution "
        f"{spanned(claims['value'], '{:z.3f}')} nats toward that text's, on average over "
        f"{_at_layers(claims)}, against {spanned(random, '{:z.3f}')} for a random change"
    )
    if (claims["verdict"] == "confounded").all():
        return f"Nor can the stimuli show whether it is used, although {effect}."
    return f"Use of the subspace {_by_verdict(_models_by_verdict(claims), _FOUND)}: {effect}."


def _used(tables: Tables) -> str:
    if len(claims := _judged(tables, "answer_shift")):
        return _used_for_answers(tables, claims)
    accuracy = _rows(tables, "accuracy")
    if len(accuracy) and accuracy["value"].max() < LEAST_ACCURACY:
        best = accuracy.iloc[accuracy["value"].argmax()]
        return (
            "Whether it is used gets no verdict, because too few answers are right to begin with: "
            f"{best['value']:.0%} in {_form_names(tables, [best['form']])[0]}, the best form."
        )
    if len(claims := _judged(tables, "donor_shift")):
        return _used_for_output(claims, _rows(tables, "checks", claim="donor_shift"))
    if len(claims := _rows(tables, "claims", claim="fars_overlap")):
        return (
            "Whether it is used was not tested against controls; a patch from the same concept in "
            f"another form keeps {spanned(claims['paper'])} of the ten likeliest next tokens."
        )
    if "patch_summary" in tables:
        return (
            "Whether it is used was not tested, because no patch crossed from one form to another."
        )
    return "Whether it is used was not tested: llm-patch does that."


def _unembedding(tables: Tables) -> list[str]:
    if (rows := _rows(tables, "unembedding")).empty:
        return []
    return [
        f"In the patched layers, {spanned(rows['share'])} of the subspace's variance lies along "
        f"the unembedding of the next tokens, against {spanned(rows['chance'])} by chance."
    ]


def _agreement(tables: Tables) -> list[str]:
    """How alike the models' subspaces are. Nothing unless models were compared."""
    cca = _rows(tables, "alignment", metric="cca")
    if cca.empty:
        return []
    held_out = where(cca, protocol="held_out", features="trained")
    if held_out.empty:
        return [
            "On the texts that they were fitted to, which flatters them, the models' subspaces "
            f"correlate at {spanned(where(cca, protocol='paper')['value'], _RHO)} (CCA)."
        ]
    untrained = where(cca, protocol="held_out", features="untrained")["value"]
    floor = (
        f"{spanned(untrained, _RHO)} between untrained models" if len(untrained) else "0 by chance"
    )
    ceiling = held_out["ceiling"].dropna()
    if len(ceiling):
        floor += f" and {spanned(ceiling, _RHO)} between a model and a copy of itself"
    return [
        f"On unseen texts, the models' subspaces correlate at {spanned(held_out['value'], _RHO)} "
        f"(CCA), against {floor}."
    ]


def sizes(stimuli: pd.DataFrame) -> str:
    rows = where(stimuli, model=stimuli["model"].iloc[0])
    return (
        f"{counted(len(rows), 'text')} of {counted(rows['concept'].nunique(), 'concept')} "
        f"in {counted(rows['form'].nunique(), 'form')}"
    )


def answer(tables: Tables) -> list[str]:
    stimuli = tables["stimuli"]
    saved = f"We saved the activations of {listed(stimuli['model'])} on {sizes(stimuli)}."
    if "claims" not in tables:
        if len(views.skipped(tables)):
            status = "These stimuli cannot test for a concept subspace; the table Skipped says why."
        elif "patch_summary" in tables:
            status = (
                "No patch crossed from one form to another, so none tests for a concept subspace."
            )
        else:
            status = "Nothing has been tested yet: llm-analyze and llm-patch do that."
        return [saved, status]
    if views.has_earlier_verdicts(tables["claims"]):
        return [saved, EARLIER_RULES]
    use = [_used(tables), *_unembedding(tables)]
    return [_shared(tables), *_forms(tables), *use, *_agreement(tables)]
