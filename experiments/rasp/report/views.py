"""The short tables of the console and the report, from a run's tables.

With several seeds, a cell holds the mean and Student's 95% interval across them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from experiments.console import with_interval
from experiments.method.interchange.verdicts import COMPETENT, WRONG_SOURCE
from experiments.method.verdicts import RISING
from experiments.rasp.method.verdicts import (
    REORDERED,
    SHUFFLED_MARGIN,
    deciding_erasures,
    near_width,
)
from experiments.rasp.scores import with_kinds, with_scores
from experiments.report.cells import tally
from experiments.run_folder.files import where
from stats.inference import t_interval
from stats.lookup import LOOKUPS
from stats.variables import CATEGORIES

Row = dict[str, Any]

NOTHING_TOLD = "rank near the width: tells nothing"

# Table 1 of Melamed and Huang.
_PUBLISHED = pd.DataFrame(
    [
        ("copy", "induct", 0, 0.265, 0.004, 0.198, 0.004),
        ("sort", "sort", 1, 0.968, 0.000, 0.824, 0.017),
        ("count", "count_start_num", 0, 0.936, 0.888, 0.814, 0.012),
        ("count", "count_end_num", 2, 0.936, 0.705, 0.847, 0.010),
        ("count", "count_is_end", 3, 0.936, 0.916, 0.936, 0.000),
        ("dedup", "dedup_rank", 3, 0.889, 0.821, 0.891, 0.001),
        ("dedup", "dedup_target_rank", 0, 0.889, 0.751, 0.883, 0.001),
    ],
    columns=["task", "variable", "layer", "baseline", "erased", "random", "SEM"],
)


def by_seed(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of each seed, or the whole table if it has no `seed` column."""
    return [rows for _, rows in table.groupby("seed")] if "seed" in table else [table]


def _cell(values: pd.Series) -> Any:
    """One seed's value; or the mean and interval of shares, and each value of anything else."""
    if len(values) == 1 or values.isna().all():
        return values.iloc[0]
    if values.dtype.kind != "f":
        shown = [str(value) for value in values]
        return shown[0] if len(set(shown)) == 1 else ", ".join(filter(None, shown))
    if values.isna().any():
        return values.mean()
    found = t_interval(values)
    low = max(found.low, 0) if values.min() >= 0 else found.low  # an R² has no floor
    return f"{found.estimate:.3f} [{low:.2f}, {min(found.high, 1):.2f}]"


def _across_seeds(table: pd.DataFrame, summarise: Callable[[pd.DataFrame], Row]) -> pd.DataFrame:
    """One row for each variable, from `summarise` of its rows under each seed."""
    rows = []
    for (task, variable), variable_rows in table.groupby(["task", "variable"], sort=False):
        seeds = pd.DataFrame(map(summarise, by_seed(variable_rows)))
        rows.append({"task": task, "variable": variable} | {c: _cell(seeds[c]) for c in seeds})
    return pd.DataFrame(rows)


