"""What a user asks of a FARS study. The shell and Python both come through `make_options`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from experiments.console import note
from experiments.fars.built_in import BuiltIn, built_in_set
from experiments.fars.design import Design
from experiments.fars.published import MODELS
from experiments.fars.settings import Settings, make_settings
from experiments.language_models.loading import DEFAULT_MODEL, Layers, Loading, with_revision
from llm_bridge.loading.continuations import Joining
from llm_bridge.loading.prompts import PromptFormat
from llm_bridge.stimuli.reader import StimulusFile, read_stimulus_file
from llm_bridge.stimuli.table import TableSource
from stats.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    models: Sequence[str]
    settings: Settings
    loading: Loading
    form: PromptFormat
    stimuli: TableSource | None
    """As the user gave it: a table, or the name of a built-in set."""
    built_in: BuiltIn | None
    columns: Mapping[str, str] | None
    encoding: str | None
    keep: str | Sequence[str] | None
    joining: Joining
    instances: int | None
    """Of each concept of the built-in set. None when there is a table instead."""
    pairs: Sequence[str]
    """If there are none, the design's default."""
    layers: Layers | None


def _pair_names(pairs: str | Sequence[str] | None) -> list[str]:
    names = [pairs] if isinstance(pairs, str) else list(pairs or ())
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"A pair is a text such as 'en-math', and pairs cannot be {pairs!r}.")
    return names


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
    keep: str | Sequence[str] | None = None,
    join: str = "auto",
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
    """Refuses what is wrong whatever the model and the stimuli."""
    built_in = built_in_set(stimuli)
    if not built_in and instances is not None:
        raise InputError("--instances sizes a built-in set, so it cannot go with --stimuli FILE.")
    if built_in and (columns or keep or encoding is not None):
        raise InputError(
            "--keep, --column and --encoding describe a table, so they need --stimuli FILE."
        )
    if instances is not None and not isinstance(instances, Integral):
        raise InputError(f"instances is a whole number, not {instances!r}.")
    if built_in:
        instances = built_in.instances if instances is None else int(instances)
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
        built_in=built_in,
        columns=columns,
        encoding=encoding,
        keep=keep,
        joining=Joining(join),
        instances=instances,
        pairs=_pair_names(pairs),
        layers=layers,
    )


def read_with_notes(options: Options, *, unique: bool = True) -> StimulusFile:
    """The user's own table."""
    assert options.stimuli is not None
    file = read_stimulus_file(
        options.stimuli,
        columns=options.columns,
        encoding=options.encoding,
        keep=options.keep,
        unique=unique,
    )
    for message in file.notes:
        note(message)
    return file


def load_design(options: Options) -> Design:
    if options.built_in:
        return options.built_in.build(options.instances or 0, options.settings.seed)
    file = read_with_notes(options)
    if empty := file.without_text:
        note(f"Leaving out {len(empty)} rows without a text, the first of them row {empty[0]}")
    return Design.of(file.stimuli, file.answers)
