"""The keys and values of texts that have been read, so that later passes run only their ends."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from stats.inputs import Inputs, Ragged

_LAST_TOKENS = 3  # a longer text may join this many of a known one's into other tokens
_LONGEST_ENDING = 16

State = Float[Tensor, "token layer key_and_value head size"]


class Recalled(NamedTuple):
    ends: Inputs
    """Each text without the tokens that the cache holds."""
    cache: DynamicCache
    known: Int[np.ndarray, " text"]
    """How many tokens those are. The cache is padded after them."""


class Recall:
    """It is empty until it is told which texts to expect."""

    def __init__(self) -> None:
        self._room = 0.0
        self._awaited: set[tuple[int, ...]] = set()
        self._states: dict[tuple[int, ...], State] = {}

    def expect(self, texts: Ragged, room: float) -> None:
        """Keep these texts when they are read, in up to `room` bytes."""
        self._awaited, self._room = set(map(tuple, texts)), room

    def awaits(self, texts: Ragged) -> bool:
        """Whether any of them is expected, and has not been read."""
        return not self._awaited.isdisjoint(map(tuple, texts))

    def forget(self) -> None:
        self._awaited, self._states = set(), {}

    def keep(self, read: Inputs, cache: DynamicCache) -> None:
        """`cache` was filled by a pass over the texts, padded on the right. A later pass may start
        at any of their marks, or near their ends."""
        texts = read.ids
        layers: list[Any] = cache.layers
        whole = [part for layer in layers for part in (layer.keys, layer.values)]
        kinds = {None if part is None else (part.shape, part.device) for part in whole}
        if len(kinds) != 1 or None in kinds or whole[0].shape[2] != max(map(len, texts)):
            self.forget()  # a soft prompt, or layers of several kinds or on several devices
            return
        for row, ids in enumerate(texts):
            if tuple(ids) not in self._awaited:
                continue
            self._awaited.remove(tuple(ids))
            parts = [part[row, :, : len(ids)].transpose(0, 1) for part in whole]
            if (size := sum(part.nbytes for part in parts)) <= self._room:
                self._room -= size
                state = torch.stack(parts, dim=1).unflatten(1, (-1, 2))
                ends = range(max(1, len(ids) - _LAST_TOKENS), len(ids) + 1)
                for length in {*ends, *read.marks[row]} - {0}:
                    self._states[tuple(ids[:length])] = state[:length]

    def _known(self, inputs: Inputs) -> list[int]:
        """Of each text, the longest held start that no edit can change. 0 if there is none."""
        found = []
        for text, (ids, tail_start) in enumerate(zip(inputs.ids, inputs.tail_starts, strict=True)):
            most = min(tail_start, inputs.answering(text).start)
            lengths = range(most, max(0, most - _LONGEST_ENDING), -1)
            found.append(next((at for at in lengths if tuple(ids[:at]) in self._states), 0))
        return found

    def holds(self, inputs: Inputs) -> bool:
        return bool(self._states) and not len(inputs.prefix) and all(self._known(inputs))

    def recall(self, inputs: Inputs) -> Recalled:
        known = self._known(inputs)
        states = [self._states[tuple(ids[:at])] for ids, at in zip(inputs.ids, known, strict=True)]
        cache = DynamicCache()
        padded = pad_sequence(states, batch_first=True).permute(2, 3, 0, 4, 1, 5)
        for layer, (keys, values) in enumerate(padded):
            cache.update(keys, values, layer)
        ids = [text[at:] for text, at in zip(inputs.ids, known, strict=True)]
        marks = [[mark - at for mark in text] for text, at in zip(inputs.marks, known, strict=True)]
        ends = replace(inputs, ids=ids, marks=marks)
        return Recalled(ends, cache, np.array(known))
