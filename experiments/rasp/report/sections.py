"""The report's sections on decoders: training, probes, erasure and verdicts."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from experiments.method.swap_verdicts import SWAP_RULE
from experiments.method.verdicts import RULE
from experiments.method.vocabulary import EARLIER_RULES, has_earlier_rules
from experiments.rasp.method.rival_verdicts import RULE as RIVALS_RULE
from experiments.rasp.report import figures, views
from experiments.rasp.report.opening import opening
from experiments.rasp.report.views import exact_match_summary
from experiments.report.page import Section, Tables
from experiments.report.presentation import Presentation
from experiments.run_folder.files import where


def _exact_match(scores: pd.DataFrame, *, with_figure: bool) -> Section:
    return Section(
        "Exact match by length",
        "The share of sequences whose whole output is right under greedy decoding (the "
        "paper's Figure 2). A length counts every token, markers included. No scored "
        "sequence was trained on, and none is counted twice.",
        (views.exact_match_by_task if "seed" in scores else exact_match_summary)(scores),
        ("exact_match", partial(figures.exact_match, scores)) if with_figure else None,
    )


def _erasure_tables(tables: Tables) -> Iterator[Section]:
    ours = views.table_1(tables["erasure"])
    if len(ours):
        yield Section(
            "Erasure under the paper's protocol",
            "The paper's Table 1: exact match over evenly spaced test lengths, after the probe's "
            "whole subspace is projected out at every position, at the layer where that hurts "
            "most. Random is the mean of ten subspaces of the same rank. From three quarters of "
            "the width on, any erasure breaks the model, so the paper's test tells nothing there.",
            ours,
        )
        yield Section(
            "Erasure and length generalisation",
            "The paper claims that these subspaces carry a model past its training length. If so, "
            "erasing one should hurt longer sequences more than a random subspace does.",
            views.table_1_by_range(tables["erasure"]),
        )
        if "model" not in tables["erasure"] and len(theirs := views.published(ours)):
            yield Section(
                "The paper's own Table 1",
                'From Melamed and Huang, "Identifying latent algorithms in Transformers via '
                'RASP". Their models have six layers of width 256 or 768.',
                theirs,
            )


def _test_of_use(checks: pd.DataFrame) -> Iterator[Section]:
    yield Section(
        "Erasure under the controls",
        "The erasure that the verdict rests on, at the training lengths. It is LEACE, at the "
        "positions where the program reads the variable, and its layer and rank were chosen on "
        "validation sequences, among the blocks before the last if any was studied. Random is "
        "LEACE under shuffled labels. If it beats both controls, "
        "the whole choice is repeated under shuffled labels, until one does as well. A trivial "
        "variable skips that step, and so counts as not tested.",
        views.controlled_erasure(checks),
    )
    if "longer_value" in checks and checks["longer_value"].notna().any():
        yield Section(
            "The same erasure on longer sequences",
            "No verdict rests on these. The erasure was fitted at the training lengths.",
            views.controlled_erasure_when_longer(checks),
        )


def _erasure_figures(erasure: pd.DataFrame) -> Iterator[Section]:
    for task, rows in erasure.groupby("task", sort=False):
        yield Section(
            f"Erasure by length: {task}",
            "Each variable's whole subspace (the paper's Figures 4 to 7). Compare the paper's "
            "projection with the random subspaces, and the mean-keeping one with those of equal "
            "variance.",
            figure=(f"erasure_{task}", partial(figures.erasure_by_length, rows)),
        )
        yield Section(
            f"Erasure by rank: {task}",
            "Only the strongest directions are erased. Exact match is the mean over lengths. Here "
            "and above, a curve is also the mean over seeds, where there are several.",
            figure=(f"rank_sweep_{task}", partial(figures.rank_sweep, rows)),
        )


def _interchange(tables: Tables) -> Iterator[Section]:
    if "interchange" in tables:
        yield Section(
            "Interchange",
            "One subspace of one layer takes its values from another input, wherever the program "
            "reads the variable. The score is how often the model then writes what the program "
            "does, over the tokens that neither input would have given. Kept is the share of the "
            "unchanged tokens that stay right. Means is the subspace of the labels' means. "
            "Validation sequences chose the best of those two, and its layer and rank, before the "
            "last block.",
            views.interchange(tables["interchange"]),
        )
        for task, rows in tables["interchange"].groupby("task", sort=False):
            yield Section(
                f"Interchange by rank: {task}",
                "A wrong source shows what the learned swap scores by damage alone. The whole "
                "layer makes the model write the source's own output.",
                figure=(f"interchange_{task}", partial(figures.interchange, rows)),
            )
    if "corruptions" in tables:
        yield Section(
            "Corrupted sequences",
            "One token of the input, or of the output so far, is replaced. Agreement is the share "
            "of sequences on which the model then predicts every token as the program does. "
            "Programs that solve the task in different ways part ways here.",
            views.corruptions(tables["corruptions"]),
        )
    yield Section(
        "The pairs of the interchange",
        "How many pairs of inputs changed the program's output, and were used.",
        tables["interchange_pairs"],
        folded=True,
    )


def _pretrained(tables: Tables) -> Iterator[Section]:
    yield Section(
        "Can the model do the task?",
        "The model is pretrained, and meets the task as text after some worked examples. Here, "
        "“training lengths” are those of the examples and of the probes' fit. Below an exact match "
        "of 0.5 there, the model gets no verdict on use.",
        views.ability(tables["exact_match"]),
    )
    yield Section(
        "The prompt",
        "Its last two lines change with each sequence.",
        tables["prompt"].filter(["task", "text"]),
        folded=True,
    )


def _programs(tables: Tables) -> Iterator[Section]:
    for task, rows in tables["program"].groupby("task", sort=False):
        text = (
            "The RASP-L program computes the next token at every position. Each call of named "
            "marks an intermediate variable, which the study looks for in the model."
        )
        traced = where(tables["trace"], task=task) if "trace" in tables else pd.DataFrame()
        if len(traced):
            text += (
                " The table traces one sequence, and a dot stands for no value. Only the "
                "predictions from the second BOS onward count."
            )
        yield Section(
            f"The program: {task}",
            text,
            views.trace(traced) if len(traced) else None,
            code="\n".join(rows.drop_duplicates("line")["text"]),
        )


def _history(tables: Tables) -> Section:
    probes, scores = tables["probes_by_step"], tables["exact_match_by_step"]
    return Section(
        "Probes over training",
        "A new probe is fitted at each kept checkpoint, and step 0 is the untrained model. See "
        "whether a variable becomes readable before, with or after the rise in exact match. A "
        "probe that starts high, or stays below the best lookup, says little about the algorithm.",
        figure=("probes_by_step", partial(figures.probes_by_step, probes, scores)),
    )


def _details(tables: Tables) -> Iterator[Section]:
    if "refit" in tables:
        yield Section(
            "Probes refitted after erasure",
            "A new probe that beats the majority class shows that the erasure left some of the "
            "variable behind.",
            views.refit(tables["refit"], tables["probes"]),
            folded=True,
        )
    kinds = ("probe_checks", "erasure_checks", "interchange_checks")
    checks = pd.concat(tables[name] for name in kinds if name in tables)
    shown = ("task", "variable", "seed", "layer", "check", "value", "baseline", "low", "high", "p")
    yield Section(
        "Every check",
        "Low and high bound the margin of the value over its baseline, by resampling sequences.",
        checks[[column for column in (*shown, "passed") if column in checks]],
        folded=True,
    )


def _ground_truth(tables: Tables) -> Iterator[Section]:
    if "rivals" in tables:
        yield Section("Rival programs", RIVALS_RULE, views.rivals(tables["rivals"]))
    if "positive_control" in tables and "verdicts" in tables:
        yield Section(
            "The positive control",
            "The same study was run on a small model that was compiled from the program, and so "
            "certainly runs it. Where that model earns no better verdict, the study cannot tell "
            "whether the trained one uses the variable. Its own report is in the folder "
            "positive-control.",
            views.positive_control(tables),
        )
    if "compiled" in tables:
        yield Section(
            "Where each variable is",
            "The first layer whose output holds each variable, and the rank of its true subspace. "
            "Once probes have run, the last columns take the activations' variance in a subspace "
            "that the study found, and give the share of it that lies in the true one. The "
            "verdicts on use rest on the labels' subspace.",
            views.compiled(tables),
        )


def sections(tables: Tables) -> Iterator[Section]:
    if "prompt" in tables:
        yield from _pretrained(tables)
    if "verdicts" in tables:
        text = f"{RULE} {SWAP_RULE}" if "interchange" in tables["verdicts"] else RULE
        if has_earlier_rules(tables["verdicts"]):
            text = EARLIER_RULES
        if "seed" in tables["verdicts"]:
            text += " Brackets below are 95% intervals across seeds."
        yield Section("Verdicts", text, views.verdicts(tables["verdicts"]))
    yield from _ground_truth(tables)
    if "program" in tables:
        yield from _programs(tables)
    if "exact_match" in tables:
        # The report opens with the probes' figure, or without probes with this one.
        yield _exact_match(tables["exact_match"], with_figure="probes" in tables)
    if "probes" in tables:
        yield Section(
            "Probes",
            "Accuracy on unseen sequences, at the positions where the program reads each variable, "
            "as in the figure at the top. The table takes each probe's best layer on validation "
            "sequences; −1 is the embedding. Longer sequences are past the training length, where "
            "a variable may take new values.",
            views.probes(tables["probes"]),
        )
    if "probes_by_position" in tables:
        yield Section(
            "Probes by position",
            "The same probes, scored at each position apart. See whether a variable is readable "
            "wherever it is needed. The last positions have few sequences, and so are noisy.",
            figure=(
                "probes_by_position",
                partial(figures.probes_by_position, tables["probes_by_position"]),
            ),
        )
    if "probes_by_step" in tables:
        yield _history(tables)
    if "erasure" in tables:
        yield from _erasure_tables(tables)
        if "erasure_checks" in tables:
            yield from _test_of_use(tables["erasure_checks"])
        yield from _erasure_figures(tables["erasure"])
    if "interchange_pairs" in tables:
        yield from _interchange(tables)
    if "loss" in tables:
        yield Section(
            "Training loss",
            "Averaged over neighbouring steps, with a line for each seed.",
            figure=("loss", partial(figures.loss, tables["loss"])),
        )
    if "probes" in tables:
        yield from _details(tables)


PRESENTATION = Presentation(opening, sections)
