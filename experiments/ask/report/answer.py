"""The answer in plain sentences, from the tables of one run."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from experiments.ask.method.rivals import ANSWER
from experiments.ask.method.verdicts import COMPUTED, FROM_EMBEDDING, FROM_READ_OUT, site_name
from experiments.ask.report.transfer import transfer_sentences
from experiments.method.checks import Check
from experiments.method.vocabulary import (
    CONFOUNDED,
    DECODABLE,
    EARLIER_RULES,
    INCONCLUSIVE,
    NOT_DECODABLE,
    READ_OUT,
    READABLE,
    TRIVIAL,
    USED,
    has_earlier_rules,
)
from experiments.report.page import Tables
from experiments.report.wording import counted
from experiments.run_folder.files import where
from stats.edits import PARTS

PART_NAMES = {
    "block": "the residual stream",
    "attention": "the attention outputs",
    "mlp": "the MLP outputs",
    "head": "single heads",
}
_BEST_FIRST = (*READABLE, TRIVIAL, INCONCLUSIVE, NOT_DECODABLE)
_ORIGINS = {
    FROM_EMBEDDING: "the embedding gives it, before any block has run",
    COMPUTED: "the model has computed it",
    FROM_READ_OUT: "it is the answer being read out: most of the effect goes with the answers' "
    "unembedding",
}
_SHARE_OF_STRONGEST_HEAD = 0.25


def _joined(words: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else words[0]


def main_part(tables: Tables) -> str:
    return next(part for part in PARTS if part in set(tables["verdicts"]["part"]))


def _place(tables: Tables, position: str) -> str:
    if position == "last" and "mask_index" in tables["examples"]:
        return "at the mask"
    if position in ("last", "mean"):
        return "at the last token" if position == "last" else "in the mean over tokens"
    token = where(tables["positions"], position=position)["token"].iloc[0].strip()
    return f"at {'the changed word' if position == 'changed' else position} (“{token}”)"


def _told(verdicts: pd.DataFrame, wanted: Sequence[str]) -> list[str]:
    """The positions with one of these verdicts, without those that merely lie between others."""
    positions = verdicts["position"][verdicts["verdict"].isin(wanted)].tolist()
    return [name for name in positions if not name.startswith("changed+")] or positions


def _layers(layers: Sequence[int], studied: Sequence[int]) -> str:
    """Runs of layers that are neighbours among the studied ones."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and studied.index(layer) == studied.index(runs[-1][-1]) + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    return f"layer{'s' if len(layers) > 1 else ''} {_joined(spans)}"


def _readable(rows: pd.DataFrame, chance: float) -> str:
    """The layers whose probe is clearly above chance, or else the best site."""
    is_readable = (rows["low"] > chance) & (rows["value"] >= chance + Check.smallest)
    if rows["head"].notna().any() or not is_readable.any():
        return site_name(rows.iloc[rows["value"].argmax()])
    return _layers(rows["layer"][is_readable].tolist(), rows["layer"].tolist())


def _reason(verdict: pd.Series) -> str:
    return verdict["note"].split(";")[0]


def joins(examples: pd.DataFrame) -> str:
    ways = {"space": "with a space", "none": "without a space"}
    found = examples["join"].unique()
    return ways[found[0]] if len(found) == 1 else "with a space in some rows"


def _behaviour(tables: Tables) -> str:
    examples = tables["examples"]
    model = examples["model"].iloc[0]
    if "behaviour" not in tables and "answer" in examples:
        return f"Whether {model} uses the label is not tested, since it has no head to answer with."
    if "behaviour" not in tables:
        return (
            f"Whether {model} uses the label is not tested: to test it, add a column answer with "
            "what the model should write next."
        )
    found = tables["behaviour"].iloc[0]
    untested = "use is not tested" + (" over the whole table" if "value_verdicts" in tables else "")
    if found["can_do_task"]:
        outcome = f"by {found['logit_difference']:.1f} logits on average"
    elif found["failed_label"]:
        outcome = (
            f"but for only {found['failed_accuracy']:.0%} of those labelled "
            f"{found['failed_label']}. So it cannot do the task, and {untested}"
        )
    else:
        outcome = f"which does not show that it can do the task, so {untested}"
    return (
        f"{model} prefers the answer to its foil for {found['accuracy']:.0%} of {found['n']} "
        f"texts, {outcome}. The answer, joined {joins(examples)}, is its first choice for "
        f"{found['top_1']:.0%}, and with its foil has a probability of {found['probability']:.2g}."
    )


def _variable(examples: pd.DataFrame) -> str:
    labels, name = sorted(set(examples["label"])), examples["variable"].iloc[0]
    values = _joined(labels, "or") if len(labels) <= 3 else f"one of {len(labels)} values"
    return f"The {name if name == 'label' else f'variable {name}'} ({values})"


def _reading(tables: Tables, part: str) -> str:
    verdicts, variable = where(tables["verdicts"], part=part), _variable(tables["examples"])
    chance, told = tables["examples"]["chance"].iloc[0], _told(verdicts, READABLE)
    if not told:
        if trivial := [_place(tables, position) for position in _told(verdicts, [TRIVIAL])]:
            return f"{variable} is given by the token {_joined(trivial)}, so reading it is trivial."
        undecided = verdicts[verdicts["verdict"] == INCONCLUSIVE]
        if undecided.empty:
            return f"{variable} cannot be read linearly from {PART_NAMES[part]} at these positions."
        return f"{variable} is not shown to be readable: {_reason(undecided.iloc[0])}."
    places = []
    for position in told:
        rows = where(tables["sites"], position=position, part=part, measure="probe")
        places.append(f"{_place(tables, position)} in {_readable(rows, chance)}")
    tested = where(tables["site_checks"], part=part, check="beats chance")
    best = chance + tested["value"][tested["position"].isin(told)].max()
    return (
        f"{variable} can be read {_joined(places)}, for up to {best:.0%} of held-out texts at "
        f"layers that were chosen without them, where chance is {chance:.0%}."
    )


