"""The first screen of a RASP-L report: can the model do the task, and does it hold and use the
program's variables?"""

from dataclasses import replace
from functools import partial

import pandas as pd

from experiments.method.swap_verdicts import CONTROLS, FOLLOWING
from experiments.method.verdicts import COMPETENT, UNTESTED, deciding_erasures
from experiments.method.vocabulary import (
    CONFOUNDED,
    DECODABLE,
    EARLIER_RULES,
    INCONCLUSIVE,
    READ_OUT,
    READABLE,
    TRIVIAL,
    USED,
    has_earlier_rules,
)
from experiments.rasp.method.rival_verdicts import has_one_comparison, judge_rivals
from experiments.rasp.report import figures
from experiments.report.page import Opening, Tables
from experiments.report.wording import counted, layer_list, listed, spanned
from experiments.run_folder.files import where

_MEANINGS = {
    USED: "the model uses {}",
    CONFOUNDED: "the model uses {}, or something that never disagrees with it",
    DECODABLE: "use is not shown",
}


def _run_keys(table: pd.DataFrame) -> list[str]:
    """The columns that tell one model's rows from another's."""
    return [key for key in ("task", "seed") if key in table]


def _mean_by_run(scores: pd.DataFrame) -> pd.Series:
    return scores.groupby(_run_keys(scores))["exact_match"].mean()


def _names(chosen: pd.DataFrame, verdicts: pd.DataFrame) -> str:
    """The variables in some rows of `verdicts`, with a count where other runs disagree."""
    runs = verdicts["variable"].value_counts()
    # Quoted, since a user's name may be a common word, such as "first".
    return listed(
        f'"{name}"' if len(rows) == runs[name] else f'"{name}" ({len(rows)} of {runs[name]} runs)'
        for name, rows in chosen.groupby("variable", sort=False)
    )


