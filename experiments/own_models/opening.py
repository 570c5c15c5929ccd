"""The model that a name leads to: one of our decoders, or else one of Hugging Face."""

from pathlib import Path

from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.language_models.source import Source
from experiments.run_folder.folder import RunFolder
from experiments.run_folder.manifest import MANIFEST
from stats.errors import InputError


def require_plain_loading(name: str, loading: Loading) -> None:
    if (loading.device, loading.dtype, loading.device_map) != ("auto", "auto", None):
        raise InputError(f"{name} runs as it is. Leave out --device, --dtype and --device-map.")


def open_source(
    name: str, loading: Loading, seed: int, *, encoders: bool, folder: str | None = None
) -> Source:
    """`folder` is where the model lies, if its name does not lead there from here."""
    place = Path(folder or name)
    if (place / MANIFEST).is_file() and not (place / "config.json").exists():
        from experiments.own_models.decoders import DecoderSource  # it imports Flax
        from jax_rasp.runtime.compiling import keep_compiled

        keep_compiled()
        require_plain_loading(name, loading)
        return DecoderSource(name, place)
    return ModelSource(name, loading, seed, encoders=encoders, folder=folder)


def source_of_stage(
    run: RunFolder, stage: str, loading: Loading, other: str | None, *, encoders: bool = False
) -> Source:
    """The very model that a finished stage ran, unless an `other` one is named."""
    record = run.finished[stage]
    name, folder = other or record["settings"]["model"], record["details"].get("folder")
    places = [None] if other or not folder else [at for at in (folder, name) if Path(at).is_dir()]
    for place in places:
        source = open_source(name, loading, record["seed"], encoders=encoders, folder=place)
        if other or source.version == record["inputs"]["model"]:
            source.adopt_dtype(run, stage)
            return source
    if not places:
        raise InputError(f"The model of {run.path} was in {folder}. Name its folder with --model.")
    raise InputError(
        f"{name} has changed since {run.path} was made, or an earlier release made that. Run its "
        "command again."
    )