def _length_groups(scores: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    lengths = scores["length"]
    trained = scores["train_length"].max()
    longest = lengths.max()
    yield f"up to {trained} (trained)", scores[lengths <= trained]
    for length in sorted({*range(2 * trained, longest, trained), longest}):
        yield str(length), scores[lengths == length]
    yield "all", scores


def exact_match_summary(scores: pd.DataFrame) -> pd.DataFrame:
    """The training range, each multiple of it, and all lengths. Every length weighs the same."""
    return pd.DataFrame(
        {
            "length": label,
            "exact_match": rows["exact_match"].mean(),
            "standard_error": np.linalg.norm(rows["standard_error"]) / len(rows),
            "n": rows["n"].sum(),
        }
        for label, rows in _length_groups(scores)
        if len(rows)
    )


def exact_match(scores: pd.DataFrame) -> pd.DataFrame:
    """One model's summary. Or each task's exact match across seeds, beside the paper's."""
    if "seed" not in scores:
        return exact_match_summary(scores)
    rows = []
    for task, task_rows in scores.groupby("task", sort=False):
        means = [exact_match_summary(rows)["exact_match"] for rows in by_seed(task_rows)]
        inside = pd.Series([mean.iloc[0] for mean in means])
        overall = pd.Series([mean.iloc[-1] for mean in means])
        rows.append(
            {
                "task": task,
                "seeds": len(means),
                "training lengths": _cell(inside),
                "lowest seed": inside.min(),
                "all lengths": _cell(overall),
                "the paper's": where(_PUBLISHED, task=task)["baseline"].max(),
            }
        )
    return pd.DataFrame(rows)


def verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """Each variable's verdicts, with a count for each where the seeds disagree."""
    said = list(table.filter(["kind", "verdict", "reason", "interchange", "interchange_reason"]))
    table = with_kinds(table.astype(dict.fromkeys(said, object)))
    groups = table.groupby(["task", "variable"], sort=False)
    return groups[said].agg(tally).reset_index()


def probes(table: pd.DataFrame) -> pd.DataFrame:
    """Each category's probe accuracy at its chosen layer, beside the baselines."""

    def summarise(rows: pd.DataFrame) -> Row:
        best = where(rows, chosen=True).set_index("condition")
        trained = best.loc["trained"]
        plain = rows.groupby("condition")["accuracy"].first()
        doubts = {
            "not converged": best["converged"].eq(False).any(),
            "grid too narrow": best["grid_edge"].eq(RISING).any(),
        }
        return {
            "positions": trained["positions"],
            "layer": int(trained["layer"]),
            "accuracy": trained["accuracy"],
            "balanced": trained["balanced_accuracy"],
            "longer": trained["longer_accuracy"],
            "majority": plain["majority"],
            "best lookup": plain.filter(LOOKUPS).max(),
            "untrained": best.loc["untrained", "accuracy"],
            "shuffled": best.loc["shuffled", "accuracy"],
            "doubts": ", ".join(doubt for doubt, holds in doubts.items() if holds),
        }

    return _across_seeds(where(with_scores(table), kind=CATEGORIES), summarise)


def ordered_probes(table: pd.DataFrame) -> pd.DataFrame:
    """The same for the numbers and circles."""

    def summarise(rows: pd.DataFrame) -> Row:
        best = where(rows, chosen=True).set_index("condition")
        trained = best.loc["trained"]
        return trained[["kind", "measure", "positions"]].to_dict() | {
            "layer": int(trained["layer"]),
            "score": trained["score"],
            "longer": trained["longer_score"],
            "best lookup": rows["score"][rows["condition"].isin(LOOKUPS)].max(),
            "untrained": best.loc["untrained", "score"],
            "shuffled": best.loc["shuffled", "score"],
        }

    table = with_scores(table)
    return _across_seeds(table[table["kind"] != CATEGORIES], summarise)


def draw_means(rows: pd.DataFrame, keys: Iterable[str]) -> pd.DataFrame:
    """Exact match for each value of `keys`, with its standard error over random draws."""
    keys = list(keys)
    draws = rows.groupby([*keys, "draw"])["exact_match"].mean()
    return draws.groupby(keys).agg(value="mean", sem="sem").reset_index()


def _at_worst_layer(
    erasure: pd.DataFrame, summarise: Callable[[pd.DataFrame], Row]
) -> pd.DataFrame:
    """Summaries of the whole erasures at the layer where the paper's projection hurts most."""

    def of_worst_layer(rows: pd.DataFrame) -> Row:
        means = draw_means(where(rows, method="probe"), ["layer"])
        layer = int(means.sort_values(["value", "layer"])["layer"].iloc[0])
        return {"layer": layer} | summarise(where(rows, layer=layer))

    whole = where(erasure, whole=True)
    keys = [key for key in ("task", "variable", "seed") if key in whole]
    probed = whole.groupby(keys, sort=False).filter(lambda rows: "probe" in set(rows["method"]))
    return _across_seeds(probed, of_worst_layer)


def table_1(erasure: pd.DataFrame) -> pd.DataFrame:
    """The paper's protocol: the whole probe subspace, at the layer where erasing it hurts most."""

    def summarise(rows: pd.DataFrame) -> Row:
        means = draw_means(rows, ["method"]).set_index("method")
        rank, width = where(rows, method="probe")[["rank", "width"]].iloc[0]
        return {
            "rank": f"{rank} of {width}",
            "baseline": means.loc["intact", "value"],
            "erased": means.loc["probe", "value"],
            "random": means.loc["random", "value"],
            "SEM": means.loc["random", "sem"],
            "LEACE": means["value"].get("leace", np.nan),
            "note": NOTHING_TOLD if near_width(rank, width) else "",
        }

    return _at_worst_layer(erasure, summarise)


def table_1_by_range(erasure: pd.DataFrame) -> pd.DataFrame:
    """The same erasures, at the training lengths and on longer sequences apart."""

    def summarise(rows: pd.DataFrame) -> Row:
        is_longer, found = rows["length"] > rows["train_length"], {}
        for lengths, part in (("trained", rows[~is_longer]), ("longer", rows[is_longer])):
            means = part.groupby("method")["exact_match"].mean()
            for method, name in (("intact", "baseline"), ("probe", "erased"), ("random", "random")):
                found[f"{lengths}: {name}"] = means.get(method, np.nan)
        return found

    return _at_worst_layer(erasure, summarise)


def published(erasure: pd.DataFrame) -> pd.DataFrame:
    """The paper's rows for the same variables. They say nothing about a pretrained model."""
    rows = erasure[["task", "variable"]].drop_duplicates().merge(_PUBLISHED)
    return rows.iloc[:0] if "model" in erasure else rows


def controlled_erasure(checks: pd.DataFrame) -> pd.DataFrame:
    """Each variable's exact match after erasure, beside the random controls."""

    def summarise(rows: pd.DataFrame) -> Row:
        first, by_measure = rows.iloc[0], rows.drop_duplicates("measure").set_index("measure")
        found = {"layer": first["layer"], "rank": first["rank"]}
        for prefix, lengths in (("", ""), ("longer_", "longer: ")):
            if f"{prefix}value" in rows:
                values = by_measure[f"{prefix}value"]
                found[f"{lengths}intact"] = values["intact"]
                found[f"{lengths}erased"] = first[f"{prefix}baseline"]
                found[f"{lengths}random"] = values["random"]
                found[f"{lengths}equal variance"] = values["variance_matched"]
        if REORDERED in set(checks["measure"]):
            found["shuffled order"] = by_measure["value"].get(REORDERED, np.nan)
        beaten = "not run"
        for row in where(rows, rival=SHUFFLED_MARGIN).itertuples():
            beaten = f"{row.draws - row.draws_as_harmful:.0f} of {row.draws:.0f}"
        return found | {"shuffles beaten": beaten}

    return _across_seeds(deciding_erasures(checks), summarise)


def corruptions(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby(["task", "corrupted"], sort=False)
    return groups.agg(agreement=("agreement", _cell), n=("n", "sum")).reset_index()


def refit(table: pd.DataFrame, probed: pd.DataFrame) -> pd.DataFrame:
    """Each refitted probe beside the score before erasure, and that of the majority class."""
    keys = [key for key in ("task", "variable", "seed", "layer") if key in table]
    known = with_scores(probed).pivot(index=keys, columns="condition", values="score").reset_index()
    measure = ["measure"] if "kind" in table else []
    shown = [*keys, "method", "rank", *measure, "trained", "score", "majority", "converged"]
    both = with_scores(table).merge(known)[shown]
    return both.rename(columns={"trained": "before", "score": "refitted"})


def interchange(table: pd.DataFrame) -> pd.DataFrame:
    """At the layer and rank that were chosen on validation sequences."""

    def summarise(rows: pd.DataFrame) -> Row:
        chosen = where(rows, chosen=True).set_index("condition")
        best = where(rows, best=True).iloc[0]
        layer = where(rows, layer=best["layer"])
        # The probe may have fewer directions than the best subspace.
        within = layer[(layer["rank"] <= best["rank"]) | (layer["condition"] == "whole")]
        others = within.sort_values("rank").groupby("condition")["accuracy"].last()
        return {
            "best": best["condition"],
            "layer": int(best["layer"]),
            "rank": int(best["rank"]),
            "kept": best["kept"],
            "longer": best["longer_accuracy"],
            "one position": best["single_accuracy"],
            "learned": chosen.loc["learned", "accuracy"],
            "means": chosen["accuracy"].get("means", np.nan),
            "probe": others.get("probe", np.nan),
            "random": others["random"],
            "whole layer": others["whole"],
            "untrained": chosen.loc["untrained", "accuracy"],
            "wrong source": others[WRONG_SOURCE[best["condition"]]],
        }

    return _across_seeds(table, summarise)


def ability(scores: pd.DataFrame) -> pd.DataFrame:
    """Whether a pretrained model can do the task, at the lengths that probes are fitted on."""
    short = scores.query("length <= train_length")
    groups = short.groupby(["task", "model"], sort=False)
    table = groups.agg(exact_match=("exact_match", "mean"), n=("n", "sum")).reset_index()
    cannot = table["exact_match"] < COMPETENT
    table["can do it"] = np.where(cannot, "no, so no verdict on use", "yes")
    return table


def compiled(truth: pd.DataFrame, recovery: pd.DataFrame | None = None) -> pd.DataFrame:
    """Where a compiled model holds each variable, and how much of what was found lies there."""
    shown = truth[["task", "variable", "layer", "rank"]].assign(
        read=truth["read"].map({True: "yes", False: "no: a decoy"})
    )
    if recovery is None:
        return shown
    inside = recovery.pivot_table("inside", ["task", "variable"], "subspace", dropna=False)
    headings = {"means": "the labels' subspace", "probe": "the probe's", "whole": "the whole layer"}
    inside = inside.reindex(columns=list(headings)).rename(columns=headings).add_prefix("inside: ")
    return shown.merge(inside.reset_index(), how="left")


def positive_control(trained: pd.DataFrame, control: pd.DataFrame) -> pd.DataFrame:
    """Each variable's verdicts on the trained model, and on the compiled program."""
    keys = ["task", "variable"]
    shown = [
        verdicts(rows).filter([*keys, "verdict", "interchange"]) for rows in (trained, control)
    ]
    return shown[0].merge(shown[1], "left", keys, suffixes=("", " if compiled"))


def rivals(table: pd.DataFrame) -> pd.DataFrame:
    shown = table.assign(
        test=table["test"] + " " + table["of"],
        layer=table["layer"].astype("Int64"),
        agreement=with_interval(table, "agreement"),
    )
    return shown[["program", "rival", "test", "layer", "sequences", "agreement"]]


def trace(cells: pd.DataFrame) -> pd.DataFrame:
    """One task's trace, with a row for each position. Every seed has the same."""
    cells = cells.drop_duplicates(["variable", "index"])
    wide = cells.pivot(index="index", columns="variable", values="text")
    wide = wide[cells["variable"].unique()].rename_axis(index="position", columns=None)
    return wide.reset_index(allow_duplicates=True)
