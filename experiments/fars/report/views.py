"""The run folder's tables, reshaped to show the stimuli, the verdicts and the controls."""

from collections.abc import Sequence

import pandas as pd

from experiments.console import as_text, with_interval
from experiments.fars.causal.summary import ALL
from experiments.method.verdicts import NOT_TESTED
from experiments.report.cells import wide, without_empty_columns
from experiments.report.page import Tables
from experiments.run_folder.files import where

_PATCH_METRICS = ("overlap", "kl", "donor_shift", "change_norm")
_METHOD_ORDER = (
    "full",
    "fars",
    "pca",
    "random",
    "fars_held_out",
    "pca_held_out",
    "full_strict",
    "fars_strict",
    "equal_norm",
)


def has_tokens(stimuli: pd.DataFrame) -> bool:
    """Whether a model read the texts here. Otherwise the activations were given."""
    return "tokens" in stimuli and bool(stimuli["tokens"].notna().all())


def forms(stimuli: pd.DataFrame) -> pd.DataFrame:
    """The number of stimuli in each form, and their lengths in tokens if those are known."""
    groups = stimuli.groupby("form", sort=False)
    if not has_tokens(stimuli):
        return groups.size().reset_index(name="stimuli")
    lengths = groups["tokens"].agg(stimuli="size", median_tokens="median", most_tokens="max")
    return lengths.astype(int).reset_index()


def concepts(stimuli: pd.DataFrame) -> pd.DataFrame:
    groups = where(stimuli, model=stimuli["model"].iloc[0]).groupby("concept", sort=False)
    return groups.agg(instances=("instance", "nunique"), stimuli=("form", "size")).reset_index()


def skipped(tables: Tables) -> pd.DataFrame:
    """Every stage's skipped analyses, in one table."""
    parts = [table for name, table in tables.items() if name.endswith("skipped")]
    return pd.concat([pd.DataFrame(), *parts]).reindex(columns=["model", "analysis", "reason"])


def claims(rows: pd.DataFrame) -> pd.DataFrame:
    text = as_text(rows)
    shown = {
        "claim": rows["statement"],
        "quantity": rows["quantity"],
        "published": text["published"] + (" (" + text["published_model"] + ")").replace(" (–)", ""),
        "fitted texts": rows["paper"],
        "the same, concepts mismatched": rows["paper_null"],
        "controlled [95%]": with_interval(rows),
        "null": rows["null"],
        "verdict": rows["verdict"],
        "layers": rows["layers"].astype(object).fillna(""),
        "not shown to beat": rows["not_shown_to_beat"],
    }
    return without_empty_columns(pd.DataFrame(shown))


def form_by_form(verdicts: pd.DataFrame | None, accuracy: pd.DataFrame | None) -> pd.DataFrame:
    """Whether the subspace finds each form, the model can do it, and a patch works in it."""
    keys, columns = ["model", "form"], {}

    def add(rows: pd.DataFrame, heading: str, verdict: str | None = None) -> None:
        if len(rows):
            rows = rows.drop_duplicates(keys).set_index(keys)
            columns[heading] = pd.Series(with_interval(rows), rows.index)
            if verdict:
                columns[verdict] = rows["verdict"]

    if verdicts is not None:
        add(where(verdicts, claim="fars_shared"), "concept RSA [95%]", "verdict: shared")
    if accuracy is not None:
        add(accuracy, "right answers [95%]")
    if verdicts is not None:
        add(where(verdicts, claim="answer_shift"), "gain from a patch [95%]", "verdict: used")
    if not columns:
        return pd.DataFrame()
    table = pd.concat(columns, axis=1, sort=False).reset_index()
    if accuracy is not None:
        used = table.reindex(columns=["verdict: used"])["verdict: used"]
        table["verdict: used"] = used.astype(object).fillna(NOT_TESTED)
    return table if table["model"].nunique() > 1 else table.drop(columns="model")


def spelling(scores: pd.DataFrame) -> pd.DataFrame:
    """What each stand-in for a model scores. The stimuli are the same for every model."""
    rows = scores.drop_duplicates(["baseline", "centred", "metric"])
    shown = {
        "baseline": rows["baseline"],
        "centred within form": rows["centred"],
        "metric": rows["metric"],
        "value [95%]": with_interval(rows),
        "chance": rows["null"],
        "beats chance": rows["beats_chance"],
    }
    return pd.DataFrame(shown)


def held_out(table: pd.DataFrame) -> pd.DataFrame:
    """The held-out scores, with a column for the model and for each baseline."""
    rows = table.assign(held_out=table["held_out"].str.replace("_", " "))
    return wide(rows, ["model", "held_out", "space", "metric"], "features")


def methods(
    summary: pd.DataFrame, pair: str = ALL, metrics: Sequence[str] = _PATCH_METRICS
) -> pd.DataFrame:
    """A row for each patching method and donor, averaged over layers."""
    rows = where(summary, layer=ALL, pair=pair, ending="own")
    rows = pd.concat([where(rows, metric=metric) for metric in metrics])
    rows = rows.sort_values(
        "method", key=lambda names: names.map(_METHOD_ORDER.index), kind="stable"
    )
    return wide(rows, ["model", "method", "donor"], "metric")
