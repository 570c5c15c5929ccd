"""The decoder in a run folder, for use from Python. It runs no task file and takes no lock."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Int

from experiments.rasp.method.probes import basis_key
from experiments.rasp.plans.steps import PROBE_ARRAYS
from experiments.rasp.tasks.token_names import TokenNames
from experiments.run_folder.folder import RunFolder, read_run
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.settings import DecoderSettings
from jax_rasp.decoder.train import Snapshot, initial_snapshot
from jax_rasp.model import FrozenDecoder, Pass
from jax_rasp.tasks.task import BOS, EOS, prompt
from stats.checks import whole_number
from stats.edits import EMBEDDING, Edit, Site
from stats.erasure import require_orthonormal
from stats.errors import InputError, require_choice
from stats.subspace import Basis

Tokens = str | Iterable[int | str]
"""Ids or names. In one string, spaces separate them."""
Where = Literal["all", "output"] | Sequence[int]

_NO_EDIT = Edit(Site(EMBEDDING))


def snapshot_at(run: RunFolder, settings: DecoderSettings, step: int) -> Snapshot:
    """Step 0 is not saved, since the seed gives it."""
    if step == 0:
        return initial_snapshot(settings)
    folder = run.path / "checkpoints"
    found = checkpoint.restore(folder, settings, step)
    if found is None:
        raise InputError(f"{folder} lacks step {step}. Remove it to train afresh.")
    return found


def settings_of(run: RunFolder) -> DecoderSettings:
    if "train" not in run.finished:
        raise InputError(
            f"{run.path} holds no trained decoder. Name the folder of one task and seed, in which "
            "rasp-train has finished."
        )
    trained = run.finished["train"]
    untested = {"test_length": trained["settings"]["train_length"]}
    return DecoderSettings.of(trained["settings"] | untested | {"seed": trained["seed"]})


def token_names(run: RunFolder) -> TokenNames:
    is_named = (run.path / "tables" / "tokens.csv").is_file()
    return TokenNames.of_table(run.table("tokens")) if is_named else TokenNames()


class TrainedDecoder:
    """Sequences are as a program sees them: BOS is −1 and EOS is −2. In logits, those two are the
    last column and the one before, so a token indexes its own logit."""

    def __init__(self, path: Path, step: int | None = None) -> None:
        self._run = read_run(path)
        settings = settings_of(self._run)
        self.steps = [0, *settings.kept_steps]
        self.step = settings.steps if step is None else whole_number(step, "step", 0)
        if self.step not in self.steps:
            raise InputError(
                f"{path} has the steps {', '.join(map(str, self.steps))}, and not {step}. "
                "Train with --set keep_every=N to keep more."
            )
        self.params = snapshot_at(self._run, settings, self.step).params
        self._config = settings.decoder
        self._model = FrozenDecoder(self._config, self.params)
        self._names = token_names(self._run)
        self._standing: tuple[Edit, ...] = ()

    def spell(self, tokens: Iterable[int]) -> str:
        """The tokens as one line of text, with their names."""
        return self._names.spelled(tokens)

    def _read(self, tokens: Tokens, *, lowest: int) -> list[int]:
        words = tokens.split() if isinstance(tokens, str) else tokens
        ids = list(map(self._names.read, words.tolist() if hasattr(words, "tolist") else words))
        highest = self._config.vocab_size - 3
        if stray := [token for token in ids if not lowest <= token <= highest]:
            raise InputError(
                f"This decoder's items run from 0 to {highest}, and {self.spell(stray[:1])} is "
                "not one."
            )
        return ids

    def _require_length(self, length: int) -> None:
        if not 0 < length <= self._config.positions:
            raise InputError(
                f"This decoder takes from 1 to {self._config.positions} tokens, not {length}."
            )

    def _pass(self, tokens: list[int], marks: np.ndarray, edit: Edit) -> Pass:
        ids = [token % self._config.vocab_size for token in tokens]
        if self._standing:
            return self._model.whole_pass(ids, range(len(ids)), self._standing)
        return self._model.whole_pass(ids, marks.tolist(), edit)

    @contextmanager
    def editing(self, edit: Edit) -> Iterator[None]:
        """Inside, `run` and `generate` have the edit at every position."""
        self._standing = (*self._standing, edit)
        try:
            yield
        finally:
            self._standing = self._standing[:-1]

    def _checked(self, edit: Edit | None, marks: int) -> Edit:
        if edit is None:
            return _NO_EDIT
        if self._standing:
            raise InputError("Inside a subspace's steer or erase, the decoder takes no other edit.")
        if not isinstance(edit, Edit):
            raise InputError("edit must come from Edit.swap, Edit.erase or Edit.steer.")
        edit.require_fit(marks, self._config.width)
        if edit.read is not None and edit.read is edit.write:
            require_orthonormal(edit.read)
        return edit

    def run(self, tokens: Tokens, edit: Edit | None = None, *, at: Where = "all") -> Pass:
        """The logits, activations and attention patterns of a sequence, markers included."""
        sequence = self._read(tokens, lowest=EOS)
        self._require_length(len(sequence))
        marks = _marks(at, sequence, len(sequence))
        return self._pass(sequence, marks, self._checked(edit, len(marks)))

    def generate(
        self,
        inputs: Tokens,
        edit: Edit | None = None,
        *,
        at: Where = "all",
        max_length: int | None = None,
    ) -> Int[np.ndarray, " seq"]:
        """BOS, `inputs`, EOS and BOS, and then the likeliest tokens, up to EOS or `max_length`."""
        sequence = prompt(self._read(inputs, lowest=0))
        self._require_length(len(sequence) + 1)
        longest = self._config.positions
        if max_length is not None:
            longest = whole_number(max_length, "max_length", len(sequence) + 1, longest)
        marks = _marks(at, sequence, longest)
        edit, items = self._checked(edit, len(marks)), self._config.vocab_size - 2
        while len(sequence) < longest:
            reached = np.flatnonzero(marks < len(sequence))
            logits = self._pass(sequence, marks[reached], edit.at_marks(reached)).logits
            chosen = int(logits[-1].argmax())
            sequence.append(chosen if chosen < items else chosen - self._config.vocab_size)
            if sequence[-1] == EOS:
                break
        return np.array(sequence)

    def subspace(self, variable: str, layer: int) -> Basis:
        """The directions that the study's probe reads, strongest first."""
        if "probe" not in self._run.finished or self.step != self.steps[-1]:
            raise InputError("Only the last step has probes, once rasp-probe has fitted them.")
        bases = self._run.arrays(PROBE_ARRAYS)
        require_choice(
            "variable",
            variable,
            sorted({key.rpartition("/")[0] for key in bases if not key.endswith("/read")}),
        )
        layer = whole_number(layer, "layer", EMBEDDING, self._config.depth - 1)
        return bases[basis_key(variable, layer)]


def _marks(at: Where, start: list[int], length: int) -> Int[np.ndarray, " mark"]:
    """The positions that `at` means, in a sequence of `length` tokens that begins with `start`."""
    if not isinstance(at, str):
        marks = [whole_number(mark, "A position in at", 0, length - 1) for mark in np.ravel(at)]
        if not marks or len(set(marks)) < len(marks):
            raise InputError("at must list one or more positions, each once.")
        return np.array(marks)
    require_choice("value of at", at, ("all", "output"))
    if at == "all":
        return np.arange(length)
    if start.count(BOS) < 2:
        raise InputError('at="output" starts at the second BOS, and this sequence has none.')
    return np.arange(np.flatnonzero(np.equal(start, BOS))[1], length)
