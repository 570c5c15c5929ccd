"""What a user asks of a FARS study. The shell and Python both come through `make_options`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from experiments.console import note
from experiments.fars.design import Design
from experiments.fars.published import MODELS
from experiments.fars.settings import Settings, make_settings
from experiments.resources.loading import DEFAULT_MODEL, Layers, Loading, with_revision
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.stimuli.reader import StimulusFile, read_stimulus_file
from llm_bridge.stimuli.table import TableSource
from llm_bridge.triform import build_triform
from stats.errors import InputError

_INSTANCES = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    models: Sequence[str]
    settings: Settings
    loading: Loading
    form: PromptFormat
    stimuli: TableSource | None
    columns: Mapping[str, str] | None
    encoding: str | None
    instances: int | None
    """Of each TriForm concept. None when there is a table of `stimuli` instead."""
    pairs: Sequence[str]
    """If there are none, the design's default."""
    layers: Layers | None


def _pair_names(pairs: str | Sequence[str] | None) -> list[str]:
    names = [pairs] if isinstance(pairs, str) else list(pairs or ())
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"A pair is a text such as 'en-math', and pairs cannot be {pairs!r}.")
    return names


def require_table(
    stimuli: TableSource | None, columns: Mapping[str, str] | None, encoding: str | None
) -> None:
    if stimuli is None and (columns or encoding is not None):
        raise InputError("--column and --encoding describe a table, so they need --stimuli.")


def make_options(
    *,
    models: Sequence[str] = (),
    revision: str | None = None,
    preset: str = "quick",
    protocol: str = "controlled",
    seed: int = 0,
    stimuli: TableSource | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    instances: int | None = None,
    pairs: str | Sequence[str] | None = None,
    layers: Layers | None = None,
    device: str = "auto",
    dtype: str = "auto",
    device_map: str | None = None,
    bos: str = "tokenizer",
    chat_template: bool = False,
    suffix: str = "",
) -> Options:
    """Refuses what is wrong whatever the model and the stimuli. docs/fars.md has each option."""
    if stimuli is not None and instances is not None:
        raise InputError("--instances sizes TriForm, so it cannot go with --stimuli.")
    require_table(stimuli, columns, encoding)
    if instances is not None and not isinstance(instances, Integral):
        raise InputError(f"instances is a whole number, not {instances!r}.")
    if stimuli is None:
        instances = _INSTANCES if instances is None else int(instances)
    is_paper = preset == "paper"
    return Options(
        models=with_revision(models or (list(MODELS) if is_paper else [DEFAULT_MODEL]), revision),
        settings=make_settings(preset, protocol, seed),
        loading=Loading(
            device=device,
            dtype=dtype,
            gpu_dtype="float16" if is_paper else "auto",
            device_map=device_map,
        ),
        form=PromptFormat(bos=bos, chat_template=chat_template, suffix=suffix),
        stimuli=stimuli,
        columns=columns,
        encoding=encoding,
        instances=instances,
        pairs=_pair_names(pairs),
        layers=layers,
    )


def read_with_notes(
    source: TableSource,
    columns: Mapping[str, str] | None,
    encoding: str | None,
    *,
    unique: bool = True,
) -> StimulusFile:
    file = read_stimulus_file(source, columns=columns, encoding=encoding, unique=unique)
    for message in file.notes:
        note(message)
    return file


def load_design(options: Options) -> Design:
    if options.stimuli is None:
        return Design.of(build_triform(options.instances or 0, options.settings.seed))
    file = read_with_notes(options.stimuli, options.columns, options.encoding)
    if empty := file.without_text:
        note(f"Leaving out {len(empty)} rows without a text, the first of them row {empty[0]}")
    return Design.of(file.stimuli)
