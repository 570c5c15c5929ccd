"""The whole study on a model that is already loaded."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from experiments.console import Outcome
from experiments.fars.commands import default_folder, run_study
from experiments.fars.geometry.analysis import check_analysis_size
from experiments.fars.options import load_design, make_options
from experiments.fars.stages.model_stages import ModelStages
from experiments.language_models.language_model import Loaded
from experiments.language_models.loading import Layers
from experiments.run_folder.folder import slug
from llm_bridge.loading.models import Model, Tokenizer
from llm_bridge.stimuli.table import TableSource

__all__ = ["study_model"]


def study_model(
    model: Model,
    tokenizer: Tokenizer,
    *,
    name: str = "model",
    out: str | PathLike[str] | None = None,
    stimuli: TableSource | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    keep: str | Sequence[str] | None = None,
    join: str | None = None,
    instances: int | None = None,
    pairs: str | Sequence[str] | None = None,
    layers: Layers | None = None,
    preset: str = "quick",
    protocol: str | None = None,
    seed: int | None = None,
    bos: str | None = None,
    chat_template: bool | None = None,
    suffix: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    device_map: str | None = None,
) -> Outcome:
    """`llm-study` on a loaded model, PEFT-wrapped or not, which is left as it came.

    The options are the command's, and None stands for an option's default. `stimuli` may also be
    a DataFrame or a list of rows, and `columns` is `--column` as a dictionary. The model is already
    loaded, so `revision`, `device` and `dtype` change nothing. The result has `.tables` and
    `.paths["report"]`.
    """
    options = make_options(
        revision=revision,
        preset=preset,
        protocol="controlled" if protocol is None else protocol,
        seed=0 if seed is None else seed,
        stimuli=stimuli,
        columns=columns,
        encoding=encoding,
        keep=keep,
        join=join or "auto",
        instances=instances,
        pairs=pairs,
        layers=layers,
        device=device or "auto",
        dtype=dtype or "auto",
        device_map=device_map,
        bos="tokenizer" if bos is None else bos,
        chat_template=bool(chat_template),
        suffix=suffix or "",
    )
    stages = ModelStages(Loaded(model, tokenizer, name), options, load_design(options))
    check_analysis_size(stages.design, stages.values_a_row)
    return run_study(stages, Path(out or default_folder(slug(name), options)))
