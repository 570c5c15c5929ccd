"""A RASP-L study in sentences: does the model hold and use the program's variables, and can it
do the task?"""

import pandas as pd

from experiments.method.interchange.verdicts import COMPETENT, CONTROLS, FOLLOWING, NOT_FOLLOWING
from experiments.method.together import NOT_NEEDED, TOGETHER
from experiments.method.verdicts import (
    CONFOUNDED,
    DECODABLE,
    INCONCLUSIVE,
    NOT_DECODABLE,
    READ_OUT,
    READABLE,
    TRIVIAL,
    USED,
)
from experiments.rasp.method.rival_verdicts import has_one_comparison, judge_rivals
from experiments.rasp.method.verdicts import deciding_erasures
from experiments.rasp.report import views
from experiments.rasp.scores import with_scores
from experiments.report.page import Tables
from experiments.report.wording import layer_list, listed, spanned
from experiments.run_folder.files import where
from stats.variables import CATEGORIES

_FINDINGS = {
    USED: "The model uses {}.",
    CONFOUNDED: "The model uses {}, or something that never disagrees with it.",
    READ_OUT: "The model holds {}, but erasure is shown to hurt only after the last block. There "
    "it removes the output itself, so that shows no use.",
    NOT_NEEDED: "The model holds {}, but it is not needed where the program reads it.",
    DECODABLE: "The model holds {}, but no erasure has shown use.",
    INCONCLUSIVE: "The data cannot tell whether the model holds {}.",
    NOT_DECODABLE: "A linear probe cannot read {}.",
    TRIVIAL: "The token, the step and the next token give away {}, so a probe shows nothing there.",
}
_FRAGILE = " For {}, a random erasure of the same rank breaks the model too, so that tests nothing."


def _run_keys(table: pd.DataFrame) -> list[str]:
    """The columns that tell one model's rows from another's."""
    return [key for key in ("task", "seed") if key in table]


def _mean_by_run(scores: pd.DataFrame) -> pd.Series:
    return scores.groupby(_run_keys(scores))["exact_match"].mean()


def _names(chosen: pd.DataFrame, verdicts: pd.DataFrame) -> str:
    """The variables in some rows of `verdicts`, with a count where other runs disagree."""
    runs = verdicts["variable"].value_counts()
    names = []
    for (name, kind), rows in with_scores(chosen).groupby(["variable", "kind"], sort=False):
        as_kind = "" if kind == CATEGORIES else f" as a {kind}"
        count = "" if len(rows) == runs[name] else f" ({len(rows)} of {runs[name]} runs)"
        # Quoted, since a user's name may be a common word, such as "first".
        names.append(f'"{name}"{as_kind}{count}')
    return listed(names)


