"""The run folder's tables, reshaped into the paper's tables and the console's short ones."""

import pandas as pd

from experiments.console import as_text, with_interval
from experiments.fars.causal.summary import ALL
from experiments.fars.geometry.paper_subspaces import best_layer
from experiments.fars.published import published
from experiments.method.vocabulary import NOT_TESTED, has_earlier_rules
from experiments.report.page import Tables
from experiments.run_folder.files import where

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
# Any other table that a figure is drawn from comes with one of these.
_DRAWN_TABLES = ("subspace", "rsa", "cka", "patch_summary", "ablation_summary")


def _by_model_row(
    ours: dict[str, dict[str, object]], headings: dict[str, str], with_published: bool
) -> pd.DataFrame:
    """A row for each of our models. Then the paper's row for each, or for the nearest it ran."""
    rows = [{"model": model, **values} for model, values in ours.items()]
    theirs = {found["probe"][1]: found for found in map(published, ours) if with_published}
    for source, found in theirs.items():
        values = {name: found[name][0] for name in headings if name in found}
        rows.append({"model": f"{source} (published)", **values})
    return pd.DataFrame(rows).reindex(columns=["model", *headings]).rename(columns=headings)


def _peak(rows: pd.DataFrame, column: str = "value") -> str:
    best = rows.iloc[rows[column].argmax()]
    return f"{best[column]:.3f} (layer {best['layer']})"


def _by_model(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return list(table.groupby("model", sort=False))


def drawn_models(tables: Tables) -> list[str]:
    """The models that have figures. Where there are several, a figure's name has its model's."""
    drawn = [tables[name]["model"] for name in _DRAWN_TABLES if name in tables]
    return list(dict.fromkeys(model for column in drawn for model in column))


def forms(stimuli: pd.DataFrame) -> pd.DataFrame:
    """The number of stimuli in each form, and their lengths in tokens if those are known."""
    if "tokens" not in stimuli or stimuli["tokens"].isna().any():  # the activations were given
        return stimuli.groupby("form", sort=False).size().reset_index(name="stimuli")
    tokens = stimuli.groupby("form", sort=False)["tokens"]
    return (
        tokens.agg(stimuli="size", median_tokens="median", most_tokens="max")
        .astype(int)
        .reset_index()
    )


def skipped(tables: Tables) -> pd.DataFrame:
    """Every stage's skipped analyses, in one table."""
    parts = [table for name, table in tables.items() if name.endswith("skipped")]
    return pd.concat([pd.DataFrame(), *parts]).reindex(columns=["model", "analysis", "reason"])


def short_claims(claims: pd.DataFrame) -> pd.DataFrame:
    shown = claims.assign(controlled=with_interval(claims))
    return shown[
        ["claim", "published", "paper", "controlled", "null", "verdict", "not_shown_to_beat"]
    ]


def has_earlier_verdicts(claims: pd.DataFrame) -> bool:
    return has_earlier_rules(claims[claims["verdict"] != NOT_TESTED])


def _layers(claims: pd.DataFrame) -> pd.Series:
    return claims.reindex(columns=["layers"])["layers"].astype(object).fillna("")


def _without_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, ~as_text(table).isin(["", "–"]).all()]


def worded_claims(claims: pd.DataFrame) -> pd.DataFrame:
    """For the terminal."""
    shown = {
        "claim": claims["statement"],
        "published": claims["published"],
        "fitted texts": claims["paper"],
        "controlled": with_interval(claims),
        "verdict": claims["verdict"],
        "layers": _layers(claims),
    }
    return _without_empty_columns(pd.DataFrame(shown))


def full_claims(claims: pd.DataFrame, *, with_published: bool) -> pd.DataFrame:
    text = as_text(claims)
    source = (" (" + text["published_model"] + ")").replace(" (–)", "")
    shown = {
        "claim": claims["statement"],
        "quantity": claims["quantity"],
        "published": text["published"] + source if with_published else "",
        "on the fitted texts": claims["paper"],
        "the same, concepts mismatched": claims["paper_null"],
        "controlled [95%]": with_interval(claims),
        "null": claims["null"],
        "verdict": claims["verdict"],
        "layers": _layers(claims),
        "not shown to beat": claims["not_shown_to_beat"],
    }
    return _without_empty_columns(pd.DataFrame(shown))


