"""What is benchmarked: language models, with random weights where nothing may be downloaded, and
tables of any size about a subject's number or an indirect object. Their words are model-written.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import AutoConfig, PreTrainedTokenizerFast

from experiments.ask.method.choices import Choices
from experiments.ask.method.targets import Place
from experiments.language_models.loading import DEFAULT_MODEL
from experiments.language_models.memory import require_memory
from experiments.method.examples import Rows
from experiments.method.model import BySite
from experiments.tools.bench.benchmark import Setup, product_rate
from llm_bridge.forward.state import input_device
from llm_bridge.loading import models
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import Site
from stats.inputs import Inputs

PYTHIA = "EleutherAI/pythia-70m"

_VOCAB = 600
_TINY = {"vocab_size": _VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_SUBJECTS = """
    key book car door table girl boy dog cat house road player doctor teacher student farmer bird
    horse chair window picture letter paper machine engine ship train truck stone tree flower
    bottle plate ball coin song game rule file page writer driver worker officer artist singer
    lawyer soldier
"""
_PLACES = """
    wall river gate bridge garden kitchen station market school church office hill lake park
    street tower bank beach forest field store hotel castle camp yard hall shop farm village city
    island valley fence desk bed floor roof pool stage museum
"""
_PREPOSITIONS = ("near", "by", "behind", "beside", "under", "outside")
_NAMES = "Mary John Anna Paul Sarah David Laura Tom Kate James Alice Mark"

Loaded = tuple[models.Model, models.Tokenizer]


def agreement_table(texts: int, seed: int) -> pd.DataFrame:
    """Pairs of five words each, as in "The key near the wall". A group is a subject."""
    frames = list(product(_SUBJECTS.split(), _PREPOSITIONS, _PLACES.split()))
    rows = []
    for pair in np.random.default_rng(seed).permutation(len(frames))[: texts // 2]:
        subject, preposition, place = frames[pair]
        for label, noun, answer, foil in (
            ("singular", subject, "is", "are"),
            ("plural", f"{subject}s", "are", "is"),
        ):
            text = f"The {noun} {preposition} the {place}"
            rows.append((text, label, pair, subject, answer, foil))
    return pd.DataFrame(rows, columns=["text", "label", "pair", "group", "answer", "foil"])


def indirect_object_table(texts: int, seed: int) -> pd.DataFrame:
    """Pairs of 15 tokens each. The label says which of the two names is repeated."""
    frames = list(product(permutations(_NAMES.split(), 2), _PLACES.split()))
    rows = []
    for pair in np.random.default_rng(seed).permutation(len(frames))[: texts // 2]:
        (first, second), place = frames[pair]
        for label, giver, taker in (("first", first, second), ("second", second, first)):
            text = f"Then, {first} and {second} went to the {place}. {giver} gave a drink to"
            rows.append((text, label, pair, first, second, taker, giver))
    return pd.DataFrame(rows, columns=["text", "label", "pair", "one", "two", "answer", "foil"])


class AlignedTexts:
    """A table's texts in a model, with one token for each word whatever the tokenizer. So a
    position is the same in every text, and an answer is one logit."""

    def __init__(self, loaded: Loaded, table: pd.DataFrame) -> None:
        model, tokenizer = loaded

        def tokens(text: str) -> list[int]:
            return [ids[-1] for ids in tokenizer(re.findall(r" ?\w+|\S", text)).input_ids]

        self.prompts = np.array([tokens(text) for text in table["text"]])
        self.answers, self.foils = (
            np.array([tokens(f" {word}") for word in table[side]]) for side in ("answer", "foil")
        )
        self.hooked = HookedModel(model)
        self.sites = [Site(layer) for layer in range(self.hooked.depth)]
        self._choices = Choices(
            self.prompts.tolist(), self.answers.tolist(), self.foils.tolist(), None
        )

    def at(self, positions: Sequence[int]) -> Choices:
        return replace(self._choices, positions=[np.array(positions)] * len(self.prompts))

    def places(self, positions: Sequence[int], rows: Rows) -> dict[int, Place]:
        """Only these rows are read, and the others hold zeros."""
        inputs = Inputs(self.prompts[rows].tolist(), [positions] * len(rows), [[]] * len(rows))
        found: dict[int, BySite] = {position: {} for position in positions}
        for site, x in self.hooked.read(inputs, self.sites).items():
            for offset, position in enumerate(positions):
                found[position][site] = np.zeros((len(self.prompts), x.shape[1]), np.float32)
                found[position][site][rows] = x[offset :: len(positions)]
        return {at: Place(self.hooked, self.at([at]), x, lambda _: []) for at, x in found.items()}


def triform_tokenizer() -> models.Tokenizer:
    """Byte pairs learned from TriForm."""
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([row.text for row in build_triform()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core)


def random_model(family: str, setup: Setup) -> Loaded:
    """The family's default shape is GPT-2 small, or Llama 7B."""
    tiny = _TINY | {"intermediate_size": 48, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(family, **(tiny if setup.small else {}))
    if setup.on_cpu:
        require_memory(4 * models.count_parameters(config), f"A random {family}", "Use a GPU.")
    model = models.build_untrained(config, seed=setup.seed, device=setup.device, dtype="auto")
    return model, triform_tokenizer()


def gpt2(setup: Setup) -> Loaded:
    """The real one on a CPU, unless another model was named."""
    if not setup.model and setup.has_random_weights:
        return random_model("gpt2", setup)
    return models.load_model(setup.model or DEFAULT_MODEL, device=setup.device)


def pythia(setup: Setup) -> Loaded:
    if setup.small:
        return random_model("gpt_neox", setup)
    return models.load_model(PYTHIA, device=setup.device, dtype="float32")


def saved(loaded: Loaded, folder: Path) -> Path:
    """For a command, which takes a model by its folder."""
    for part in loaded:
        part.save_pretrained(folder)
    return folder


def logit_tolerance(model: models.Model, values: np.ndarray) -> float:
    """What rounding in the model's dtype may change, among values of this size."""
    return max(1e-3, 16 * torch.finfo(model.dtype).eps * float(np.abs(values).max()))


def torch_rate(model: models.Model, setup: Setup) -> float:
    size = setup.product_size
    square = torch.randn(size, size, dtype=model.dtype, device=input_device(model))
    out = torch.empty_like(square)
    return product_rate(lambda: torch.mm(square, square, out=out)[0, 0].item(), size)
