"""A FARS study in sentences: is a subspace shared, in which forms, and is it used?"""

import shlex
from collections.abc import Iterator

import pandas as pd

from experiments.fars.causal.answer_summary import LEAST_ACCURACY
from experiments.fars.causal.summary import ALL
from experiments.fars.geometry.spelling import best_spelling
from experiments.fars.report import views
from experiments.fars.report.beside_paper import RHO, is_papers, under_papers_protocol
from experiments.method.checks import FEWEST_UNITS
from experiments.method.verdicts import (
    CONFOUNDED,
    INCONCLUSIVE,
    NOT_SUPPORTED,
    NOT_TESTED,
    SUPPORTED,
)
from experiments.report.page import Tables
from experiments.report.wording import counted, excerpt, layer_list, listed, spanned
from experiments.run_folder.files import where

FORM_NAMES = {
    "en": "English",
    "zh": "Chinese",
    "fr": "French",
    "code": "code",
    "math": "maths",
    "structured": "structured records",
}
_FOUND = {
    SUPPORTED: "is found in {}",
    NOT_SUPPORTED: "is not found in {}",
    INCONCLUSIVE: "can be neither shown nor ruled out in {}",
}
_GAIN = "{:z.3f}"


def _rows(tables: Tables, name: str, **equal: object) -> pd.DataFrame:
    return where(tables[name], **equal) if name in tables else pd.DataFrame(columns=list(equal))


def _judged(tables: Tables, claim: str, table: str = "claims") -> pd.DataFrame:
    """A claim's row for each model, or each form, that has a verdict on it."""
    rows = _rows(tables, table, claim=claim)
    return rows[rows["verdict"] != NOT_TESTED] if len(rows) else rows


def _is_confounded(claims: pd.DataFrame) -> bool:
    return len(claims) > 0 and bool(claims["verdict"].eq(CONFOUNDED).all())


def _found_in(rows: pd.DataFrame, column: str) -> str:
    """Such as "is found in a, and is not found in b"."""
    names = {verdict: listed(found[column]) for verdict, found in rows.groupby("verdict")}
    return ", and ".join(text.format(names[key]) for key, text in _FOUND.items() if key in names)


def _with_form_names(tables: Tables, rows: pd.DataFrame) -> pd.DataFrame:
    is_known = set(tables["stimuli"]["form"]) == set(FORM_NAMES)
    return rows.replace({"form": FORM_NAMES}) if is_known else rows


def _shared(tables: Tables) -> list[str]:
    if (claims := _judged(tables, "fars_shared")).empty:
        return []
    controls = "0 by chance"
    untrained = _rows(tables, "checks", claim="fars_shared", rival="untrained/fars_concept_rsa")
    if len(untrained):
        controls += f" and {spanned(untrained['baseline'], RHO)} with untrained weights"
    score = (
        "On a form left out of the fit, the subspace reaches a concept RSA of "
        f"{spanned(claims['value'], RHO)}, against {controls}."
    )
    if _is_confounded(claims):
        return [score]
    subspace = "A small subspace that holds a text's concept across the forms it can be written in"
    return [f"{subspace} {_found_in(claims, 'model')}. {score}", *_forms(tables)]


def _forms(tables: Tables) -> list[str]:
    rows = _with_form_names(tables, _judged(tables, "fars_shared", "form_verdicts"))
    if rows.empty:
        return []
    if rows["model"].nunique() == 1:
        return [f"Form by form, it {_found_in(rows, 'form')}."]
    models = rows.groupby("model", sort=False)
    return [f"Form by form, in {model} it {_found_in(own, 'form')}." for model, own in models]


def _on_average(claims: pd.DataFrame) -> str:
    layers = claims["layers"].unique()
    return "on average over " + (
        f"layers {layers[0]}" if len(layers) == 1 else "the patched layers"
    )