def form_by_form(tables: Tables) -> pd.DataFrame:
    """Whether the subspace finds each form, the model can do it, and a patch works in it."""
    keys, columns = ["model", "form"], {}

    def add(rows: pd.DataFrame, heading: str, verdict: str | None = None) -> None:
        if len(rows):
            rows = rows.groupby(keys, sort=False).head(1).set_index(keys)
            columns[heading] = pd.Series(with_interval(rows), rows.index)
            if verdict:
                columns[verdict] = rows["verdict"]

    verdicts = tables.get("form_verdicts", pd.DataFrame(columns=["claim"]))
    add(where(verdicts, claim="fars_shared"), "concept RSA [95%]", "verdict: shared")
    add(tables.get("accuracy", pd.DataFrame()), "right answers [95%]")
    add(where(verdicts, claim="answer_shift"), "gain from a patch [95%]", "verdict: used")
    if not columns:
        return pd.DataFrame()
    table = pd.concat(columns, axis=1, sort=False).reset_index()
    if "accuracy" in tables:
        used = table.reindex(columns=["verdict: used"])["verdict: used"]
        table["verdict: used"] = used.astype(object).fillna("not tested")
    if "verdict: used" in columns:
        patched = where(tables["claims"], claim="answer_shift").groupby("model")["layers"].first()
        table["layers"] = table["model"].map(patched).where(used.notna(), "")
    return table if table["model"].nunique() > 1 else table.drop(columns="model")


def spelling(scores: pd.DataFrame) -> pd.DataFrame:
    """What each stand-in for a model scores. The stimuli are the same for every model."""
    rows = scores.drop_duplicates(["baseline", "centred", "metric"])
    words = {True: "yes", False: "no"}
    shown = {
        "baseline": rows["baseline"],
        "centred within form": rows["centred"].map(words),
        "metric": rows["metric"],
        "value [95%]": with_interval(rows),
        "chance": rows["null"],
        "beats chance": rows["beats_chance"].map(words),
    }
    return pd.DataFrame(shown)


def answers(summary: pd.DataFrame) -> pd.DataFrame:
    """The gain in the answer's probability for each pair and method, averaged over layers."""
    rows = _overall(summary, metric="gain")
    return _spread(rows, ["model", "pair"], "method", with_interval(rows))


def checks(table: pd.DataFrame) -> pd.DataFrame:
    shown = table.assign(
        margin=with_interval(table, "margin"),
        passed=table["passed"].map({True: "yes", False: "no"}),
    )
    return shown[["model", "claim", "against", "baseline", "margin", "p", "smallest", "passed"]]


def representation(tables: Tables, *, with_published: bool) -> pd.DataFrame:
    """The paper's Table 1: each score of the full space at its best layer."""
    ours: dict[str, dict[str, object]] = {}
    for model, rsa in _by_model(tables["rsa"]):
        concept = where(rsa, rdm="concept")
        probes = where(
            tables["subspace"], model=model, protocol="paper", space="full", metric="probe"
        )
        neurons = where(tables["neurons"], model=model, features="trained")
        ours[model] = {f"{name}_rsa": _peak(rows, "rho") for name, rows in rsa.groupby("rdm")} | {
            "q": concept["q"].iloc[concept["rho"].argmax()],
            "probe": _peak(probes),
            "agnostic_share": _peak(neurons, "agnostic_share"),
        }
        if neurons.reindex(columns=["agnostic_share_of_means"]).notna().all(axis=None):
            ours[model]["agnostic_share_of_means"] = _peak(neurons, "agnostic_share_of_means")
    headings = {
        "concept_rsa": "concept RSA",
        "q": "its FDR-adjusted p",
        "form_rsa": "form RSA",
        "bias_rsa": "bias RSA",
        "language_type_rsa": "language-type RSA",
        "probe": "probe",
        "agnostic_share": "agnostic neurons",
        "agnostic_share_of_means": "the same, from form means",
    }
    return _by_model_row(ours, headings, with_published)