def _checks_of(chosen: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    return checks.merge(chosen[[*_run_keys(chosen), "variable"]])


def _beside_best_control(
    chosen: pd.DataFrame, checks: pd.DataFrame, form: str = "{:.0%}"
) -> tuple[str, str]:
    by_variable = _checks_of(chosen, checks).groupby([*_run_keys(chosen), "variable"])
    return spanned(by_variable["value"].first(), form), spanned(by_variable["baseline"].max(), form)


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


def _findings(verdicts: pd.DataFrame) -> str:
    """A sentence for each verdict that was given, with the best first."""
    sentences: list[str] = []
    kinds = verdicts["verdict"].mask(verdicts["cause"] == NOT_NEEDED, NOT_NEEDED)
    for kind, finding in _FINDINGS.items():
        if len(found := verdicts[kinds == kind]):
            noun = "variable" if found["variable"].nunique() == 1 else "variables"
            named = _names(found, verdicts)
            sentences.append(
                finding.format(named if sentences else f"the program's {noun} {named}")
            )
    return " ".join(sentences)


def _probed(tables: Tables) -> list[str]:
    verdicts, checks = tables["verdicts"], tables["probe_checks"]
    readable = verdicts[verdicts["verdict"].isin(READABLE)]
    shown = readable if len(readable) else verdicts[verdicts["verdict"] != TRIVIAL]
    sentences = []
    for (kind, measure), rows in with_scores(shown).groupby(["kind", "measure"], sort=False):
        form = "{:.0%}" if kind == CATEGORIES else "{:z.2f}"
        score, chance = _beside_best_control(rows, where(checks, rival="majority"), form)
        _, untrained = _beside_best_control(rows, where(checks, rival="untrained"), form)
        found = f"reads {_names(rows, verdicts)} from the activations with {score} accuracy"
        if kind != CATEGORIES:
            found = f"of {_names(rows, verdicts)} has {measure} {score} on unseen values"
        sentences.append(
            f"A linear probe {found}, against {chance} by chance and {untrained} in an untrained "
            "model."
        )
    return sentences


def _erased(tables: Tables) -> list[str]:
    """On the best verdict that any erased variable earned."""
    if "erasure_checks" not in tables:
        return []
    verdicts, deciding = tables["verdicts"], deciding_erasures(tables["erasure_checks"])
    erased = verdicts.merge(deciding[[*_run_keys(verdicts), "variable"]].drop_duplicates())
    erased = erased[~erased["cause"].isin([TOGETHER, NOT_NEEDED])]
    for verdict in (USED, CONFOUNDED, DECODABLE):
        if len(tested := where(erased, verdict=verdict)):
            checks, fragile = _checks_of(tested, deciding), where(tested, cause="fragile")
            intact, random = (
                where(checks, measure=name) for name in ("intact", "variance_matched")
            )
            return [
                f"Erasing {_names(tested, verdicts)}, at the layer and rank that did best against "
                f"the controls, takes the share of right outputs from {spanned(intact['value'])} "
                f"to {spanned(intact['baseline'])}, against {spanned(random['value'])} for a "
                "random erasure of equal variance."
                + (_FRAGILE.format(_names(fragile, verdicts)) if len(fragile) else "")
            ]
    return []


def _scrubbed(tables: Tables) -> list[str]:
    """On the variables whose verdict the erasure of every layer decided."""
    verdicts, sentences = tables["verdicts"], []
    for cause, outcome in ((TOGETHER, "uses it"), (NOT_NEEDED, "does not need it there")):
        if len(decided := where(verdicts, cause=cause)):
            checks = _checks_of(decided, tables["scrubbing_checks"])
            intact, shuffled = (where(checks, measure=name) for name in ("intact", "shuffled"))
            sentences.append(
                f"With {_names(decided, verdicts)} erased from every layer before the last, "
                f"{spanned(intact['baseline'])} of the outputs at stake are right, "
                f"against {spanned(intact['value'])} in the intact model and "
                f"{spanned(shuffled['value'])} under shuffled labels. So the model {outcome}."
            )
    return sentences


def _beside_paper(tables: Tables) -> list[str]:
    if "erasure" not in tables or (theirs := views.published(tables["erasure"])).empty:
        return []
    erasure = tables["erasure"].merge(theirs[["task", "variable"]])
    ours = pd.concat(map(views.table_1, views.by_seed(erasure)))
    if ours.empty:
        return []
    erased, random, intact = (
        f"{spanned(ours[column])} (paper: {spanned(theirs[column])})"
        for column in ("erased", "random", "baseline")
    )
    caveat = ""
    if ours["note"].eq(views.NOTHING_TOLD).any():
        caveat = " Some of our ranks are so near the width that any erasure would break the model."
    return [
        f"Under the paper's protocol, erasing a probe's subspace leaves an exact match of "
        f"{erased}. Erasing a random one leaves {random}, and the intact model has "
        f"{intact}.{caveat}"
    ]


def _swapped(tables: Tables) -> list[str]:
    """On the best verdict that any variable earned. A read-out says least, so it comes last."""
    verdicts = tables["verdicts"]
    if "interchange" not in verdicts:
        return []
    ranked = (*FOLLOWING, INCONCLUSIVE, NOT_FOLLOWING, READ_OUT)
    best = next((verdict for verdict in ranked if verdict in set(verdicts["interchange"])), None)
    if best is None:
        return []
    tested, checks = where(verdicts, interchange=best), tables["interchange_checks"]
    checks, how = where(checks, read_out=best == READ_OUT), ""
    is_joint = tested["interchange_cause"] == TOGETHER
    if is_joint.all():
        checks, how = tables["span_checks"], " in a span of layers"
    else:
        tested = tested[~is_joint]
    agreement, control = _beside_best_control(tested, checks[checks["rival"].isin(CONTROLS)])
    return [
        f"Swapping {_names(tested, verdicts)} between two inputs{how} gives {agreement} of the "
        f"changed tokens that the code predicts, against {control} for the best control, and the "
        f"verdict is “{best}”."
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


def _next_step(tables: Tables) -> list[str]:
    familiar = tables["exact_match"].query("length <= train_length")
    if "verdicts" not in tables:
        return ["To look inside the model, run subspan rasp-probe on the same task."]
    if (_mean_by_run(familiar) < COMPETENT).all():
        return ["With so few outputs right, no erasure or swap can show that a variable is used."]
    if "erasure" not in tables:
        return ["To test use by erasure, run subspan rasp-erase on the same task."]
    if "interchange" not in tables["verdicts"]:
        return ["To test use by swaps, run subspan rasp-interchange on the same task."]
    return []


def answer(tables: Tables) -> list[str]:
    if "exact_match" not in tables:
        return ["The run stopped before the model was scored. Run its command again."]
    sentences = [judge_rivals(tables).sentence] if has_one_comparison(tables) else []
    if "verdicts" in tables:
        sentences.append(_findings(tables["verdicts"]))
        for evidence in (_scrubbed, _erased, _swapped, _beside_paper, _probed, _controlled):
            sentences += evidence(tables)
    ability = _ability(tables["exact_match"], is_compiled=_is_compiled(tables))
    return [*sentences, ability, *_next_step(tables)]


def facts(tables: Tables) -> dict[str, str]:
    first = next(
        (tables[name] for name in ("exact_match", "loss", "prompt") if name in tables), None
    )
    if first is None:
        return {}
    found = {"task": listed(first["task"])}
    if "model" in first:
        found["model"] = listed(first["model"])
    if "loss" in tables:
        steps = tables["loss"].groupby(_run_keys(tables["loss"]))["step"].max()
        found["model"] = f"trained from scratch for {spanned(steps, '{:,}')} steps"
    if _is_compiled(tables):
        found["model"] = "compiled from the program, and not trained"
    if "seed" in first:
        found["seeds"] = listed(first["seed"])
    if "exact_match" in tables:
        scores = tables["exact_match"]
        fitted = "examples" if "model" in scores else "fits" if _is_compiled(tables) else "training"
        found["lengths"] = (
            f"{fitted} up to {spanned(scores['train_length'], '{}')} tokens, "
            f"tests up to {scores['length'].max()}"
        )
    if "prompt" in tables:
        found["sample text"] = "\n".join(tables["prompt"]["text"].iloc[:2])
    if "probes" in tables:
        found["variables"] = listed(tables["probes"]["variable"])
        blocks = tables["probes"].query("layer >= 0")["layer"]
        found["layers probed"] = f"{layer_list(blocks)} and the embedding"
    return found