def _used_for_answers(tables: Tables, claims: pd.DataFrame) -> str:
    # The check with no rival is against no patch, whose baseline is 0.
    control = _rows(tables, "checks", claim="answer_shift")["baseline"].max()
    effect = (
        "Patching in another concept from another form raises the probability of that concept's "
        f"answer by {spanned(claims['value'], _GAIN)} {_on_average(claims)}, against at most "
        f"{control:z.3f} for the controls."
    )
    if _is_confounded(claims):
        return effect
    models = tables["stimuli"]["model"]
    if models.nunique() > 1:
        unable = listed(models[~models.isin(claims["model"])])
        rest = f" Use has no verdict in {unable}." if unable else ""
        return f"Use of the subspace {_found_in(claims, 'model')}. {effect}{rest}"
    by_form = _with_form_names(tables, _rows(tables, "form_verdicts", claim="answer_shift"))
    sentences = [f"Use of the subspace {_found_in(claims, 'model')}.", effect]
    if (by_form["verdict"] != NOT_TESTED).any():
        sentences.append(f"Form by form, use {_found_in(by_form, 'form')}.")
    # A mean over layers hides an effect that only a few have.
    if len(rows := _rows(tables, "answer_summary", method="fars", metric="gain")):
        gains = rows[rows["layer"] != ALL].groupby("layer")["value"].mean()
        sentences.append(f"The best layer, {gains.idxmax()}, gives {gains.max():z.3f}.")
    accuracy = _with_form_names(tables, tables["accuracy"])
    if unable := listed(accuracy["form"][accuracy["value"] < LEAST_ACCURACY]):
        sentences.append(f"In {unable}, too few of the model's answers are right for a verdict.")
    return " ".join(sentences)


def _used(tables: Tables) -> list[str]:
    if len(claims := _judged(tables, "answer_shift")):
        return [_used_for_answers(tables, claims)]
    accuracy = _with_form_names(tables, _rows(tables, "accuracy"))
    if len(accuracy) and accuracy["value"].max() < LEAST_ACCURACY:
        best = accuracy.iloc[accuracy["value"].argmax()]
        return [
            "Use of the subspace gets no verdict, because too few answers are right to begin with: "
            f"{best['value']:.0%} in {best['form']}, the best form."
        ]
    if (claims := _judged(tables, "donor_shift")).empty:
        return []
    effect = (
        "Patching in another concept from another form moves the next-token distribution "
        f"{spanned(claims['value'], _GAIN)} nats toward that text's, {_on_average(claims)}, "
        f"against {spanned(claims['null'], _GAIN)} for a random change."
    )
    if _is_confounded(claims):
        return [effect]
    return [f"Use of the subspace {_found_in(claims, 'model')}. {effect}"]


def _unembedding(tables: Tables) -> list[str]:
    if (rows := _rows(tables, "unembedding")).empty:
        return []
    return [
        f"In the patched layers, {spanned(rows['share'])} of the subspace's variance lies along "
        f"the unembedding of the next tokens, against {spanned(rows['chance'])} by chance."
    ]


def _agreement(tables: Tables) -> list[str]:
    cca = _rows(tables, "alignment", metric="cca", protocol="held_out")
    if cca.empty:
        return []
    trained, untrained = (where(cca, features=name) for name in ("trained", "untrained"))
    floor = "0 by chance"
    if len(untrained):
        floor = f"{spanned(untrained['value'], RHO)} between untrained models"
    if len(ceiling := trained["ceiling"].dropna()):
        floor += f" and {spanned(ceiling, RHO)} between a model and a copy of itself"
    return [
        f"On unseen texts, the models' subspaces correlate at {spanned(trained['value'], RHO)} "
        f"(CCA), against {floor}."
    ]


def _way_out_of_spelling(tables: Tables) -> str:
    if not is_papers(tables):
        return "To learn how to mend the stimuli, run subspan llm-stimuli on them."
    stimuli = tables["stimuli"]
    command = ["subspan", "llm-study", "--stimuli", "matched"]
    if views.has_tokens(stimuli) and stimuli["model"].nunique() == 1:
        command += ["--model", stimuli["model"].iloc[0]]
    return f"For a verdict, use the set that spelling cannot pass: {shlex.join(command)}"


