"""Means and concept-block intervals of the patching and ablation tables, and their evidence."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtr

from experiments.fars.claims import BEST_LAYER
from experiments.fars.settings import Settings
from experiments.method.checks import Evidence, Measure, single, unit_interval
from experiments.method.findings import Findings
from experiments.run_folder.files import where
from stats.inference import jackknife_values

ALL = "all"  # stands for a pair, form or layer in a row that averages over them

_PATCH_METRICS = ("overlap", "kl", "donor_shift", "unpatched_overlap", "change_norm")


def with_totals(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    for column in columns:
        table = pd.concat([table.astype({column: str}), table.assign(**{column: ALL})])
    return table


def concept_intervals(
    table: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str], settings: Settings
) -> pd.DataFrame:
    # Every concept weighs the same, whatever its number of rows.
    means = table.groupby([*keys, "concept"], sort=False)[list(metrics)].mean()

    def rows() -> Iterator[tuple]:
        for key, cell in means.groupby(level=list(keys), sort=False):
            for metric in metrics:
                interval = unit_interval(
                    cell[metric], resamples=settings.resamples, seed=settings.seed
                )
                yield *key, metric, interval.estimate, interval.low, interval.high

    return pd.DataFrame(rows(), columns=[*keys, "metric", "value", "low", "high"])


def _by_concept(table: pd.DataFrame, metric: str, **equal: object) -> np.ndarray:
    return where(table, **equal).groupby("concept", sort=False)[metric].mean().to_numpy()


def _asymmetry(table: pd.DataFrame, method: str = "full", donor: str = "same") -> np.ndarray | None:
    """Overlap by concept for en-math and en-code, if both were run."""
    rows = where(table, method=method, donor=donor)
    pairs = ["en-math", "en-code"]
    means = rows.pivot_table("overlap", "concept", "pair", sort=False).reindex(columns=pairs)
    return means.dropna().to_numpy().T if means.notna().all(axis=1).any() else None


def _ratio(overlaps: np.ndarray | None) -> Measure | None:
    if overlaps is None or np.count_nonzero(overlaps[1]) < 2:
        return None
    concepts = np.arange(overlaps.shape[1])
    values = jackknife_values(lambda kept: np.divide(*overlaps[:, kept].mean(axis=1)), concepts)
    return Measure(values, null=1.0)


def _patch_evidence(patching: pd.DataFrame, shared: pd.DataFrame | None) -> Evidence:
    def measure(metric: str, method: str, donor: str) -> Measure | None:
        values = _by_concept(patching, metric, method=method, donor=donor)
        return Measure(values, null=0.0) if len(values) else None

    paper = where(patching, donor="same").groupby("method")["overlap"].mean()
    unrelated = where(patching, donor="other").groupby("method")["overlap"].mean()
    unrelated = unrelated.reindex(paper.index)
    found = {
        "paper/fars_overlap": single(paper["fars"], null=unrelated["fars"]),
        "paper/over_pca": single(
            paper["fars"] - paper["pca"], null=unrelated["fars"] - unrelated["pca"]
        ),
        "strict_overlap": measure("overlap", "fars_strict", "same"),
        "strict_overlap_other": measure("overlap", "fars_strict", "other"),
        "whole_overlap": measure("overlap", "full_strict", "same"),
        "whole_overlap_other": measure("overlap", "full_strict", "other"),
        "donor_shift": measure("donor_shift", "fars_strict", "other"),
        "donor_shift_equal_norm": measure("donor_shift", "equal_norm", "other"),
    }
    if found["donor_shift"]:
        shifted = where(patching, method="fars_strict", donor="other")
        best = shifted.groupby("layer")["donor_shift"].mean().idxmax()
        for name, method in (("", "fars_strict"), ("_equal_norm", "equal_norm")):
            values = _by_concept(patching, "donor_shift", method=method, donor="other", layer=best)
            found[f"{BEST_LAYER}donor_shift{name}"] = Measure(values, null=0.0)
    if ratio := _ratio(_asymmetry(patching)):
        mismatched = _ratio(_asymmetry(patching, donor="other"))
        found["paper/asymmetry"] = single(
            ratio.estimate, mismatched.estimate if mismatched else np.nan
        )
    fars = measure("overlap", "fars_held_out", "same")
    pca = measure("overlap", "pca_held_out", "same")
    if fars and pca:
        found["over_pca"] = Measure(fars.values - pca.values, null=0.0)
    if shared is not None and found["strict_overlap"]:
        found["asymmetry"] = _ratio(_asymmetry(shared))
        for donor in ("same", "other"):
            overlaps = _asymmetry(shared, "full_strict", donor)
            if overlaps is not None:
                found[f"asymmetry_gap_{donor}"] = Measure(overlaps[0] - overlaps[1])
    return {name: value for name, value in found.items() if value is not None}


def _ablation_evidence(ablation: pd.DataFrame) -> Evidence:
    evidence = {"paper/fars_ablation": single(where(ablation, method="fars")["kl"].mean())}
    draws = where(ablation, method="equal_variance").groupby("draw")["kl"].mean()
    if len(draws) > 1:
        values = _by_concept(ablation, "kl", method="fars_held_out")
        # Resampling concepts cannot tell whether FARS is just one more draw; this test can.
        spread = draws.std() * np.sqrt(1 + 1 / len(draws))
        p = stdtr(len(draws) - 1, (draws.mean() - values.mean()) / max(spread, 1e-300))
        evidence["ablation"] = Measure(values, p=p)
        evidence["ablation_random"] = Measure(_by_concept(ablation, "kl", method="equal_variance"))
    return evidence


def effect_evidence(tables: Mapping[str, pd.DataFrame]) -> Evidence:
    """`tables` may hold `patching`, `patching_shared_ending` and `ablation`."""
    evidence = _ablation_evidence(tables["ablation"]) if "ablation" in tables else {}
    if "patching" in tables:
        # The claims are about crossing forms, so a form patched into itself is no evidence.
        crossing = tables["patching"].query("source != target")
        if len(crossing):
            evidence |= _patch_evidence(crossing, tables.get("patching_shared_ending"))
    return evidence


def summarise_effects(tables: Mapping[str, pd.DataFrame], settings: Settings) -> Findings:
    """The summary tables and the evidence, from the tables that `effect_evidence` takes."""
    findings = Findings(evidence=effect_evidence(tables))
    keys = ["pair", "layer", "method", "donor"]
    for ending, name in (("own", "patching"), ("shared", "patching_shared_ending")):
        if name in tables:
            totals = with_totals(tables[name][[*keys, "concept", *_PATCH_METRICS]], "pair", "layer")
            summary = concept_intervals(totals, keys, _PATCH_METRICS, settings).assign(
                ending=ending
            )
            findings.add(Findings({"patch_summary": summary}))
    if "patching" in tables and (tables["patching"]["domain"] != "").all():
        paper = where(tables["patching"], donor="same")
        paper = with_totals(paper[paper["method"].isin(["fars", "full"])], "layer")
        keys = ["pair", "layer", "method", "domain"]
        findings.tables["patch_domains"] = concept_intervals(paper, keys, ["overlap"], settings)
    if "ablation" in tables:
        totals = with_totals(tables["ablation"], "layer")
        metrics = ["kl", "change_norm"]
        findings.tables["ablation_summary"] = concept_intervals(
            totals, ["layer", "method"], metrics, settings
        )
    return findings
