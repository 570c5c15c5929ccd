"""The report on a program: its graph, the verdict on each variable, and the evidence."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from experiments.ask.program.report import figures
from experiments.ask.program.report.figures import best_first, site_of
from experiments.ask.program.rivals import judge_programs
from experiments.ask.program.verdicts import KEYS
from experiments.console import with_interval
from experiments.method.interchange.verdicts import CONTROLS, FOLLOWING
from experiments.method.verdicts import ONLY_OUTPUT
from experiments.report.cells import every_check, without_empty_columns
from experiments.report.page import NamedFigure, Opening, Section, Tables
from experiments.report.presentation import Presentation
from experiments.report.views import View, by_model, sections_of
from experiments.report.wording import counted, excerpt, layer_list, listed, quoted
from experiments.run_folder.files import where

_GRAPH = (
    "The program, from the table's columns to its answer. Each variable is marked with its three "
    "best verdicts, and with the share of swaps that gave the expected answer. It is blue "
    "if the model follows it somewhere, orange if not, and purple if that is open."
)
_RULE = (
    "The column verdict says whether a probe reads the variable, and interchange whether the model "
    "responds to a swap of it as the program does. Validation pairs choose the site, and one of a "
    "shift by the values' means, a swap of their subspace, and a swap of a learned subspace. The "
    "model follows in part if, before the last block, the chosen swap and the best one fitted from "
    "the values both cover half the way from the best control to full agreement, and keep most of "
    "the answers that should stay. The variable must be readable from the subspace, and swaps must "
    "also work for rows whose value is unusual for their answer. The subspace acts as the variable "
    "if accuracy and kept reach 90%. The model follows the program if it also gives 90% of the "
    "program's answers unedited, and follows each of its other variables somewhere."
)
_METHOD = (
    "Each variable's groups are dealt into three splits, which fit the subspaces, choose among "
    "them, and give every number shown. A swap gives a text the value that the variable has in "
    "another text, its source. Running the program with that value gives the expected answer. "
    "Sources are chosen so that it differs from the text's own answer and from the source's, since "
    "otherwise copying the output would pass. The model's answer is the likeliest of those that "
    "the program can give. Other variables and columns that predict a variable are allowed "
    "for when its subspace is fitted, wherever the table can tell them from it."
)


def _where(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns that name a row. A lone program and the usual part need none."""
    usual = {"program": rows["program"].iloc[0], "part": "block"}
    return rows.filter(at for at in KEYS if at in rows and (rows[at] != usual.get(at)).any())


def short_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    sites = [site_of(row) if pd.notna(row["accuracy"]) else None for _, row in verdicts.iterrows()]
    shown = verdicts[["verdict", "interchange", "accuracy", "kept"]].assign(site=sites)
    return _where(verdicts).join(shown)


def _verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    reasons = verdicts[["interchange_reason", "note"]].set_axis(["reason", "on the probe"], axis=1)
    return without_empty_columns(short_verdicts(verdicts).join(reasons))


def _chosen(swaps: pd.DataFrame) -> pd.DataFrame:
    best = where(swaps, best=True)[[*KEYS, "layer", "sites"]]
    rows = pd.concat([swaps.merge(best), where(swaps, chosen=True)]).drop_duplicates()
    rows = rows.sort_values(KEYS, kind="stable").reset_index(drop=True)
    shown = ["condition", "rank", "accuracy", "unchanged", "source", "other", "kept", "best"]
    return _where(rows).assign(site=[site_of(row) for _, row in rows.iterrows()]).join(rows[shown])


def _with_agreement(rows: pd.DataFrame) -> pd.DataFrame:
    shown = [
        "program",
        "rival",
        "test",
        "variable",
        "position",
        "groups",
        "agreement",
        "n",
        "can_do_task",
    ]
    return without_empty_columns(
        rows.assign(agreement=with_interval(rows, "agreement")).filter(shown)
    )


_EVIDENCE = (
    View(["verdicts"], "Verdicts", _RULE, _verdicts),
    View(
        ["rivals"],
        "Rival programs",
        "Each row scores the model only where the program and its rival expect different answers: "
        "on the table's own rows, or after a swap that no variable of the rival explains. A "
        "program wins if its interval lies above one half, and no test of its rival's reaches "
        "that.",
        _with_agreement,
    ),
    View(
        ["interchange"],
        "The chosen swaps and their controls",
        "Accuracy is the share of swaps that give the expected answer. The others leave the answer "
        "unchanged, give the source's own, or give some other. Kept is the share of answers that "
        "stay where the program says that they should.",
        _chosen,
    ),
    View(
        ["single_layers"],
        "Swaps by layer",
        "Where the variable's subspace matches the whole vector, it carries all that the site "
        "passes on. The subspace is learned only in the layer that did best on validation pairs.",
        figure=figures.swaps_by_layer,
    ),
    View(
        ["sites", "program_values"],
        "Probes by layer",
        "A probe above chance shows that the variable can be read. Where the untrained model does "
        "as well, the tokens alone give it away. For heads, each layer shows its best.",
        figure=figures.probes_by_layer,
    ),
    View(
        ["behaviour"],
        "Can the model do the task?",
        "How often its likeliest answer, among those that a program can give, is the program's. It "
        "must be right more than half of the time when every answer weighs the same.",
        _with_agreement,
    ),
    every_check("interchange_checks", "site_checks"),
    View(
        ["interchange_pairs"],
        "The pairs",
        "For each variable, the number of pairs that should change the answer in each set, and "
        "what its subspace is fitted apart from.",
        lambda pairs: without_empty_columns(pairs.drop(columns="model").convert_dtypes()),
        folded=True,
    ),
    View(
        ["audit"],
        "The table",
        "What was found in the table before any model ran, with each variable as the label.",
        lambda audit: _where(audit).join(audit[["finding", "detail"]]),
        folded=True,
    ),
)


