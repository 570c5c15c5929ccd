"""`ask`, for the shell and for Python: every check first, and then the study."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from experiments.pages.report import draw_report
from experiments.resources.language_model import Loaded, ModelSource
from experiments.resources.loading import DEFAULT_MODEL, Layers, Loading, with_revision
from experiments.result import Result, result_of
from experiments.run_folder.folder import RUNS, RunFolder, open_run, slug
from experiments.table.derived import derive_tables
from experiments.table.question import make_question, read_study_table
from experiments.table.report.sections import PRESENTATION
from experiments.table.stages import REVISION, AskStages
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import choose_devices, using
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.stimuli.table import TableSource, column_name, path_of
from stats.edits import PARTS
from stats.errors import InputError, require_choice, require_seed

PRESETS = ("quick", "paper", "smoke")


def _listed(given: str | Sequence[str] | None) -> list[str]:
    """Names from a list, a comma list, or a list of comma lists."""
    texts = [given] if isinstance(given, str) else given or []
    names = [column_name(name) for text in texts for name in str(text).split(",")]
    return list(dict.fromkeys(filter(None, names)))


def _model(model: Any, tokenizer: Any, revision: str | None, name: str | None) -> str | Loaded:
    if isinstance(model, str | PathLike):
        if tokenizer is not None:
            raise InputError("A model that is given by name brings its tokenizer. Leave that out.")
        return with_revision([str(model)], revision)[0]
    if tokenizer is None or not hasattr(model, "config"):
        raise InputError("Give a model's name, or a loaded Hugging Face model and its tokenizer.")
    return Loaded(model, tokenizer, name or model.config.name_or_path or "model")


def ensure_report(run: RunFolder) -> Path:
    # Checks that earlier rules made cannot be judged again, so `steer` keeps what they gave.
    is_current = run.finished["examples"].get("revision") == REVISION
    kept = {} if is_current else run.derived_tables()

    def make() -> None:
        for name, table in kept.items():
            run.write_table(name, table, derived=True)
        if is_current:
            derive_tables(run)
        draw_report(run, PRESENTATION)

    return run.ensure_derived(make)


def ask(
    table: TableSource,
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    at: str | Sequence[str] | None = None,
    parts: str | Sequence[str] = "block",
    layers: Layers | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    match: str | None = None,
    across: str | None = None,
    out: str | PathLike[str] | None = None,
    name: str | None = None,
    preset: str = "quick",
    seed: int = 0,
    bos: str = "tokenizer",
    chat_template: bool = False,
    suffix: str = "",
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    device_map: str | None = None,
) -> Result:
    """Does the model hold the table's label in a linear subspace, and does it use it?

    `table` is a path, a DataFrame or a list of dictionaries. `model` is a hub name, a folder, or a
    loaded model, which comes with its `tokenizer`, is called `name`, and is left as it came. The
    other arguments are the options of `subspan ask`, which docs/ask.md describes. The same call
    again reuses what is finished.
    """
    require_choice("preset", preset, PRESETS)
    chosen_parts, positions, seed = _listed(parts) or ["block"], _listed(at), require_seed(seed)
    for part in chosen_parts:
        require_choice("part", part, PARTS)
    form = PromptFormat(bos=bos, chat_template=chat_template, suffix=suffix)
    gpu_dtype = "float16" if preset == "paper" else "auto"
    loading = Loading(device=device, dtype=dtype, gpu_dtype=gpu_dtype, device_map=device_map)
    named = _model(model, tokenizer, revision, name)
    studied = read_study_table(table, columns, positions, match, seed, encoding, across)
    source = ModelSource(named, loading, seed, encoders=True)
    question = make_question(studied, source, form, chosen_parts, layers, smoke=preset == "smoke")

    path = path_of(table)
    folder = RUNS / slug(f"{path.stem if path else 'table'}-{Path(source.name).resolve().name}")
    keep_compiled()
    # The probes are small, and the model may need all of a GPU.
    with open_run(Path(out or folder), "ask") as run, using(choose_devices("cpu")):
        run.describe({"input": path.name if path else "a table in memory", "preset": preset})
        AskStages(run, question, source).run_all()
        ensure_report(run)
        return result_of(run)
