"""The report of `ask`: its opening, the evidence, and the method."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from experiments.ask.method.learned import overreaching
from experiments.ask.method.site_checks import site_name
from experiments.ask.method.verdicts import RULE
from experiments.ask.report import figures, supplied
from experiments.ask.report.answer import PART_NAMES, answer, best_first, joins, main_part
from experiments.ask.report.shape import kind_of, named_picture, shape_sections
from experiments.ask.report.transfer import transfer_sections
from experiments.ask.supplied.verdicts import RULE as RULE_FOR_DIRECTIONS
from experiments.console import with_interval
from experiments.method.together import JOINER
from experiments.report.cells import every_check, together_view, without_empty_columns
from experiments.report.dose import dose_sections
from experiments.report.page import NamedFigure, Opening, Section, Tables
from experiments.report.presentation import Presentation
from experiments.report.views import View, by_model, sections_of
from experiments.report.wording import excerpt, layer_list
from experiments.run_folder.files import where
from experiments.run_folder.folder import unique_slug

_MAP = (
    "Each row is a position, named with its token in the sample text. A dark blue cell shows that "
    "a linear probe reads the label there. A dark red one, where there are swaps, shows that "
    "shifting a text toward another label there changes the model's answer. In the last layer, "
    "that can set the answer directly, and so shows no use. Shifts outside the tested layer may "
    "come from the validation groups."
)
_METHOD = (
    "The groups are dealt into three splits. The label's subspace is the span of the differences "
    "between the labels' mean activations in the first, and never sees the model's output. The "
    "second chooses the layer, and the third tests it. A swap replaces a text's "
    "part in the subspace by that of its source, a text with another label. A shift adds the mean "
    "of the source's label less that of the text's own, and the verdict rests on it. The margin is "
    "the log-probability of the answer less that of the foil, and an effect is the margin's drop "
    "over twice its clean value. A probe is a logistic regression, fitted and chosen on the first "
    "two splits. Near-copies stay in one split, and so does each word that carries the label."
)
_ESTIMATES = (
    " These curves are estimates, but for the shift, its controls and the whole vector at the "
    "layer that was tested. Elsewhere, the shift ran on the validation groups, and the other edits "
    "were worked out from it and from a gradient. --exhaustive runs them all on the test groups, "
    "and adds a learned subspace."
)
_OF_VALUES = (
    " For a number or a circle, the labels' means are fitted as smooth functions of the value. The "
    "probe is then a ridge regression, which is scored on values that it has not seen. It must "
    "beat a shuffled order of the values, and so must the shift. A circle must also close."
)


def _with_site(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(site=[site_name(row) for _, row in rows.iterrows()])


def short_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    shown = ["across", "within", "position", "part", "site", "verdict", "origin", "note"]
    return _with_site(verdicts).filter(shown)


def _behaviour(whole: pd.DataFrame, by_value: pd.DataFrame | None) -> pd.DataFrame:
    rows = pd.concat([whole, by_value])
    shown = ["within", "accuracy", "logit_difference", "probability_difference", "top_1"]
    shown += ["probability", "n", "can_do_task"]
    return without_empty_columns(
        rows.assign(accuracy=with_interval(rows, "accuracy")).filter(shown)
    )


def _overreaching(sites: pd.DataFrame) -> pd.DataFrame:
    table = _with_site(overreaching(where(sites, estimated=False))).filter(
        ["position", "part", "site", "value", "value_whole"]
    )
    return table.rename(columns={"value": "learned", "value_whole": "whole vector"})


_OF_DIRECTION = (
    View(["verdicts"], "Verdicts on the direction", RULE_FOR_DIRECTIONS, short_verdicts),
    View(["supplied_together"], "The direction at several sites at once", "", together_view),
    every_check("supplied_checks", "supplied_together_checks")._replace(
        title="Every check of the direction"
    ),
)
_OF_LABEL = View(["verdicts"], "Verdicts", RULE, short_verdicts)
_VERDICTS = (
    View(
        ["value_verdicts"],
        "Verdicts by value",
        "The same study, on the rows of each value by themselves.",
        short_verdicts,
    ),
    View(
        ["together"],
        "Several sites at once",
        "Effects of edits that act together, before the last block. Validation groups chose the "
        "shortest span of layers that does about as much as any, or the fewest heads that carry "
        "four fifths of what all heads do, and share is their part of that on the test groups. "
        "The shift sets the label's subspace at each of those sites, and should beat the "
        "opposite shift and the two controls. Erased removes the label from every layer, each "
        "time from what the lower erasures left, and shuffled does so with shuffled labels. An "
        "erasure that leaves the model undecided has an effect of 0.5.",
        together_view,
    ),
    View(
        ["behaviour"],
        "Can the model do the task?",
        "How often it prefers the answer to the foil, and by how many logits; how often the "
        "answer is its first choice; and the probability that it gives the two together.",
        _behaviour,
        optional=["value_behaviour"],
    ),
)
_DETAILS = (
    View(
        ["sites"],
        "Why a learned direction earns nothing",
        "At these sites a learned direction moves the answer, although swapping the whole vector "
        "does far less. The search finds a direction halfway between one that differs with the "
        "label and one that later layers would read. Swapping along it writes into the second, "
        "where the model itself puts nothing about the label. So it shows what a site can be made "
        "to do, and earns no verdict.",
        _overreaching,
    ),
    every_check("site_checks", "together_checks"),
    View(
        ["audit"],
        "The table",
        "What was found in the table before any model ran.",
        lambda audit: audit[["finding", "detail"]],
    ),
)


def _map(tables: Tables, part: str, suffix: str) -> NamedFigure:
    name = "map" if part == main_part(tables) else f"map_{part}"
    return name + suffix, partial(figures.site_map, tables, part)


def _opening_picture(tables: Tables) -> str | None:
    """The position whose picture opens the report. For categories, the map does."""
    if not kind_of(tables):
        return None
    verdicts = best_first(where(tables["verdicts"], part=main_part(tables)))
    return verdicts["position"].iloc[0].split(JOINER)[0]


def _answer(tables: Tables) -> list[str]:
    return supplied.answer(tables) if supplied.is_supplied(tables) else answer(tables)


def opening(tables: Tables) -> Opening:
    runs = by_model(tables)
    model, first = next(iter(runs.items()))
    sentences = _answer(first)
    if "verdicts" not in first:
        return Opening(sentences)
    sample = first["examples"].iloc[0]
    facts = {"model": "\n".join(runs), "sample text": excerpt(sample["text"])}
    facts["its label"] = sample["label"]
    if sample.get("answer_tokens"):
        facts["its answer's tokens"] = sample["answer_tokens"]
    if "join" in sample:
        deciders = " and ".join(first["examples"]["joined_by"].unique())
        facts["answers are joined"] = f"{joins(first['examples'])}, as decided by {deciders}"
    facts["layers"] = layer_list(first["sites"]["layer"])
    facts["parts"] = ", ".join(first["verdicts"]["part"].unique())
    if len(runs) > 1:
        sentences.append(
            f"That is {model}, the first of the {len(runs)} runs that are gathered here."
        )
    if supplied.is_supplied(first):
        figure = supplied.leading_figure(first)
        return Opening(sentences, supplied.facts(first) | facts, figure, supplied.CAPTION)
    if position := _opening_picture(first):
        return Opening(sentences, facts, *named_picture(first, position, main_part(first)))
    return Opening(sentences, facts, _map(first, main_part(first), ""), _MAP)


def _head_sections(tables: Tables, suffix: str) -> Iterator[Section]:
    for position, rows in where(tables["sites"], part="head").groupby("position", sort=False):
        exact = rows[~rows["estimated"] & rows["logits"].notna()]
        text, table = "The score of a probe on each head's output.", None
        if len(exact):
            text = (
                "The map has the effect of swapping each whole head. The heads in the table were "
                "measured exactly, and the others are estimates from gradients."
            )
            table = _with_site(exact).pivot_table("value", "site", "measure", sort=False)
            table = table.sort_values("whole", ascending=False).reset_index()
        figure = (
            f"heads_{unique_slug(position)}{suffix}",
            partial(figures.head_map, tables, position),
        )
        yield Section(f"Heads at {position}{suffix}", text, table, figure)


def _part_sections(tables: Tables, part: str, suffix: str) -> Iterator[Section]:
    yield Section(
        f"Reading the label from {PART_NAMES[part]}{suffix}",
        "A probe above chance shows that the label can be read. Where the untrained model does as "
        "well, the tokens alone give it away. Bands are 95% intervals over test groups.",
        figure=(f"probes_{part}{suffix}", partial(figures.by_layer, tables, part, effects=False)),
    )
    if len(swaps := where(tables["sites"], part=part, measure="subspace")):
        yield Section(
            f"Swapping the label in {PART_NAMES[part]}{suffix}",
            "Where the label's subspace matches the whole vector, it carries all that the site "
            "passes on. The shift leaves out all but the label. The two controls should stay near "
            "0. Erasing sets the subspace to the labels' common mean, and so gives about half the "
            "effect of a swap." + (_ESTIMATES if swaps["estimated"].any() else ""),
            figure=(f"swaps_{part}{suffix}", partial(figures.by_layer, tables, part, effects=True)),
        )


def _evidence(tables: Tables, suffix: str) -> Iterator[Section]:
    main, verdicts, is_supplied = main_part(tables), _OF_LABEL, supplied.is_supplied(tables)
    shown = None if suffix or is_supplied else _opening_picture(tables)
    if suffix:
        figure = None if is_supplied else _map(tables, main, suffix)
        yield Section(f"The answer{suffix}", " ".join(_answer(tables)), figure=figure)
    if is_supplied:
        yield from sections_of(_OF_DIRECTION[:1], tables, suffix)
        yield from supplied.supplied_sections(tables, suffix)
        yield from sections_of(_OF_DIRECTION[1:], tables, suffix)
        verdicts = verdicts._replace(title="Verdicts on the label's own subspace")
    tables = supplied.of_label(tables)
    yield from sections_of([verdicts, *_VERDICTS], tables, suffix)
    yield from transfer_sections(tables, suffix)
    yield from dose_sections(tables)
    parts = tables["verdicts"]["part"].unique()
    for part in parts[parts != "head"]:
        if part != main or shown or is_supplied:
            figure = _map(tables, part, suffix)
            yield Section(f"The map of {PART_NAMES[part]}{suffix}", _MAP, figure=figure)
        if part == main or kind_of(tables):
            yield from shape_sections(tables, part, shown if part == main else None, suffix)
        yield from _part_sections(tables, part, suffix)
    yield from _head_sections(tables, suffix)


def sections(tables: Tables) -> Iterator[Section]:
    runs = by_model(tables)
    for model, run in runs.items():
        suffix = f": {model}" if len(runs) > 1 else ""
        if "verdicts" in run:
            yield from _evidence(run, suffix)
        yield from sections_of(_DETAILS, run, suffix)
    yield Section("Method", _METHOD + (_OF_VALUES if kind_of(tables) else ""))


PRESENTATION = Presentation(opening, sections)