def cka(table: pd.DataFrame, *, with_published: bool) -> pd.DataFrame:
    """The paper's Table 2: each invariance dimension's CKA at its best layer."""
    curves = table.groupby(["model", "estimator", "dimension", "layer"], sort=False)["cka"].mean()
    peaks = curves.groupby(["model", "estimator", "dimension"], sort=False).max()
    ours: dict[str, dict[str, object]] = {}
    for (model, estimator), by_dimension in peaks.groupby(["model", "estimator"], sort=False):
        prefix = "cka" if estimator == "biased" else estimator
        values = {f"{prefix}_{key[-1]}": value for key, value in by_dimension.items()}
        values[f"{prefix}_spread"] = by_dimension.max() - by_dimension.min()
        ours.setdefault(model, {}).update(values)
    names = list(table["dimension"].unique())
    headings = {f"cka_{name}": name for name in names}
    if len(names) > 1:
        headings["cka_spread"] = "spread"
    return _by_model_row(
        ours, headings | {f"debiased_{name}": f"{name}, debiased" for name in names}, with_published
    )


def subspaces(table: pd.DataFrame, *, with_published: bool) -> pd.DataFrame:
    """The paper's Table 4: FARS and the form subspace."""
    ours: dict[str, dict[str, object]] = {}
    for model, rows in _by_model(where(table, protocol="paper")):
        layer = best_layer(rows)
        at_best = where(rows, layer=layer).set_index(["space", "metric"])["value"]
        probes = where(rows, metric="probe").groupby("space")["value"].max()
        ours[model] = {
            "layer": str(layer),
            "fars_rsa": at_best["fars", "concept_rsa"],
            "fars_form_rsa": at_best["fars", "form_rsa"],
            "fars_probe": probes["fars"],
            "probe_boost": probes["fars"] - probes["full"],
            "control_form_rsa": at_best["form", "form_rsa"],
            "control_concept_rsa": at_best["form", "concept_rsa"],
        }
    headings = {
        "layer": "best layer",
        "fars_rsa": "concept subspace: concept RSA",
        "fars_form_rsa": "concept subspace: form RSA",
        "fars_probe": "concept subspace: peak probe",
        "probe_boost": "over the full space",
        "control_form_rsa": "form subspace: form RSA",
        "control_concept_rsa": "form subspace: concept RSA",
    }
    return _by_model_row(ours, headings, with_published)


def _spread(table: pd.DataFrame, index: list[str], columns: str, cells: object) -> pd.DataFrame:
    """Pivot `cells`, keeping rows and columns in the order that they first appear."""
    wide = table.assign(cell=cells).pivot_table("cell", index, columns, aggfunc="first", sort=False)
    return wide.reset_index().rename_axis(columns=None)


def held_out(table: pd.DataFrame) -> pd.DataFrame:
    """The held-out scores, with a column for the model and for each baseline."""
    rows = table.assign(held_out=table["held_out"].str.replace("_", " "))
    return _spread(rows, ["model", "held_out", "space", "metric"], "features", with_interval(rows))


def rank_sweep(table: pd.DataFrame) -> pd.DataFrame:
    """The paper's Table 9: concept RSA at some ranks."""
    rows = table[table["k"].isin((1, 3, 5, 8, 10, 14, 17))]
    shares = where(rows, protocol="paper").assign(protocol="share of centroid variance")
    rows = pd.concat([rows, shares.assign(value=shares["explained"])])
    return _spread(
        rows.assign(k="k = " + rows["k"].astype(str)),
        ["model", "protocol"],
        "k",
        rows["value"].to_numpy(),
    )


def leave_out(table: pd.DataFrame) -> pd.DataFrame:
    """The paper's Table 11: mean ± standard deviation over the splits."""
    keys = ["model", "left_out", "protocol", "space"]
    scores = where(table, features="trained").groupby([*keys, "metric"])["value"]
    rows = scores.agg(["mean", "std"]).reset_index()
    wide = _spread(
        rows, keys, "metric", [f"{r.mean:z.3f} ± {r.std:.3f}" for r in rows.itertuples()]
    )
    wide["probe's chance"] = 1 / wide["left_out"]
    return wide


def _overall(summary: pd.DataFrame, **equal: object) -> pd.DataFrame:
    return where(summary, layer=ALL, **equal)


