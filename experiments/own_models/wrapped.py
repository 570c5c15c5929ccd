"""A user's own module under study. All that is known of it comes from trying it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from experiments.language_models.source import Fed, Source
from experiments.method.model import Model
from experiments.run_folder.files import digest
from llm_bridge.forward.proofs.stream import prove_stream
from llm_bridge.loading.models import Tokenizer
from llm_bridge.loading.vocabulary import Vocabulary
from llm_bridge.wrapped import plain_config
from stats.edits import Edit, Site
from stats.errors import InputError
from stats.inputs import Inputs, Ragged
from stats.wrapped import Shape, Wrapped

_SPREAD = 0.02  # of the first weights of GPT-2, and of most families since
_POSITIVE_IN_A_GAIN = 0.75
_WITNESSES = 16


def fresh_weights(
    rng: np.random.Generator, trained: Float[np.ndarray, "*shape"]
) -> Float[np.ndarray, "*shape"]:
    """A module need not say how it was initialised. A matrix is drawn anew. A vector is a norm's
    gain, which starts at 1, if it is mostly positive, and otherwise a bias, which starts at 0."""
    if trained.squeeze().ndim > 1:
        return _SPREAD * rng.standard_normal(trained.shape, np.float32)
    return np.full(trained.shape, (trained > 0).mean() > _POSITIVE_IN_A_GAIN, np.float32)


def _weights_digest(module: Wrapped) -> str:
    found = hashlib.sha256()
    for weights in module.weights():
        found.update(weights.data)
    return found.hexdigest()


@contextmanager
def _explained(failure: str, advice: str = "") -> Iterator[None]:
    """A user's code can fail with any exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) and not advice:
            raise
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        cause = kind + str(error).strip().partition("\n")[0]
        raise InputError(f"{failure} {cause.rstrip('.')}. {advice}".strip()) from error


class WrappedSource(Source):
    """The module stays where it is, beside its untrained control."""

    is_loaded = True

    def __init__(self, module: Wrapped, tokenizer: Any, name: str, seed: int) -> None:
        self._module, self._tokenizer, self.name, self._seed = module, tokenizer, name, seed
        device, self.dtype = module.placement
        self.device = torch.device({"gpu": "cuda", "tpu": "xla"}.get(device, device))
        self._shape: Shape
        self._witness: object = None
        """Of what the weights do not show, such as the module's code."""

    @cached_property
    def config(self) -> Any:
        return plain_config(self._module.depth)

    @property
    def width(self) -> int:
        return self._shape.width

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, list | tuple):
            return Vocabulary(self._tokenizer)
        if not hasattr(self._tokenizer, "is_fast"):
            raise InputError(
                "Give a wrapped model a Hugging Face tokenizer, or the list of its words, and not "
                f"{self._tokenizer!r:.60}."
            )
        return self._tokenizer

    @cached_property
    def version(self) -> str:
        module, words = self._module, sorted(self.tokenizer.get_vocab().items())
        weights = [_weights_digest(each) for each in (module, module.untrained) if each]
        return digest(weights, module.paths, words, self._witness)

    def sites(self, part: str, layers: Sequence[int]) -> list[Site]:
        self._module.require_site(Site(0, part, 0 if part == "head" else None))
        return [Site(layer, part) for layer in layers]

    def _require_runs(self, text: Fed, length: int) -> None:
        ids = text.ids
        failure = (
            f"{self.name} cannot run row {text.row}, which has {len(ids)} tokens with ids up to "
            f"{max(ids)}."
        )
        with _explained(failure):
            self._module.require_runs(np.array([ids + ids[-1:] * (length - len(ids))]))

    def prove(self, texts: Iterable[Fed]) -> None:
        texts = list(texts)
        longest = max(texts, key=lambda text: len(text.ids))
        highest = max(texts, key=lambda text: max(text.ids))
        shortest = min(texts, key=lambda text: len(text.prompt))._replace(written=())
        ids, tokens = longest.ids, sorted({at for text in texts for at in text.ids})
        for text, length in ((longest, len(ids)), (highest, len(ids)), (shortest, 0)):
            self._require_runs(text, length)
        other = [tokens[-1] if token != tokens[-1] else tokens[0] for token in ids]
        trial = partial(prove_stream, text=ids, other=other, shortest=len(shortest.prompt))
        with _explained(f"{self.name} cannot run a batch of texts under hooks."):
            self._shape, logits = trial(self._module)
        self._witness = logits[:_WITNESSES].astype(np.float16).tolist()
        for text in texts:
            if max(text.written, default=0) >= len(logits):
                raise InputError(
                    f"The answer or foil of row {text.row} has the token id {max(text.written)}, "
                    f"and {self.name} gives only {len(logits)} logits."
                )
        advice = "Give subspan.wrap a model that is built anew, as untrained=."
        with _explained(f"The untrained control of {self.name} will not do.", advice):
            if _weights_digest(self._control) == _weights_digest(self._module):
                raise InputError("It has the same weights.")
            if trial(self._control)[0] != self._shape:
                raise InputError("It has another shape.")

    @cached_property
    def _control(self) -> Wrapped:
        draw = partial(fresh_weights, np.random.default_rng(self._seed))
        return self._module.untrained or self._module.redrawn(draw)

    @cached_property
    def _trained(self) -> Model:
        return self._module.model(self._shape)

    def trained(self) -> Model:
        return self._trained

    def untrained(self) -> Model:
        return self._control.model(self._shape)

    def bytes_on_host(self) -> int:
        return 0  # both models are there already

    def generate(
        self, prompts: Ragged, edit: Edit, *, new_tokens: int, temperature: float, seed: int
    ) -> list[list[int]]:
        if temperature:
            raise InputError(f"{self.name} is only decoded greedily. Leave out --temperature.")
        written: list[list[int]] = [[] for _ in prompts]
        end = getattr(self.config, "eos_token_id", None)
        for _ in range(new_tokens):
            if not (rows := [row for row, ids in enumerate(written) if ids[-1:] != [end]]):
                break
            texts = [[*prompts[row], *written[row]] for row in rows]
            inputs = Inputs.at_last_tokens(texts).with_an_answer().marked_everywhere()
            for row, token in zip(
                rows, self._trained.run(inputs, [edit]).likeliest[0], strict=True
            ):
                written[row].append(int(token))
        return written
