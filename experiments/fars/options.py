"""What a user asks of a FARS study. The shell and Python both come through `Options`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from experiments.console import note
from experiments.fars.built_in import built_in_set
from experiments.fars.design import Design
from experiments.fars.published import MODELS
from experiments.fars.settings import make_settings
from experiments.language_models.loading import DEFAULT_MODEL, with_revision
from experiments.language_models.options import StudyOptions
from llm_bridge.stimuli.reader import StimulusFile, read_stimulus_file
from llm_bridge.stimuli.table import TableSource
from stats.errors import InputError


@dataclass(kw_only=True, eq=False)
class Options(StudyOptions):
    models: Sequence[str] = ()
    protocol: str = "controlled"
    stimuli: TableSource | None = None
    """A table, or the name of a built-in set."""
    instances: int | None = None
    """Of each concept of the built-in set. None when there is a table instead."""
    pairs: Sequence[str] = ()
    """If there are none, the design's default."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = make_settings(self.preset, self.protocol, self.seed)
        usual = list(MODELS) if self.preset == "paper" else [DEFAULT_MODEL]
        self.model_names = with_revision(self.models or usual, self.revision)
        self.pairs = [self.pairs] if isinstance(self.pairs, str) else list(self.pairs)
        if not all(isinstance(pair, str) for pair in self.pairs):
            raise InputError(
                f"A pair is a text such as 'en-math', and pairs cannot be {self.pairs!r}."
            )
        self.built_in = built_in_set(self.stimuli)
        if not self.built_in and self.instances is not None:
            raise InputError(
                "--instances sizes a built-in set, so it cannot go with --stimuli FILE."
            )
        if self.built_in and (self.columns or self.keep or self.encoding is not None):
            raise InputError(
                "--keep, --column and --encoding describe a table, so they need --stimuli FILE."
            )
        if self.instances is not None and not isinstance(self.instances, Integral):
            raise InputError(f"instances is a whole number, not {self.instances!r}.")
        if self.built_in:
            usual_count = self.built_in.instances
            self.instances = usual_count if self.instances is None else int(self.instances)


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
        return options.built_in.build(options.instances or 0, options.seed)
    file = read_with_notes(options)
    if empty := file.without_text:
        note(f"Leaving out {len(empty)} rows without a text, the first of them row {empty[0]}")
    return Design.of(file.stimuli, file.answers)
