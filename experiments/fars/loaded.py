"""The whole study on a model that is already loaded."""

from os import PathLike
from pathlib import Path
from typing import Any

from experiments.console import Outcome
from experiments.fars.commands import default_folder, run_study
from experiments.fars.geometry.analysis import check_analysis_size
from experiments.fars.options import Options, load_design
from experiments.fars.stages.model_stages import ModelStages
from experiments.language_models.language_model import Loaded
from experiments.run_folder.folder import slug
from llm_bridge.loading.models import Model, Tokenizer

__all__ = ["study_model"]


def study_model(
    model: Model,
    tokenizer: Tokenizer,
    *,
    name: str = "model",
    out: str | PathLike[str] | None = None,
    **options: Any,
) -> Outcome:
    """`llm-study` on a loaded model, PEFT-wrapped or not, which is left as it came.

    `options` are the command's, and None stands for an option's default. `stimuli` may also be a
    DataFrame or a list of rows, `pairs` is `--pair`, and `columns` is `--column` as a dictionary.
    The model is already loaded, so `revision`, `device` and `dtype` change nothing. The result has
    `.tables` and `.paths["report"]`.
    """
    given = {option: value for option, value in options.items() if value is not None}
    checked = Options(models=(), **given)
    stages = ModelStages(Loaded(model, tokenizer, name), checked, load_design(checked))
    check_analysis_size(stages.design, stages.values_a_row)
    return run_study(stages, Path(out or default_folder(slug(name), checked)))