def _headline(model: str, program: str, best: pd.DataFrame) -> str:
    followed = best["variable"][best["interchange"].isin(FOLLOWING)]
    if followed.empty:
        return f'{model} is not shown to follow any variable of "{program}".'
    rest = best["variable"].drop(followed.index)
    but = f", but that is not shown for {listed(rest, 'or')}" if len(rest) else ""
    return f'{model} responds to most swaps of {listed(followed)} as "{program}" does{but}.'


def _on_variable(tables: Tables, verdict: pd.Series) -> str:
    word, reason = verdict["interchange"], verdict["interchange_reason"]
    sentence = f"For {verdict['variable']} at {verdict['position']}, the verdict is “{word}”"
    if word == ONLY_OUTPUT:
        reason = (
            "the expected answer is always the source's own, so add rows that ask another question "
            "about the same variable"
        )
    is_plain = verdict["interchange_cause"] in ("follows", "imperfect")  # the shares say the rest
    sentence += "." if is_plain else f": {reason}."
    if pd.isna(verdict["accuracy"]):
        return sentence
    key = verdict[KEYS].to_dict()
    best = where(tables["interchange"], **key, best=True).iloc[0]
    checks = where(tables["interchange_checks"], **key, read_out=best["read_out"])
    control = checks["baseline"][checks["rival"].isin(CONTROLS)].max()
    pairs, kept = where(tables["interchange_pairs"], **verdict[KEYS[:2]]).iloc[0], ""
    if pd.notna(best["kept"]):
        kept = (
            f" Of the answers that should stay under a source with {pairs['kept_under']}, "
            f"{best['kept']:.0%} are right."
        )
    return (
        f"{sentence} A swap in {site_of(verdict)} gives the expected answer in "
        f"{best['accuracy']:.0%} of {best['n']} pairs and the source's own in "
        f"{best['source']:.0%}, where the best control gives the expected one in "
        f"{control:.0%}.{kept}"
    )


def _on_program(tables: Tables, model: str, behaviour: pd.Series) -> Iterator[str]:
    program, agreement = behaviour["program"], behaviour["agreement"]
    task = (
        f'gives the answer of "{program}" for {agreement:.0%} of '
        f"{counted(behaviour['n'], 'text')}, "
        f"when it chooses among {counted(behaviour['options'], 'answer')}."
    )
    if not behaviour["can_do_task"]:
        yield f"{model} cannot do the task of this program, so nothing is swapped. It {task}"
        return
    best = best_first(where(tables["verdicts"], program=program)).drop_duplicates("variable")
    yield _headline(model, program, best.sort_index())
    yield from (_on_variable(tables, row) for _, row in best.sort_index().iterrows())
    pairs = where(tables["interchange_pairs"], program=program).merge(
        best[KEYS[1:2]][best["interchange"].isin(FOLLOWING)]
    )
    for variable, twins in pairs[["variable", "same_as"]][pairs["same_as"] != ""].to_numpy():
        yield (
            f"The table never varies {variable} apart from the column {twins}, so the verdict is "
            "about that split of the texts, under any name."
        )
    yield f"Unedited, it {task}"


def _answer(tables: Tables, model: str) -> list[str]:
    sentences = [judge_programs(tables).sentence] if len(tables["behaviour"]) > 1 else []
    for _, behaviour in tables["behaviour"].iterrows():
        sentences += _on_program(tables, model, behaviour)
    return sentences


def _graph(tables: Tables, suffix: str) -> NamedFigure:
    return f"program{suffix}", partial(figures.program_graph, tables)


def opening(tables: Tables) -> Opening:
    runs = by_model(tables)
    model, first = next(iter(runs.items()))
    if "verdicts" not in first:
        return Opening(["This study is not finished. Run its command again to carry on."])
    sample = first["examples"].iloc[0]
    facts = {
        "model": "\n".join(runs),
        "program": quoted(first["behaviour"]["program"]),
        "sample text": excerpt(sample["text"]),
        "its answer": excerpt(sample["answer"]),
        "layers": layer_list(first["sites"]["layer"]),
    }
    gathered = [f"That is the first of the {len(runs)} runs that are gathered here."] * (
        len(runs) > 1
    )
    return Opening([*_answer(first, model), *gathered], facts, _graph(first, ""), _GRAPH)


def sections(tables: Tables) -> Iterator[Section]:
    runs = by_model(tables)
    for model, run in runs.items():
        suffix = f": {model}" if len(runs) > 1 else ""
        if suffix and "verdicts" in run:
            yield Section(
                f"The answer{suffix}", " ".join(_answer(run, model)), figure=_graph(run, suffix)
            )
        if "interchange" in run and len(single := where(run["interchange"], sites="")):
            run["single_layers"] = single
        yield from sections_of(_EVIDENCE, run, suffix)
    for program, text in tables["programs"][["program", "text"]].drop_duplicates().to_numpy():
        if text:
            yield Section(f"The program {program}", "", code=text, folded=True)
    yield Section("Method", _METHOD)


PRESENTATION = Presentation(opening, sections)
