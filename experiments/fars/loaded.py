"""The whole study on a model that is already loaded."""

from os import PathLike
from pathlib import Path
from typing import Any

from experiments.fars.commands import run_study
from experiments.fars.geometry.analysis import check_analysis_size
from experiments.fars.model_stages import ModelStages
from experiments.fars.settings import make_settings
from experiments.fars.subject import LoadedSubject
from experiments.pages.console import Outcome
from experiments.run_folder.folder import RUNS, slug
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

    The options are the command's: `stimuli`, `pairs`, `layers`, `preset`, `protocol`, `seed`,
    `bos`, `chat_template` and `suffix`. The result has `.tables` and `.paths["report"]`.
    """
    settings = make_settings(**options)
    stages = ModelStages(LoadedSubject(model, tokenizer, name, settings), settings)
    check_analysis_size(stages.design, stages.values_a_row)
    return run_study(stages, Path(out or RUNS / slug(name)))
