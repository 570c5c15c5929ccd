"""The rows of the table `site_checks`, and how they name a site."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from experiments.method.checks import FEWEST_UNITS, Check, Evidence, check_table
from experiments.method.examples import TEST
from experiments.method.pairs import PairedExamples
from experiments.method.together import sites_in_words
from stats.edits import Site
from stats.inference import sign_flip_bound

BY_WORD = "words"  # the role of the checks that only a table of tagged words has
SIDE = "side"  # and of those that only a supplied direction has, beside a rival


def site_columns(site: Site) -> dict[str, object]:
    return {"part": site.part, "layer": site.layer, "head": site.head}


def site_name(row: pd.Series) -> str:
    """Such as "layer 8", "layers 2 to 5", or "head 8.6" for head 6 of layer 8."""
    if isinstance(joint := row.get("sites"), str) and joint:
        return sites_in_words(joint)
    layer = int(row["layer"])
    return f"layer {layer}" if pd.isna(row["head"]) else f"head {layer}.{int(row['head'])}"


def site_layers(row: pd.Series) -> list[int]:
    """Those of a verdict on blocks, attentions or MLPs. A joint one has several."""
    return [int(layer) for layer in row.get("sites", "").split()] or [int(row["layer"])]


def site_checks(
    role: str, checks: Sequence[Check], evidence: Evidence, site: Site, examples: PairedExamples
) -> pd.DataFrame:
    """The checks of one chosen site."""
    groups = len(set(examples.groups[examples.rows(TEST)]))
    table = check_table(checks, evidence, examples.seed)
    table["passed"] &= groups >= FEWEST_UNITS
    # A correction over hundreds of verdicts needs smaller p-values than the draws can give.
    leads = (
        evidence[check.measure].values - (evidence[check.rival].values if check.rival else 0)
        for check in checks
    )
    table["p"] = np.minimum(table["p"], list(map(sign_flip_bound, leads)))
    return table.assign(**site_columns(site), role=role, test_groups=groups)
