"""Tie a saved extraction to the token ids that it was made from."""

import hashlib
from pathlib import Path

import numpy as np

from experiments.fars.geometry.full_space import surface_features
from experiments.fars.stages import array_stages
from experiments.language_models.language_model import ModelSource
from experiments.run_folder.folder import RunFolder
from llm_bridge.loading.prompts import PromptFormat
from stats.errors import InputError
from stats.inputs import Ragged


def token_digest(prompts: Ragged) -> str:
    return hashlib.sha256(repr([list(ids) for ids in prompts]).encode()).hexdigest()


def _template_may_differ(run: RunFolder, source: ModelSource) -> bool:
    template = Path(source.name, "chat_template.jinja")
    extracted = (run.path / array_stages.ARRAYS["trained"]).stat().st_mtime
    is_edited = template.is_file() and template.stat().st_mtime > extracted
    return is_edited or "strftime_now" in str(source.tokenizer.chat_template)


def _seems_unchanged(
    run: RunFolder, prompts: Ragged, source: ModelSource, form: PromptFormat
) -> bool:
    """For an extraction that recorded no digest. Its table has each text's length and entropy."""
    features = surface_features(prompts)
    try:
        saved = run.table("stimuli")[features.columns].to_numpy(float)
        if form.chat_template and _template_may_differ(run, source):
            return False
    except (InputError, OSError, KeyError, ValueError):  # damaged, and so extracted again anyway
        return False
    return saved.shape == features.shape and np.allclose(saved, features, rtol=1e-4)


def token_inputs(
    run: RunFolder, prompts: Ragged, source: ModelSource, form: PromptFormat
) -> dict[str, str]:
    """What the tokens add to the key of the stage `extract`. They add nothing while the model's
    files imply them and the folder agrees, so that a folder without their digest stays reusable."""
    earlier, digest = run.finished.get("extract"), token_digest(prompts)
    if earlier is None:
        is_implied = not form.chat_template
    elif "tokens" in earlier["inputs"]:
        is_implied = False
    elif "tokens" in earlier["details"]:
        is_implied = earlier["details"]["tokens"] == digest
    else:
        is_implied = _seems_unchanged(run, prompts, source, form)
    return {} if is_implied else {"tokens": digest}
