"""The answer in plain sentences, from the tables of one run."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from experiments.method.maps.verdicts import DECODABLE, LEAST_EFFECT, USED, site_name
from experiments.pages.page import Tables
from experiments.run_folder.files import where
from experiments.table.report.transfer import transfer_sentences
from stats.edits import PARTS

PART_NAMES = {
    "block": "the residual stream",
    "attention": "the attention outputs",
    "mlp": "the MLP outputs",
    "head": "single heads",
}
_NAMED_HEADS = 4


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


def _strong(rows: pd.DataFrame, least: float) -> str:
    """The sites that reach `least`, or else the best one."""
    if rows["head"].notna().any() or rows["value"].max() < least:
        return site_name(rows.iloc[rows["value"].argmax()])
    return _layers(rows["layer"][rows["value"] >= least].tolist(), rows["layer"].tolist())


def _behaviour(tables: Tables) -> str:
    model = tables["examples"]["model"].iloc[0]
    if "behaviour" not in tables:
        return (
            f"Whether {model} uses the label is not tested: to test it, add a column answer with "
            "what the model should write next."
        )
    found = tables["behaviour"].iloc[0]
    sentence = (
        f"{model} prefers the answer to its foil for {found['accuracy']:.0%} of {found['n']} texts"
    )
    if found["can_do_task"]:
        return f"{sentence}, by {found['logit_difference']:.1f} logits on average."
    return f"{sentence}, which does not show that it can do the task, so use is not tested."


def _variable(examples: pd.DataFrame) -> str:
    labels, name = sorted(set(examples["label"])), examples["variable"].iloc[0]
    values = _joined(labels, "or") if len(labels) <= 3 else f"one of {len(labels)} values"
    return f"The {name if name == 'label' else f'variable {name}'} ({values})"


def _reading(tables: Tables, part: str) -> str:
    verdicts, variable = where(tables["verdicts"], part=part), _variable(tables["examples"])
    chance, told = tables["examples"]["chance"].iloc[0], _told(verdicts, (DECODABLE, USED))
    if not told:
        undecided = verdicts[verdicts["verdict"] == "inconclusive"]
        if undecided.empty:
            return f"{variable} cannot be read linearly from {PART_NAMES[part]} at these positions."
        return f"{variable} is not shown to be readable: {undecided['note'].iloc[0].split(';')[0]}."
    places = []
    for position in told:
        rows = where(tables["sites"], position=position, part=part, measure="probe")
        halfway = (chance + rows["value"].max()) / 2
        places.append(f"{_place(tables, position)} in {_strong(rows, halfway)}")
    tested = where(tables["site_checks"], part=part, check="beats chance")
    best = chance + tested["value"][tested["position"].isin(told)].max()
    return (
        f"{variable} can be read {_joined(places)}, for up to {best:.0%} of held-out texts at "
        f"layers that were chosen without them, where chance is {chance:.0%}."
    )


def _use(tables: Tables, part: str) -> str | None:
    swaps = where(tables["sites"], part=part, measure="subspace")
    verdicts = where(tables["verdicts"], part=part)
    if swaps.empty:
        return None
    if not _told(verdicts, (DECODABLE, USED)):
        return "The model is not shown to use it, since use is judged only where it can be read."
    if not (told := _told(verdicts, [USED])):
        return (
            "The model is not shown to use it: where it can be read, no swap of its subspace both "
            f"passes the controls and has an effect of {LEAST_EFFECT}, where 1 reverses the choice."
        )
    places = []
    for position in told:
        rows = where(swaps, position=position)
        tested = where(tables["site_checks"], position=position, part=part, measure="subspace")
        layers = _strong(rows, max(LEAST_EFFECT, rows["value"].max() / 2))
        places.append(
            f"{_place(tables, position)} in {layers} (effect up to {tested['value'].iloc[0]:.2f})"
        )
    what = "one direction" if tables["examples"]["label"].nunique() == 2 else "its subspace"
    return (
        f"The model uses it: swapping {what} moves the answer most {_joined(places)}, where an "
        "effect of 1 reverses the choice."
    )


def _other_parts(tables: Tables, main: str) -> str | None:
    clauses = []
    for part, verdicts in tables["verdicts"].groupby("part", sort=False):
        found = set(verdicts["verdict"])
        if part == "head" and USED in found:
            whole = where(tables["sites"], part=part, measure="whole").nlargest(
                _NAMED_HEADS, "value"
            )
            heads = dict.fromkeys(
                site_name(row).removeprefix("head ") for _, row in whole.iterrows()
            )
            clauses.append(f"the heads that carry most are {_joined(list(heads))}")
        elif part != main:
            best = next(
                word for word in (USED, DECODABLE, "inconclusive", "not decodable") if word in found
            )
            clauses.append(f"in {PART_NAMES[part]} the verdict is “{best}”")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}." if clauses else None


def answer(tables: Tables) -> list[str]:
    if "verdicts" not in tables:
        return ["This study is not finished. Run its command again to carry on."]
    part = main_part(tables)
    behaviour, reading = _behaviour(tables), _reading(tables, part)
    first = [behaviour, reading] if "behaviour" in tables else [reading, behaviour]
    more = [_use(tables, part), _other_parts(tables, part)]
    return [*first, *filter(None, more), *transfer_sentences(tables, partial(_place, tables))]
