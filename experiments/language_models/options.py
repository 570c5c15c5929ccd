"""The options that `ask` and the FARS study share, from the shell and from Python alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from experiments.language_models.loading import Layers, Loading
from llm_bridge.loading.continuations import Joining
from llm_bridge.loading.prompts import PromptFormat
from stats.errors import require_choice, require_seed

PRESETS = ("quick", "paper", "smoke")


@dataclass(kw_only=True, eq=False)
class StudyOptions:
    """Each field is the flag of its name. Refuses what is wrong whatever the model and table."""

    preset: str = "quick"
    seed: int = 0
    layers: Layers | None = None
    columns: Mapping[str, str] | None = None
    encoding: str | None = None
    keep: str | Sequence[str] | None = None
    join: str = "auto"
    bos: str = "tokenizer"
    chat_template: bool = False
    suffix: str = ""
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    device_map: str | None = None

    def __post_init__(self) -> None:
        require_choice("preset", self.preset, PRESETS)
        self.seed = require_seed(self.seed)
        self.joining = Joining(self.join)
        self.form = PromptFormat(bos=self.bos, chat_template=self.chat_template, suffix=self.suffix)
        gpu_dtype = "float16" if self.preset == "paper" else "auto"
        self.loading = Loading(
            device=self.device, dtype=self.dtype, gpu_dtype=gpu_dtype, device_map=self.device_map
        )
