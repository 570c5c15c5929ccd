"""Bring what an earlier release wrote up to date as it is read. No other code knows of formats.

Only the manifest is changed, in memory. It is saved when a command next writes to the folder.
"""

from math import nan
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.run_folder.edited_table import Columns, columns_of, read_edited_table
from experiments.run_folder.files import digest, is_number, label_columns, read_table
from stats.errors import InputError

# Format 1 left these out of a stage's settings while they had these values.
_UNLISTED: dict[tuple[str, str], dict[str, Any]] = {
    ("task", "train"): {
        "muon": 0.0,
        "position_decay": 0.0,
        "position_gaps": 0.0,
        "fixed_tokens": False,
        "spread_tokens": False,
        "matching_head": False,
        "length_scaling": False,
        "stick_breaking": False,
        "full_precision": False,
        "position_encoding": "learned",
        "keep_every": 0,
    },
    ("model", "bases"): {"constant_layers": []},
    ("model", "analyze"): {"constant_layers": []},
    ("ask", "format"): {"join": "auto", "overruled": []},
}
_PROMPT_FORMAT = {"bos": "tokenizer", "chat_template": False, "suffix": "", "instances": None}
# The columns that tables gained, with what they hold in an earlier one. Each table is known by its
# name, and by a column that it has always had.
_GAINED: dict[tuple[str, str], dict[str, Any]] = {
    ("verdicts", "position"): {"effect": nan, "origin": ""},
    ("verdicts", "verdict"): {"cause": nan},
    ("verdicts", "interchange"): {"interchange_cause": nan},
    ("behaviour", "accuracy"): {"failed_label": "", "top_1": nan, "probability": nan},
    ("behaviour", "logit_difference"): {"probability_difference": nan},
    ("transfer", "fitted_on"): {"chosen": True, "verdict": ""},
    ("appearance", "measure"): {"estimated": False},
    ("probes", "condition"): {"positions": "output", "grid_edge": ""},
    ("interchange", "condition"): {"single_accuracy": nan},
    ("erasure_checks", "variable"): {"read_out": False},
    ("interchange_checks", "rival"): {"read_out": False},
    ("claims", "claim"): {"layers": ""},
    ("checks", "claim"): {"rival": ""},
}
_GATHERING = ("tasks", "comparison", "ask comparison", "sweep")
_VERDICTS = {"tables/verdicts.csv", "tables/claims.csv", "tables/appearance.csv"}


def _migrate_extraction(record: dict[str, Any], stimuli: Path) -> None:
    settings, inputs = record["settings"], record["inputs"]
    record["settings"] = settings | _PROMPT_FORMAT | settings
    record["witness"] = inputs.pop("tokens", record.get("details", {}).pop("tokens", ""))
    if settings.get("chat_template") and not record["witness"]:
        return  # a template can give other tokens of the same counts, such as today's date
    try:
        table = read_table(stimuli)
        distinct = (table["tokens"] * table["type_token_ratio"]).round().astype(int)
        inputs["tokens"] = digest(table["tokens"].tolist(), distinct.tolist())
    except (InputError, OSError, KeyError, TypeError, ValueError):
        pass  # unfinished or damaged, and so extracted again


def _guess_columns(path: Path) -> Columns:
    """Of a table that may have been edited already. A column that mixes numbers and words has
    gone wrong, and is taken for one of numbers. Reading it then names the cell."""
    try:
        table = read_edited_table(path, {}, 1)
    except (InputError, OSError):
        return {}
    columns, labels = columns_of(table), label_columns(table.columns)
    for name, values in table.select_dtypes(exclude=["number", "bool"]).items():
        cells = values.dropna().astype(str).str.replace("[,%]", "", regex=True)
        is_mixed = name in labels or cells.eq("all").any()  # `all` marks a mean over layers
        if not is_mixed and 3 * sum(map(is_number, cells)) > len(cells):
            columns[name] = "number?"
    return columns


def from_format_1(manifest: dict[str, Any], folder: Path) -> None:
    kind, hashes = manifest["kind"], manifest["hashes"]
    for name, record in manifest["stages"].items():
        record.setdefault("revision", 0)
        record.setdefault("witness", "")
        record["settings"] |= _UNLISTED.get((kind, name), {}) | record["settings"]
        if name == "prompt" and record["settings"]["dtype"] == "float32":
            record["revision"] = 1  # which changed only the logits of other dtypes
        if name == "extract" and "model" in record["inputs"]:
            _migrate_extraction(record, folder / "tables/stimuli.csv")
        if record["state"] == "done":
            hashes |= {file: known for file, known in record["outputs"].items() if known}
    # The first release kept no columns, and no hashes of derived files. Those stay unknown, so
    # such a file is checked when it is read, and kept when it is replaced.
    for file in {*hashes, *manifest["derived"]} - set(manifest["columns"]):
        if file.endswith(".csv"):
            manifest["columns"][file] = _guess_columns(folder / file)
    if kind in _GATHERING and not manifest["gathered"] and _VERDICTS & set(manifest["derived"]):
        manifest["gathered"] = [["task", "probe", 0]]  # not recorded, so take it to be outdated
    # Format 1 cleared this to have the report drawn again, though the tables still held.
    keys = [record["key"] for record in manifest["stages"].values()] if manifest["derived"] else []
    manifest.update(format_version=2, derived_from=manifest["derived_from"] or keys)


def with_todays_columns(name: str, table: pd.DataFrame, *, is_edited: bool) -> pd.DataFrame:
    """Add the columns that a table gained after it was written."""
    # Edited labels may sort in another order than those that the arrays were numbered by.
    if name == "examples" and "label" in table and "label_code" not in table and not is_edited:
        return table.assign(label_code=pd.factorize(table["label"], sort=True)[0])
    if name == "interchange" and "best" not in table:  # only a learned subspace was a candidate
        table = table.assign(best=table["chosen"] & table["condition"].eq("learned"))
    if name == "claims" and {"value", "verdict"} <= set(table) and "cause" not in table:
        # Only too few concepts leave a claim with a value and no verdict.
        is_too_few = table["value"].notna() & table["verdict"].eq("not tested")
        table = table.assign(cause=is_too_few.map({True: "too_few", False: ""}))
    for (known, mark), gained in _GAINED.items():
        if known == name and mark in table:
            table = table.assign(**{key: gained[key] for key in gained if key not in table})
    return table
