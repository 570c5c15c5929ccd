"""The tables that a command ends with. --json gives them all, and the terminal only a few rows."""

from collections.abc import Mapping

import pandas as pd

from experiments.console import with_interval
from experiments.fars.causal.summary import ALL
from experiments.fars.report import views
from experiments.report.cells import wide
from experiments.report.page import Tables
from experiments.run_folder.files import where

_MAIN_CLAIMS = (
    "fars_shared",
    "fars_rsa",
    "answer_shift",
    "fars_overlap",
    "fars_ablation",
    "asymmetry",
    "cca",
)
_PATCHES = {"full": "whole activation", "fars": "concept subspace", "random": "random subspace"}
_DONORS = {"same": "donor of the same concept", "other": "donor of another concept"}


def _by_form(tables: Tables) -> Tables:
    table = views.form_by_form(tables.get("form_verdicts"), tables.get("accuracy"))
    return {"Form by form": table} if len(table) else {}


def _main_claims(rows: pd.DataFrame) -> pd.DataFrame:
    shown = ["claim", "published", "fitted texts", "controlled [95%]", "verdict", "layers"]
    return views.claims(rows[rows["claim"].isin(_MAIN_CLAIMS)]).filter(shown)


def verdicts(tables: Tables) -> tuple[Tables, Tables]:
    """Those of --json, whose names are meant for programs, and those of the terminal."""
    every, main, more = {}, {}, _by_form(tables)
    for model, rows in tables["claims"].groupby("model", sort=False) if "claims" in tables else []:
        shown = [
            "claim",
            "published",
            "paper",
            "controlled",
            "null",
            "verdict",
            "not_shown_to_beat",
        ]
        every[f"Claims: {model}"] = rows.assign(controlled=with_interval(rows))[shown]
        main[f"The main claims: {model}"] = _main_claims(rows)
    if len(skipped := views.skipped(tables)):
        more["Skipped"] = skipped[["analysis", "reason"]].drop_duplicates()
    return every | more, main | more


def patches(tables: Tables, pairs: Mapping[str, str]) -> tuple[Tables, Tables]:
    """The same, for the pairs of forms that were just patched, each with the path that it took."""
    if not pairs:
        return _by_form(tables), _by_form(tables)
    summary = tables["patch_summary"]
    every = {
        f"Patching {pair} on the {path} path: means over layers, with 95% intervals": views.methods(
            summary, pair, ("overlap", "kl")
        ).drop(columns="model")
        for pair, path in pairs.items()
    }
    rows = where(summary, layer=ALL, metric="overlap", ending="own")
    rows = rows.assign(patched=rows["method"].map(_PATCHES), donor=rows["donor"].map(_DONORS))
    main = wide(rows[rows["pair"].isin(list(pairs))], ["pair", "patched"], "donor")
    title = "The share of the ten likeliest next tokens that survive a patch, with 95% intervals"
    return every | _by_form(tables), {title: main} | _by_form(tables)