def _effect(tables: Tables, verdict: pd.Series) -> str:
    place, checks = _place(tables, verdict["position"]), tables["site_checks"]
    random = where(checks, position=verdict["position"], part=verdict["part"], rival="random")
    return (
        f"by {verdict['effect']:.2f} {place} in {site_name(verdict)}, where a random change gives "
        f"{random['baseline'].iloc[-1]:z.2f}"
    )


def _used(tables: Tables, used: pd.DataFrame) -> list[str]:
    effects = ", and ".join(_effect(tables, verdict) for _, verdict in used.iterrows())
    origins = "; ".join(
        f"{_joined([_place(tables, at) for at in rows['position']])} {_ORIGINS[origin]}"
        for origin, rows in used.groupby("origin", sort=False)
    )
    sentences = [
        f"The model uses it: a shift to another label moves the answer {effects}. An effect of 1 "
        "reverses the choice.",
        f"{origins[0].upper()}{origins[1:]}.",
    ]
    if ANSWER not in set(tables["site_checks"].get("column", [])):
        sentences.append(
            "The table never varies the label apart from the answer, so the verdict is about that "
            "split of the texts, under any name."
        )
    return sentences


def _use(tables: Tables, part: str) -> list[str]:
    verdicts = where(tables["verdicts"], part=part).dropna(subset="effect")
    if verdicts.empty:
        return []
    if told := _told(verdicts, [USED]):
        sentences = _used(tables, verdicts[verdicts["position"].isin(told)])
        if late := [_place(tables, position) for position in _told(verdicts, [READ_OUT])]:
            sentences.append(
                f"It is read-out only {_joined(late)}: only the last block has an effect."
            )
        return sentences
    openings = {
        CONFOUNDED: "Its use is confounded {}",
        READ_OUT: "It is read-out only {}",
        DECODABLE: "The model is not shown to use it {}",
        TRIVIAL: "Its use is trivial {}",
    }
    for word, opening in openings.items():
        if len(found := where(verdicts, verdict=word)):
            best = found.iloc[found["effect"].argmax()]
            where_it_is = _place(tables, best["position"])
            if where(tables.get("value_verdicts", found), verdict=USED).size:
                where_it_is += ", over the whole table"
            reason = _reason(best).removeprefix("use is not shown: ")
            return [f"{opening.format(where_it_is)}: {reason}."]
    return ["Use gets no verdict, since that is judged only where a probe has found something."]


def _by_value(tables: Tables, part: str) -> list[str]:
    """For each column of --across, the best verdict that each of its values earns."""
    if "value_verdicts" not in tables:
        return []
    sentences = []
    for column, rows in where(tables["value_verdicts"], part=part).groupby("across", sort=False):
        best = rows.sort_values("verdict", key=lambda words: words.map(_BEST_FIRST.index))
        clauses = [
            f"“{row.verdict}” for {row.within}"
            + ("" if pd.isna(row.effect) else f" (effect {row.effect:z.2f})")
            for row in best.drop_duplicates("within").itertuples()
        ]
        sentences.append(f"Within each value of {column}, the best verdict is {_joined(clauses)}.")
    return sentences


def _strongest_heads(tables: Tables) -> str:
    whole = where(tables["sites"], part="head", measure="whole").sort_values(
        "value", ascending=False
    )
    strong = whole[whole["value"] >= _SHARE_OF_STRONGEST_HEAD * whole["value"].max()]
    heads = list(
        dict.fromkeys(site_name(row).removeprefix("head ") for _, row in strong.iterrows())
    )
    named = (
        _joined(heads) if len(heads) <= 8 else f"{counted(len(heads), 'head')}, led by {heads[0]}"
    )
    return f"swapped whole, the heads with at least a quarter of the strongest effect are {named}"


def _other_parts(tables: Tables, main: str) -> list[str]:
    clauses = []
    for part, verdicts in tables["verdicts"].groupby("part", sort=False):
        best = min(verdicts["verdict"], key=_BEST_FIRST.index)
        if part != main:
            clauses.append(f"in {PART_NAMES[part]} the verdict is “{best}”")
        if part == "head" and best == USED:
            clauses.append(_strongest_heads(tables))
    sentence = "; ".join(clauses)
    return [f"{sentence[0].upper()}{sentence[1:]}."] if clauses else []


def answer(tables: Tables) -> list[str]:
    if "verdicts" not in tables:
        return ["This study is not finished. Run its command again to carry on."]
    if has_earlier_rules(tables["verdicts"]) or "label_code" not in tables["examples"]:
        return [EARLIER_RULES]
    part = main_part(tables)
    behaviour, reading = _behaviour(tables), _reading(tables, part)
    first = [behaviour, reading] if "behaviour" in tables else [reading, behaviour]
    more = [*_use(tables, part), *_other_parts(tables, part), *_by_value(tables, part)]
    return [*first, *more, *transfer_sentences(tables, partial(_place, tables))]
