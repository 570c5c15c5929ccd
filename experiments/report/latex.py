"""A report's tables as LaTeX, ready for `\\input` in a document that loads booktabs."""

from collections.abc import Iterable

import pandas as pd

from experiments.console import as_text
from experiments.run_folder.files import write_text
from experiments.run_folder.folder import RunFolder, slug

# What pdfLaTeX lacks, or prints as another sign in its default font encoding.
_SIGNS = str.maketrans(
    {
        "−": "$-$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)
_LONGEST_NAME = 60


def _cell(escaped: str) -> str:
    # After the \\ that ends a row, LaTeX would read a bare [ or * as part of that command.
    guard = "{}" if escaped.startswith(("[", "*")) else ""
    return guard + escaped.translate(_SIGNS)


def as_latex(table: pd.DataFrame) -> str:
    """A `tabular` with the cells that the report shows."""
    text = as_text(table).reset_index(drop=True).rename(columns=str)
    style = text.style.hide().format(_cell, escape="latex")
    return style.format_index(_cell, axis="columns", escape="latex").to_latex(hrules=True)


def write_latex(run: RunFolder, titled: Iterable[tuple[str, pd.DataFrame]]) -> None:
    files: dict[str, str] = {}
    for title, table in titled:
        name = slug(title.lower().replace("'", ""))[:_LONGEST_NAME].replace("--", "-")
        if f"tables/latex/{name}.tex" in files:
            name += f"-{len(files)}"
        files[f"tables/latex/{name}.tex"] = as_latex(table)
    run.make_way(list(files))
    for file, text in files.items():
        write_text(run.path / file, text)
    run.record_derived(list(files))
