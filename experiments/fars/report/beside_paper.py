"""What the paper's own protocol gives, in sentences, beside the figures that the paper has."""

from collections.abc import Iterator

import pandas as pd

from experiments.fars.causal.summary import ALL
from experiments.fars.published import has_papers_design, published
from experiments.report.page import Tables
from experiments.report.wording import capitalised, listed, spanned
from experiments.run_folder.files import where

RHO = "{:z.2f}"


def is_papers(tables: Tables) -> bool:
    return "stimuli" in tables and has_papers_design(tables["stimuli"])


def _beside(tables: Tables, rows: pd.DataFrame, name: str, form: str, column: str) -> str:
    """Such as "51% (paper: 71%)". With several models, each is a range."""
    ours = spanned(rows[column], form)
    found = [published(model) for model in rows["model"]] if is_papers(tables) else []
    theirs = [values[name][0] for values in found if name in values]
    return f"{ours} (paper: {spanned(theirs, form)})" if theirs else ours


def _analysis(tables: Tables) -> Iterator[tuple[str, str]]:
    full, small = (where(tables["claims"], claim=name) for name in ("concept_rsa", "fars_rsa"))
    if len(full) and len(small):
        shuffled = small["paper_null"].dropna()
        yield (
            "concept RSA, which says how much closer texts of one concept lie than others, is "
            f"{_beside(tables, full, 'concept_rsa', RHO, 'paper')} in the whole activation and "
            f"{_beside(tables, small, 'fars_rsa', RHO, 'paper')} in the concept subspace",
            "The subspace was fitted to those very texts, which flatters it"
            + (f": shuffled labels give {spanned(shuffled, RHO)}." if len(shuffled) else "."),
        )


def _patching(tables: Tables) -> Iterator[tuple[str, str]]:
    if "patch_summary" not in tables:
        return
    rows = where(tables["patch_summary"], layer=ALL, metric="overlap", ending="own")
    whole = where(rows[rows["pair"] != ALL], method="full")
    small = where(tables["claims"], claim="fars_overlap")
    if small.empty:
        return
    pairs = [
        f"{pair} {_beside(tables, of_pair, str(pair), '{:.0%}', 'value')}"
        for pair, of_pair in where(whole, donor="same").groupby("pair", sort=False)
    ]
    random = where(rows, pair=ALL, method="random", donor="same")["value"]
    control = f"Patching a random subspace, which changes little, keeps {spanned(random)}."
    if len(other := where(whole, donor="other")):
        control += (
            f" A donor of another concept keeps {spanned(other['value'])} with the whole "
            f"activation and {spanned(small['paper_null'])} with the subspace, so only the "
            "differences can be due to the concept."
        )
    yield (
        "replacing the whole activation with that from another form keeps this share of the ten "
        f"likeliest next tokens: {listed(pairs)}. Replacing only the concept subspace keeps "
        f"{_beside(tables, small, 'fars_overlap', '{:.0%}', 'paper')}",
        control,
    )


def _alignment(tables: Tables) -> Iterator[tuple[str, str]]:
    if len(rows := where(tables["claims"], claim="cca")):
        shuffled = rows["paper_null"].dropna()
        yield (
            "the models' subspaces have a canonical correlation (CCA) of "
            f"{_beside(tables, rows, 'cca', RHO, 'paper')}",
            "The CCA is taken on the fitted texts"
            + (f", where shuffled labels give {spanned(shuffled, RHO)}." if len(shuffled) else "."),
        )


def under_papers_protocol(tables: Tables) -> list[str]:
    """Each finding, and then what its simplest control makes of it."""
    found = [*_alignment(tables), *_analysis(tables), *_patching(tables)]
    if not found:
        return []
    findings, controls = zip(*found, strict=True)
    models = tables["stimuli"]["model"].unique()
    sentences = [f"In {listed(models)}, {findings[0]}."]
    sentences += [f"{capitalised(finding)}." for finding in findings[1:]]
    if is_papers(tables):
        sources = listed(published(model)["probe"][1] for model in models)
        pairs = ", and its subspace patch is a mean over four pairs" * ("patch_summary" in tables)
        sentences[-1] += f" The paper's figures are for {sources}{pairs}."
    return [*sentences, *controls]