def _checks_of(chosen: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    return checks.merge(chosen[[*_run_keys(chosen), "variable"]])


def _beside_best_control(chosen: pd.DataFrame, checks: pd.DataFrame) -> tuple[str, str]:
    by_variable = _checks_of(chosen, checks).groupby([*_run_keys(chosen), "variable"])
    return spanned(by_variable["value"].first()), spanned(by_variable["baseline"].max())


def _ability(scores: pd.DataFrame, *, is_compiled: bool) -> str:
    tasks, runs = listed(scores["task"]), len(_mean_by_run(scores))
    if "model" in scores:
        subject = f"After worked examples of {tasks}, {listed(scores['model'])} scored"
        familiar = "the examples' lengths"
    elif is_compiled:
        subject = f"A transformer that was compiled from the program of {tasks} scored"
        familiar = "the lengths that probes are fitted on"
    else:
        models = "a transformer" if runs == 1 else f"{runs} transformers"
        subject = f"After training on {tasks}, {models} scored"
        familiar = "the training lengths"
    is_longer = scores["length"] > scores["train_length"]
    groups = {familiar: scores[~is_longer], "greater lengths": scores[is_longer]}
    shares = [
        f"{spanned(_mean_by_run(rows))} at {lengths}"
        for lengths, rows in groups.items()
        if len(rows)
    ]
    return f"{subject} {' and '.join(shares)}, counting unseen sequences that are wholly right."


def _readable(verdicts: pd.DataFrame, checks: pd.DataFrame) -> str:
    variables = counted(verdicts["variable"].nunique(), "intermediate variable")
    start = f"The reference code, in the language RASP-L, has {variables}"
    trivial = where(verdicts, verdict=TRIVIAL)
    if len(trivial) == len(verdicts):
        return (
            f"{start}, but a probe can show nothing here: {_names(trivial, verdicts)} can be "
            "guessed from the token, the step and the next token alone."
        )
    if len(trivial):
        start += f" ({trivial['variable'].nunique()} trivial to guess)"
    decodable = verdicts[verdicts["verdict"].isin(READABLE)]
    shown = decodable if len(decodable) else verdicts[verdicts["verdict"] != TRIVIAL]
    accuracy, chance = _beside_best_control(shown, where(checks, rival="majority"))
    _, untrained = _beside_best_control(shown, where(checks, rival="untrained"))
    return (
        f"{start}; a linear probe reads {_names(shown, verdicts)} from the activations with "
        f"{accuracy} accuracy, against {chance} by chance and {untrained} in an untrained model"
        + ("." if len(decodable) else ": no clear lead over chance.")
    )


def _erasure_sentence(tables: Tables, tested: pd.DataFrame, meaning: str) -> str:
    checks = _checks_of(tested, deciding_erasures(tables["erasure_checks"]))
    intact, random = where(checks, measure="intact"), where(checks, measure="variance_matched")
    pronoun = "it" if tested["variable"].nunique() == 1 else "them"
    return (
        f"Erasing {_names(tested, tables['verdicts'])}, at the layer and rank that did best "
        f"against the controls, takes the share of right outputs from "
        f"{spanned(intact['value'])} to {spanned(intact['baseline'])}, against "
        f"{spanned(random['value'])} for a random erasure of equal variance: "
        f"{meaning.format(pronoun)}."
    )


def _read_out(verdicts: pd.DataFrame) -> list[str]:
    if (found := where(verdicts, verdict=READ_OUT)).empty:
        return []
    return [
        f"Erasing {_names(found, verdicts)} is shown to hurt only after the last block, where it "
        "removes the output itself, so that shows no use."
    ]


def _erased(tables: Tables) -> list[str]:
    """On the best verdict that any variable earned."""
    verdicts = tables["verdicts"]
    reasons = (
        verdicts["reason"].astype(object).fillna("").astype(str).str.replace(";.*", "", regex=True)
    )
    is_untested = reasons.str.startswith(UNTESTED)
    for verdict, meaning in _MEANINGS.items():
        if len(tested := where(verdicts[~is_untested], verdict=verdict)):
            return [_erasure_sentence(tables, tested, meaning)]
    familiar = tables["exact_match"].query("length <= train_length")
    if (_mean_by_run(familiar) < COMPETENT).all():
        return ["With so few outputs right, no erasure or swap can show that a variable is used."]
    if is_untested.any():
        why = "; ".join(reasons[is_untested].str.removeprefix(UNTESTED).unique())
        return [f"Use was not tested by erasure: {why}."]
    return []


def _swapped(tables: Tables) -> list[str]:
    """On the best verdict that any variable earned. A read-out says least, so it comes last."""
    verdicts = tables["verdicts"]
    if "interchange" not in verdicts:
        return []
    ranked = (*FOLLOWING, INCONCLUSIVE, "does not follow", READ_OUT)
    best = next((verdict for verdict in ranked if verdict in set(verdicts["interchange"])), None)
    if best is None:
        return []
    tested, checks = where(verdicts, interchange=best), tables["interchange_checks"]
    against = where(checks[checks["rival"].isin(CONTROLS)], read_out=best == READ_OUT)
    agreement, control = _beside_best_control(tested, against)
    return [
        f"Swapping {_names(tested, verdicts)} between two inputs gives {agreement} of the changed "
        f"tokens that the code predicts, against {control} for the best control, and the verdict "
        f"is “{best}”."
    ]


def _controlled(tables: Tables) -> list[str]:
    if "positive_control" not in tables:
        return []
    control = tables["positive_control"]
    found = control[(control["verdict"] == USED) | control["interchange"].isin(FOLLOWING)]
    missed = control[control["read"] & ~control.index.isin(found.index)]
    parts = [f"would have shown the use of {_names(found, control)}"] if len(found) else []
    if len(missed):
        parts.append(f"could not have shown the use of {_names(missed, control)}")
    outcome = ", and ".join(parts) or "would have called no variable used, and it reads none"
    return [f"Had the model run this very program, the study {outcome}."]


def _is_compiled(tables: Tables) -> bool:
    """A program with no named variable leaves no table `compiled`, but it has its source."""
    return "compiled" in tables or ("program" in tables and not {"loss", "prompt"} & set(tables))


def _answer(tables: Tables) -> list[str]:
    if "exact_match" not in tables:
        return ["The run stopped before the model was scored. Run its command again."]
    answer = [_ability(tables["exact_match"], is_compiled=_is_compiled(tables))]
    compared = [judge_rivals(tables).sentence] if has_one_comparison(tables) else []
    if "verdicts" in tables:
        if has_earlier_rules(tables["verdicts"]):
            return [*answer, EARLIER_RULES, *compared]
        answer += [_readable(tables["verdicts"], tables["probe_checks"]), *_erased(tables)]
        return [
            *answer,
            *_read_out(tables["verdicts"]),
            *_swapped(tables),
            *_controlled(tables),
            *compared,
        ]
    if "probes" in tables:
        return [*answer, "Its probes have no verdicts yet. Run the command that made them again."]
    return [*answer, *(compared or ["Nothing inside has been probed yet: rasp-probe does that."])]


def _facts(tables: Tables) -> dict[str, str]:
    first = next(
        (tables[name] for name in ("exact_match", "loss", "prompt") if name in tables), None
    )
    if first is None:
        return {}
    facts = {"task": listed(first["task"])}
    if "model" in first:
        facts["model"] = listed(first["model"])
    if "loss" in tables:
        steps = tables["loss"].groupby(_run_keys(tables["loss"]))["step"].max()
        facts["model"] = f"trained from scratch for {spanned(steps, '{:,}')} steps"
    if _is_compiled(tables):
        facts["model"] = "compiled from the program, and not trained"
    if "seed" in first:
        facts["seeds"] = listed(first["seed"])
    if "exact_match" in tables:
        scores = tables["exact_match"]
        fitted = "examples" if "model" in scores else "fits" if _is_compiled(tables) else "training"
        facts["lengths"] = (
            f"{fitted} up to {spanned(scores['train_length'], '{}')} tokens, "
            f"tests up to {scores['length'].max()}"
        )
    if "prompt" in tables:
        facts["sample text"] = "\n".join(tables["prompt"]["text"].iloc[:2])
    if "probes" in tables:
        facts["variables"] = listed(tables["probes"]["variable"])
        blocks = tables["probes"].query("layer >= 0")["layer"]
        facts["layers probed"] = f"{layer_list(blocks)} and the embedding"
    return facts


def opening(tables: Tables) -> Opening:
    words = Opening(_answer(tables), _facts(tables))
    if "probes" in tables:
        caption = (
            "How well a linear probe reads each variable at each layer, on unseen sequences. "
            "See whether the trained model's solid blue line rises above the untrained "
            "model, shuffled labels and the best lookup from the tokens."
        )
        draw = partial(figures.probes, tables["probes"])
        return replace(words, figure=("probes", draw), caption=caption)
    if "exact_match" in tables:
        caption = (
            "The share of unseen sequences whose whole output is right, by their length. A curve "
            "that stays high to the right of the dashed line generalises to longer sequences."
        )
        draw = partial(figures.exact_match, tables["exact_match"])
        return replace(words, figure=("exact_match", draw), caption=caption)
    return words