def _next_steps(tables: Tables, judged: pd.DataFrame) -> Iterator[str]:
    """What stands between this run and a verdict on each question."""
    too_few = where(tables["claims"], cause="too_few")["claim"]
    needed = f"A verdict needs {FEWEST_UNITS} concepts."
    why = "That needs two forms, and the controls that --protocol paper skips."
    if len(views.skipped(tables)):
        why = "The table Skipped says why."
    if judged.empty:
        advice = f"{needed} For a variable with fewer labels, run subspan ask."
        yield advice if len(too_few) else f"The study gives no verdict. {why}"
        return
    for question, claims, table, command in (
        ("the forms share the subspace", ["fars_shared"], "subspace", "llm-analyze"),
        ("the model uses it", ["answer_shift", "donor_shift"], "patch_summary", "llm-patch"),
    ):
        if judged["claim"].isin(claims).any():
            continue
        if too_few.isin(claims).any():
            yield f"Whether {question} has no verdict. {needed}"
        elif table in tables:
            yield f"Whether {question} has no verdict. {why}"
        elif views.has_tokens(tables["stimuli"]):
            yield f"To test whether {question}, run subspan {command} with the same options."
        else:
            yield f"Activations cannot show whether {question}. Run subspan {command} on the model."


def _sizes(stimuli: pd.DataFrame) -> str:
    rows = where(stimuli, model=stimuli["model"].iloc[0])
    return (
        f"{counted(len(rows), 'text')} of {counted(rows['concept'].nunique(), 'concept')} "
        f"in {counted(rows['form'].nunique(), 'form')}"
    )


def _without_claims(tables: Tables) -> list[str]:
    stimuli = tables["stimuli"]
    saved = f"We saved the activations of {listed(stimuli['model'])} on {_sizes(stimuli)}."
    if len(views.skipped(tables)):
        return [
            "These stimuli cannot test for a concept subspace. The table Skipped says why.",
            saved,
        ]
    if "patch_summary" in tables:
        return [
            "No patch crossed from one form to another, so none tests for a concept subspace.",
            saved,
        ]
    return [saved, "To test them, run subspan llm-analyze or llm-patch with the same options."]


def answer(tables: Tables) -> list[str]:
    if "stimuli" not in tables:  # a comparison that stopped before it gathered its runs
        return ["The comparison did not finish. Run its command again."]
    if "claims" not in tables:
        return _without_claims(tables)
    judged = tables["claims"][tables["claims"]["verdict"] != NOT_TESTED]
    # On the paper's own stimuli, the comparison with it is what the reader came for.
    sentences = under_papers_protocol(tables) if is_papers(tables) or judged.empty else []
    sentences += [*_shared(tables), *_used(tables), *_agreement(tables)]
    main = judged[judged["claim"].isin(["fars_shared", "answer_shift", "donor_shift"])]
    if not _is_confounded(main):
        return [*sentences, *_unembedding(tables), *_next_steps(tables, judged)]
    spelling = (
        f"On these stimuli, spelling alone passes the test: {best_spelling(tables['spelling'])}. "
        "So subspan gives no verdict."
    )
    ordered = [*sentences, spelling] if is_papers(tables) else [spelling, *sentences]
    return [*ordered, _way_out_of_spelling(tables)]


def facts(tables: Tables) -> dict[str, str]:
    if "stimuli" not in tables:
        return {}
    stimuli = tables["stimuli"]
    first = stimuli.iloc[0]
    found = {
        "model": listed(stimuli["model"]),
        "stimuli": _sizes(stimuli),
        "forms": listed(stimuli["form"]),
    }
    if isinstance(first["text"], str) and first["text"]:  # another tool's activations may have none
        found["sample text"] = excerpt(first["text"])
        item = where(stimuli, concept=first["concept"], instance=first["instance"])
        if len(others := item["text"][item["form"] != first["form"]]):
            found["in another form"] = excerpt(others.iloc[len(others) // 2])
        found["its concept"] = first["concept"]
    for label, name in (("layers analysed", "subspace"), ("layers patched", "patch_summary")):
        if name in tables:
            rows = tables[name][tables[name]["layer"] != ALL]
            by_model = rows["layer"].astype(int).groupby(rows["model"], sort=False)
            found[label] = "; ".join(dict.fromkeys(layer_list(layers) for _, layers in by_model))
    return found
