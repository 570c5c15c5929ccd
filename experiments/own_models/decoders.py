"""One of our decoders under study, from its run folder. It is wrapped as any Flax module is."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from experiments.language_models.source import Fed
from experiments.own_models.wrapped import WrappedSource
from experiments.rasp.trained import settings_of, snapshot_at, token_names
from experiments.run_folder.folder import read_run
from jax_rasp.decoder.model import Decoder
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.wrapped import WrappedFlax
from llm_bridge.loading.vocabulary import Vocabulary
from llm_bridge.wrapped import plain_config
from stats.wrapped import Shape, Wrapped


class DecoderSource(WrappedSource):
    """Its control is its weights before training."""

    is_loaded = False

    def __init__(self, name: str, folder: Path) -> None:
        self._run = read_run(folder)
        self._settings, names = settings_of(self._run), token_names(self._run)
        self._decoder, items = self._settings.decoder, range(self._settings.decoder.vocab_size - 2)
        net = self._at_step(self._settings.steps)
        parts: dict[str, Any] = {
            "block": net.blocks,
            "attention": [block.attention_out for block in net.blocks],
            "mlp": [block.mlp_out for block in net.blocks],
        }
        named = {item: name for item, name in names.by_id.items() if name.split() == [name]}
        words = [*(named.get(item, str(item)) for item in items), "EOS", "BOS"]
        tokenizer = Vocabulary(words, {str(item): item for item in items})
        super().__init__(WrappedFlax(net, parts), tokenizer, name, self._settings.seed)
        self._shape = Shape(self._decoder.width, self._decoder.positions)
        self._witness = self._decoder, self._seed

    def _at_step(self, step: int) -> Decoder:
        return decoder_builder(self._decoder)(snapshot_at(self._run, self._settings, step).params)

    @cached_property
    def _control(self) -> Wrapped:
        return self._module.around(self._at_step(0))

    @cached_property
    def config(self) -> Any:
        positions, end = self._decoder.positions, self._decoder.vocab_size - 2
        return plain_config(
            self._decoder.depth, max_position_embeddings=positions, eos_token_id=end
        )

    @property
    def whereabouts(self) -> dict[str, str]:
        return {"folder": str(self._run.path.resolve())}

    def prove(self, texts: Iterable[Fed]) -> None:
        """Its structure is ours, and its limits are known. This only spares it needless padding."""
        self._shape = self._shape._replace(longest=max(len(text.ids) for text in texts))