def pairs(summary: pd.DataFrame, *, with_published: bool) -> pd.DataFrame:
    """The paper's Table 3: overlap after full replacement, for each pair of forms."""
    ours: dict[str, dict[str, object]] = {}
    full = _overall(summary, method="full", donor="same", metric="overlap", ending="own")
    for model, rows in _by_model(full):
        ours[model] = dict(zip(rows["pair"], with_interval(rows), strict=True))
        overlap = dict(zip(rows["pair"], rows["value"], strict=True))
        if "en-math" in overlap and overlap.get("en-code"):
            ours[model]["asymmetry"] = overlap["en-math"] / overlap["en-code"]
    headings = {pair: pair for pair in full["pair"] if pair != ALL}
    if "en-math" in headings:
        headings["asymmetry"] = "en-math ÷ en-code"
    return _by_model_row(ours, headings, with_published)


def endings(summary: pd.DataFrame) -> pd.DataFrame:
    """Overlap after full replacement for each pair and ending, beside its controls."""
    rows = _overall(summary, method="full")
    names = {
        ("overlap", "same"): "patched, same concept",
        ("overlap", "other"): "patched, other concept",
        ("unpatched_overlap", "same"): "unpatched, source against target",
    }
    rows = rows.assign(
        column=[names.get(key) for key in zip(rows["metric"], rows["donor"], strict=True)]
    )
    rows = rows[rows["column"].notna() & (rows["pair"] != ALL)]
    return _spread(rows, ["model", "pair", "ending"], "column", with_interval(rows))


def causal(tables: Tables, *, with_published: bool) -> pd.DataFrame:
    """The paper's Table 5: subspace patching and ablation."""
    ours: dict[str, dict[str, object]] = {}
    sources = {
        "overlap": _overall(
            tables["patch_summary"], pair=ALL, donor="same", metric="overlap", ending="own"
        )
    }
    if "ablation_summary" in tables:
        sources["ablation"] = _overall(tables["ablation_summary"], metric="kl")
    for kind, table in sources.items():
        for model, rows in _by_model(table):
            ours.setdefault(model, {}).update(
                zip(rows["method"] + f"_{kind}", with_interval(rows), strict=True)
            )
    headings = {f"{name}_overlap": f"overlap: {name}" for name in ("fars", "pca", "full", "random")}
    return _by_model_row(
        ours,
        headings | {f"{name}_ablation": f"ablation KL: {name}" for name in ("fars", "form")},
        with_published,
    )


def methods(summary: pd.DataFrame, pair: str, metrics: tuple[str, ...]) -> pd.DataFrame:
    """A row for each patching method and donor, averaged over layers."""
    rows = _overall(summary, pair=pair, ending="own")
    rows = pd.concat([where(rows, metric=metric) for metric in metrics])
    rows = rows.sort_values(
        "method", key=lambda names: names.map(_METHOD_ORDER.index), kind="stable"
    )
    return _spread(rows, ["model", "method", "donor"], "metric", with_interval(rows))


def short_patching(summary: pd.DataFrame, pair: str) -> pd.DataFrame:
    return methods(summary, pair, ("overlap", "kl")).drop(columns="model")


def ablations(summary: pd.DataFrame) -> pd.DataFrame:
    rows = _overall(summary)
    return _spread(rows, ["model", "method"], "metric", with_interval(rows))


def domains(table: pd.DataFrame) -> pd.DataFrame:
    """The first pair, over all layers and at the layer where a FARS patch keeps the most."""
    parts = []
    for _, rows in _by_model(table):
        rows = where(rows, pair=rows["pair"].iloc[0])
        by_layer = where(rows, method="fars").groupby("layer")["value"].mean().drop(ALL)
        parts += [where(rows, layer=by_layer.idxmax()), _overall(rows)]
    rows = pd.concat(parts)
    return _spread(rows, ["model", "pair", "layer", "domain"], "method", with_interval(rows))


def alignment(table: pd.DataFrame) -> pd.DataFrame:
    labels = ["model", "other_model", "metric", "protocol", "features"]
    return table.assign(value=with_interval(table)).reindex(
        columns=[*labels, "value", "null", "ceiling"]
    )
