"""The answer in plain sentences, from the tables of one run."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from experiments.ask.method.site_checks import site_name
from experiments.ask.method.verdicts import (
    BEST_FIRST,
    COMPUTED,
    FROM_EMBEDDING,
    FROM_READ_OUT,
    unneeded,
)
from experiments.ask.report.shape import kind_of, score_name
from experiments.ask.report.transfer import transfer_sentences
from experiments.method.checks import Check
from experiments.method.correlates import ANSWER
from experiments.method.together import JOINER, NOT_NEEDED, TOGETHER, sites_in_words
from experiments.method.verdicts import (
    CONFOUNDED,
    DECODABLE,
    GAP,
    INCONCLUSIVE,
    NOT_DECODABLE,
    ORDER,
    OTHER_SHAPE,
    READ_OUT,
    READABLE,
    REVERSED,
    TRIVIAL,
    USED,
)
from experiments.report.page import Tables
from experiments.report.wording import capitalised, listed
from experiments.run_folder.files import where
from experiments.tables.layouts.words import WORD_END
from stats.edits import PARTS

PART_NAMES = {
    "block": "the residual stream",
    "attention": "the attention outputs",
    "mlp": "the MLP outputs",
    "head": "single heads",
}
_FINDINGS = {
    USED: "{model} holds {variable} in {part}, and uses it.",
    REVERSED: "In {model}, {variable} lies the other way round in {part}.",
    CONFOUNDED: "{model} holds {variable} in {part}, and uses it or something that goes with it.",
    READ_OUT: "{model} holds {variable} in {part}, but a shift works only in the last block.",
    DECODABLE: "{model} holds {variable} in {part}, but is not shown to use it.",
    TRIVIAL: "The token itself gives {variable}, so reading it from {model} is trivial.",
    INCONCLUSIVE: "This table cannot tell whether {model} holds {variable} in {part}.",
    NOT_DECODABLE: "In {model}, {variable} cannot be read linearly from {part} at these positions.",
}
_MOST_HEADS_NAMED = 8
_PLACES = {"last": "at the last token", "mean": "in the mean over tokens", "all": "over all tokens"}
ORIGINS = {
    FROM_EMBEDDING: "the embedding gives it, before any block has run",
    COMPUTED: "the model has computed it",
    FROM_READ_OUT: "it is the answer being read out: most of the effect goes with the answers' "
    "unembedding",
}


def main_part(tables: Tables) -> str:
    return next(part for part in PARTS if part in set(tables["verdicts"]["part"]))


def place_name(tables: Tables, position: str) -> str:
    if position == "last" and "mask_index" in tables["examples"]:
        return "at the mask"
    if position in _PLACES:
        return _PLACES[position]
    if (known := where(tables["positions"], position=position)).empty:
        return f"at {listed(position.split(JOINER))} together"
    token = known["token"].iloc[0].strip()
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
    return f"layer{'s' if len(layers) > 1 else ''} {listed(spans)}"


def _readable(rows: pd.DataFrame, chance: float) -> str:
    """The layers whose probe is clearly above chance, or else the best site."""
    is_readable = (rows["low"] > chance) & (rows["value"] >= chance + Check.smallest)
    if rows["head"].notna().any() or not is_readable.any():
        return site_name(rows.iloc[rows["value"].argmax()])
    return _layers(rows["layer"][is_readable].tolist(), rows["layer"].tolist())


def joins(examples: pd.DataFrame) -> str:
    ways = {"space": "with a space", "none": "without a space"}
    found = examples["join"].unique()
    return ways[found[0]] if len(found) == 1 else "with a space in some rows"


def on_the_task(tables: Tables) -> str:
    examples = tables["examples"]
    model = examples["model"].iloc[0]
    if "behaviour" not in tables and "answer" in examples:
        return f"Whether {model} uses the label is not tested, since it has no head to answer with."
    if WORD_END in examples:
        return f"Whether {model} uses the label is not tested, since a word has no answer."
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
    sentence = (
        f"{model} prefers the answer to its foil for {found['accuracy']:.0%} of {found['n']} "
        f"texts, {outcome}."
    )
    if "join" not in examples:
        return sentence
    return (
        f"{sentence} The answer, joined {joins(examples)}, is its first choice for "
        f"{found['top_1']:.0%}, and with its foil has a probability of {found['probability']:.2g}."
    )


def _is_needed_nowhere(tables: Tables, part: str) -> bool:
    """Positions that are not needed one by one may be needed together."""
    swapped = where(tables["verdicts"], part=part).dropna(subset="effect")
    if not (swapped["cause"] == NOT_NEEDED).any():
        return False
    groups = where(tables["together_checks"], part=part, role="need").groupby("position")["column"]
    covering = [name for name, erased in groups if set(swapped["position"]) <= set(erased)]
    checks = where(tables["together_checks"], part=part)
    return any(unneeded(where(checks, position=name)) for name in covering)


def _values(tables: Tables) -> str:
    examples, kind = tables["examples"], kind_of(tables)
    if kind is None:
        labels = sorted(set(examples["label"]))
        return listed(labels, "or") if len(labels) <= 3 else f"one of {len(labels)} values"
    first, *_, last = examples.sort_values("value")["label"]
    return f"a {kind} from {first} to {last}"


def filled_in(sentence: str, tables: Tables, part: str) -> str:
    model, name = tables["examples"].iloc[0][["model", "variable"]]
    variable = f"the {name if name == 'label' else f'variable {name}'} ({_values(tables)})"
    return sentence.format(model=model, variable=variable, part=part)


def finding(tables: Tables, part: str) -> str:
    """The best verdict at any position, in one line that is still to be filled in."""
    verdicts = where(tables["verdicts"], part=part)
    best = min(verdicts["verdict"], key=BEST_FIRST.index)
    sentence = _FINDINGS[best]
    if best == DECODABLE and _is_needed_nowhere(tables, part):
        sentence = "{model} holds {variable} in {part}, but it is not needed at these positions."
    if best == INCONCLUSIVE and (verdicts["cause"] == OTHER_SHAPE).any():
        sentence = "{model} holds some order of {variable} in {part}, but that shape is not shown."
    if best == NOT_DECODABLE and (kind := kind_of(tables)):
        sentence = sentence.replace("linearly", f"as a {kind}")
    if "value_verdicts" in tables and best != USED:  # a value by itself may earn a better verdict
        sentence = sentence.removesuffix(".") + ", over the whole table."
    return sentence


def with_note(tables: Tables, verdict: pd.Series) -> str:
    place = place_name(tables, verdict["position"])
    whole = ", over the whole table," if "value_verdicts" in tables else ""
    note = verdict["note"]
    why = f" {capitalised(note)}." if pd.notna(note) and note else ""
    return f"{capitalised(place)}{whole} the verdict is “{verdict['verdict']}”.{why}"


def _shape(checks: pd.DataFrame) -> list[str]:
    order, gap = (where(checks, measure=name) for name in (ORDER, GAP))
    p = order["p"].item()
    shown = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
    beats = f"It beats a shuffled order of the values ({shown})"
    if gap.empty:
        return [f"{beats}."]
    return [
        f"{beats}, and the circle closes: its widest gap is {gap['value'].item():z.2f}, where 0 is "
        "that of the other neighbours, and 1 that of distant values."
    ]


def _reading(tables: Tables, part: str) -> list[str]:
    verdicts = where(tables["verdicts"], part=part)
    verdicts = verdicts[verdicts["position"].isin(tables["positions"]["position"])]
    chance, told = tables["examples"]["chance"].iloc[0], _told(verdicts, READABLE)
    told += [at for at in _told(verdicts, [USED]) if at not in told]
    if not told:
        return []
    places = []
    for position in told:
        rows = where(tables["sites"], position=position, part=part, measure="probe")
        places.append(f"{place_name(tables, position)} in {_readable(rows, chance)}")
    # Each of a probe's checks has its lead over chance as its value.
    tested = where(tables["site_checks"], part=part, measure="probe")
    best = chance + tested["value"][tested["position"].isin(told)].max()
    if kind_of(tables):
        return [
            f"It can be read {listed(places)}. On values that the probe has not seen, its "
            f"{score_name(tables)} is up to {best:.2f}, where chance is 0.",
            *_shape(where(tables["site_checks"], part=part, position=told[0])),
        ]
    return [
        f"It can be read {listed(places)}, for up to {best:.0%} of held-out texts at layers that "
        f"were chosen without them, where chance is {chance:.0%}."
    ]


def _effect(tables: Tables, verdict: pd.Series) -> str:
    place = place_name(tables, verdict["position"])
    checks = tables["together_checks" if verdict["cause"] == TOGETHER else "site_checks"]
    random = where(checks, position=verdict["position"], part=verdict["part"], rival="random")
    return (
        f"by {verdict['effect']:.2f} {place} in {site_name(verdict)}, where a random change gives "
        f"{random['baseline'].iloc[-1]:z.2f}"
    )


def _used(tables: Tables, used: pd.DataFrame) -> list[str]:
    effects = ", and ".join(_effect(tables, verdict) for _, verdict in used.iterrows())
    origins = "; ".join(
        f"{listed([place_name(tables, at) for at in rows['position']])} {ORIGINS[origin]}"
        for origin, rows in used.groupby("origin", sort=False)
    )
    sentences = [
        f"The model uses it: a shift to another label moves the answer {effects}. An effect of 1 "
        "reverses the choice.",
        f"{capitalised(origins)}.",
    ]
    if (used["cause"] == TOGETHER).all():
        sentences.append("No single site passes that test by itself.")
    checks = pd.concat([tables["site_checks"], tables.get("together_checks")])
    if ANSWER not in set(checks.get("column", [])):
        sentences.append(
            "The table never varies the label apart from the answer, so the verdict is about that "
            "split of the texts, under any name."
        )
    return sentences


def _use(tables: Tables, part: str) -> list[str]:
    """The evidence of use, or else what stands in the way of the best verdict."""
    verdicts = where(tables["verdicts"], part=part)
    swapped = verdicts.dropna(subset="effect")
    if told := _told(swapped, [USED]):
        sentences = _used(tables, swapped[swapped["position"].isin(told)])
        if late := [place_name(tables, position) for position in _told(swapped, [READ_OUT])]:
            sentences.append(
                f"It is read-out only {listed(late)}: only the last block has an effect."
            )
        if idle := [place_name(tables, at) for at in where(verdicts, cause=NOT_NEEDED)["position"]]:
            sentences.append(
                f"It is not needed {listed(idle, 'or')} alone: it can be erased there from every "
                "layer before the last."
            )
        return sentences
    best = best_first(verdicts.sort_values("effect", ascending=False)).iloc[0]
    is_able = "behaviour" in tables and tables["behaviour"]["can_do_task"].all()
    is_explained = best["verdict"] in READABLE and not is_able  # by the sentence on the task
    return [] if is_explained or best["verdict"] == NOT_DECODABLE else [with_note(tables, best)]


def best_first(verdicts: pd.DataFrame) -> pd.DataFrame:
    return verdicts.sort_values(
        "verdict", key=lambda words: words.map(BEST_FIRST.index), kind="stable"
    )


def _by_value(tables: Tables, part: str) -> list[str]:
    """For each column of --across, the best verdict that each of its values earns."""
    if "value_verdicts" not in tables:
        return []
    sentences = []
    for column, rows in where(tables["value_verdicts"], part=part).groupby("across", sort=False):
        clauses = [
            f"“{row.verdict}” for {row.within}"
            + ("" if pd.isna(row.effect) else f" (effect {row.effect:z.2f})")
            for row in best_first(rows).drop_duplicates("within").itertuples()
        ]
        sentences.append(f"Within each value of {column}, the best verdict is {listed(clauses)}.")
    return sentences


def _sets_of_heads(tables: Tables) -> list[str]:
    """At each position where the chosen heads move the answer."""
    if "together" not in tables:
        return []
    sentences = []
    for position, rows in where(tables["together"], part="head").groupby("position", sort=False):
        found, heads = rows.set_index("measure")["value"], rows["sites"].iloc[0]
        use = where(tables["together_checks"], position=position, part="head", role="use")
        if use["passed"].all() and "share" in found:
            count = len(heads.split())
            named = sites_in_words(heads) if count <= _MOST_HEADS_NAMED else f"{count} heads"
            place = capitalised(place_name(tables, position))
            sentences.append(
                f"{place}, shifting {named} moves the answer by "
                f"{found['shift']:.2f}, which is {found['share']:.0%} of the effect of all the "
                f"heads before the last block together ({found['all_heads']:.2f})."
            )
    return sentences


def _other_parts(tables: Tables, main: str) -> list[str]:
    clauses = [
        f"in {PART_NAMES[part]} the verdict is “{min(rows['verdict'], key=BEST_FIRST.index)}”"
        for part, rows in tables["verdicts"].groupby("part", sort=False)
        if part != main
    ]
    return [f"{capitalised('; '.join(clauses))}."] if clauses else []


def answer(tables: Tables) -> list[str]:
    if "verdicts" not in tables:
        return ["This study is not finished. Run its command again to carry on."]
    part = main_part(tables)
    return [
        filled_in(finding(tables, part), tables, PART_NAMES[part]),
        *_reading(tables, part),
        *_use(tables, part),
        on_the_task(tables),
        *_other_parts(tables, part),
        *_sets_of_heads(tables),
        *_by_value(tables, part),
        *transfer_sentences(tables, partial(place_name, tables)),
    ]
