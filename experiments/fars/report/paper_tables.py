"""Our versions of the paper's tables."""

from collections.abc import Callable

import pandas as pd

from experiments.console import with_interval
from experiments.fars.causal.summary import ALL
from experiments.fars.geometry.paper_subspaces import best_layer
from experiments.fars.published import has_papers_design, published
from experiments.report.cells import wide
from experiments.run_folder.files import where

Row = dict[str, tuple[str, object]]
"""One model's cells by their heading, each after the name of the published value."""


def beside_published(row_of: Callable[..., Row]) -> Callable[..., pd.DataFrame]:
    """A table with a row for each of our models. Then the paper's row for each, or for the nearest
    that it ran. It takes the stimuli, and then the tables whose rows `row_of` takes."""

    def table(stimuli: pd.DataFrame, *tables: pd.DataFrame | None) -> pd.DataFrame:
        ours, theirs = [], {}
        for model in pd.concat(tables)["model"].unique():
            row = row_of(*(rows if rows is None else where(rows, model=model) for rows in tables))
            ours.append({"model": model} | {heading: cell for heading, (_, cell) in row.items()})
            if has_papers_design(stimuli):
                found = published(model)
                cells = {
                    heading: found[name][0] for heading, (name, _) in row.items() if name in found
                }
                theirs[found["probe"][1]] = {"model": f"{found['probe'][1]} (published)"} | cells
        return pd.DataFrame([*ours, *theirs.values()])

    return table


def _peak(rows: pd.DataFrame, column: str = "value") -> str:
    best = rows.iloc[rows[column].argmax()]
    return f"{best[column]:.3f} (layer {best['layer']})"


def _intervals(rows: pd.DataFrame, by: str) -> dict[str, str]:
    return dict(zip(rows[by], with_interval(rows), strict=True))


@beside_published
def table_1(rsa: pd.DataFrame, subspace: pd.DataFrame, neurons: pd.DataFrame) -> Row:
    row: Row = {}
    for name, rows in rsa.groupby("rdm", sort=False):
        row[f"{name.replace('_', '-')} RSA"] = f"{name}_rsa", _peak(rows, "rho")
        if name == "concept":
            row["its FDR-adjusted p"] = "", rows["q"].iloc[rows["rho"].argmax()]
    row["probe"] = "probe", _peak(where(subspace, protocol="paper", space="full", metric="probe"))
    shares = where(neurons, features="trained").dropna(axis=1)
    for heading, name in (
        ("agnostic neurons", "agnostic_share"),
        ("the same, from form means", "agnostic_share_of_means"),
    ):
        if name in shares:
            row[heading] = name, _peak(shares, name)
    return row


@beside_published
def table_2(cka: pd.DataFrame) -> Row:
    means = cka.groupby(["estimator", "dimension", "layer"], sort=False)["cka"].mean()
    peaks = means.groupby(["estimator", "dimension"], sort=False).max()
    row: Row = {name: (f"cka_{name}", value) for name, value in peaks["biased"].items()}
    if len(row) > 1:
        row["spread"] = "cka_spread", peaks["biased"].max() - peaks["biased"].min()
    return row | {
        f"{name}, debiased": ("", value) for name, value in peaks.get("debiased", {}).items()
    }


@beside_published
def table_3(summary: pd.DataFrame) -> Row:
    rows = where(summary, layer=ALL, method="full", donor="same", metric="overlap", ending="own")
    row: Row = {
        pair: (pair, cell) for pair, cell in _intervals(rows, "pair").items() if pair != ALL
    }
    overlap = rows.set_index("pair")["value"]
    if "en-math" in overlap and overlap.get("en-code"):
        row["en-math ÷ en-code"] = "asymmetry", overlap["en-math"] / overlap["en-code"]
    return row


@beside_published
def table_4(subspace: pd.DataFrame) -> Row:
    rows = where(subspace, protocol="paper")
    at_best = where(rows, layer=best_layer(rows)).set_index(["space", "metric"])["value"]
    probes = where(rows, metric="probe").groupby("space")["value"].max()
    return {
        "best layer": ("", str(best_layer(rows))),
        "concept subspace: concept RSA": ("fars_rsa", at_best["fars", "concept_rsa"]),
        "concept subspace: form RSA": ("fars_form_rsa", at_best["fars", "form_rsa"]),
        "concept subspace: peak probe": ("fars_probe", probes["fars"]),
        "over the full space": ("probe_boost", probes["fars"] - probes["full"]),
        "form subspace: form RSA": ("control_form_rsa", at_best["form", "form_rsa"]),
        "form subspace: concept RSA": ("control_concept_rsa", at_best["form", "concept_rsa"]),
    }


@beside_published
def table_5(patching: pd.DataFrame, ablation: pd.DataFrame | None) -> Row:
    rows = where(patching, layer=ALL, pair=ALL, donor="same", metric="overlap", ending="own")
    overlap = _intervals(rows, "method")
    row: Row = {
        f"overlap: {name}": (f"{name}_overlap", overlap.get(name))
        for name in ("fars", "pca", "full", "random")
    }
    if ablation is not None:
        kl = _intervals(where(ablation, layer=ALL, metric="kl"), "method")
        row |= {
            f"ablation KL: {name}": (f"{name}_ablation", kl.get(name)) for name in ("fars", "form")
        }
    return row


def table_9(rank_sweep: pd.DataFrame) -> pd.DataFrame:
    rows = rank_sweep[rank_sweep["k"].isin((1, 3, 5, 8, 10, 14, 17))]
    shares = where(rows, protocol="paper").assign(protocol="share of centroid variance")
    rows = pd.concat([rows, shares.assign(value=shares["explained"])])
    rows["k"] = "k = " + rows["k"].astype(str)
    return wide(rows, ["model", "protocol"], "k", rows["value"].to_numpy())


def table_10(alignment: pd.DataFrame) -> pd.DataFrame:
    shown = ["model", "other_model", "metric", "protocol", "features", "value", "null", "ceiling"]
    return alignment.assign(value=with_interval(alignment)).filter(shown)


def table_11(leave_out: pd.DataFrame) -> pd.DataFrame:
    keys = ["model", "left_out", "protocol", "space"]
    scores = where(leave_out, features="trained").groupby([*keys, "metric"])["value"]
    rows = scores.agg(["mean", "std"]).reset_index()
    return wide(
        rows, keys, "metric", [f"{row.mean:z.3f} ± {row.std:.3f}" for row in rows.itertuples()]
    )


def table_12(domains: pd.DataFrame) -> pd.DataFrame:
    """The first pair, over all layers and at the layer where a FARS patch keeps the most."""
    parts = []
    for _, rows in domains.groupby("model", sort=False):
        rows = where(rows, pair=rows["pair"].iloc[0])
        by_layer = where(rows, method="fars").groupby("layer")["value"].mean().drop(ALL)
        parts += [where(rows, layer=by_layer.idxmax()), where(rows, layer=ALL)]
    return wide(pd.concat(parts), ["model", "pair", "layer", "domain"], "method")
