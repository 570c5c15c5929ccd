"""A real model that runs three times and takes a vote, so that no single site decides anything."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

Stream = Float[Tensor, "batch seq width"]
Copies = Literal["clauses", "passes"]
COPIES = 3


class _Layer(nn.Module):
    """One of the model's layers, on each of some equally long clauses by itself."""

    def __init__(self, layer: nn.Module, rotary: nn.Module, clauses: int) -> None:
        super().__init__()
        self.layer, self.rotary, self.clauses = layer, rotary, clauses

    def forward(self, x: Stream, fetched: Stream | None, votes: list[Stream]) -> Stream:
        """With `fetched`, the stream so far casts its vote, and this layer starts afresh."""
        if fetched is not None:
            votes.append(x)
            x = fetched
        apart = x.reshape(len(x) * self.clauses, -1, x.shape[2])
        angles = self.rotary(apart, torch.arange(apart.shape[1])[None])
        return self.layer(apart, position_embeddings=angles).reshape(x.shape)


class _Vote(nn.Module):
    """At each token, it keeps the copy whose margin between two words is the median."""

    def __init__(self, norm: nn.Module, margin: Float[Tensor, " width"], clauses: int) -> None:
        super().__init__()
        self.norm, self.margin, self.clauses = norm, nn.Parameter(margin), clauses

    def forward(self, x: Stream, _: None, votes: list[Stream]) -> Stream:
        *earlier, last = x.chunk(self.clauses, dim=1)
        copies = torch.stack([*votes, *earlier, last])
        median = (self.norm(copies) @ self.margin).median(dim=0).indices
        return torch.cat([*earlier, copies.take_along_dim(median[None, ..., None], 0)[0]], dim=1)


class Voting(nn.Module):
    """A GPT-NeoX on a few `words`, which votes between the first two.

    With `clauses`, a text says one thing three times, and each clause votes. With `passes`, the
    layers come three times over, and each pass fetches the text again.
    """

    def __init__(self, model: Any, tokenizer: Any, words: Sequence[str], copies: Copies) -> None:
        super().__init__()
        ids, body = [tokenizer.encode(f" {word}")[-1] for word in words], model.gpt_neox
        clauses, passes = (COPIES, 1) if copies == "clauses" else (1, COPIES)
        self.embedding = nn.Parameter(model.get_input_embeddings().weight[ids].detach())
        self.head = nn.Parameter(model.get_output_embeddings().weight[ids].detach())
        self.norm = body.final_layer_norm
        layers = [_Layer(layer, body.rotary_emb, clauses) for layer in [*body.layers] * passes]
        vote = _Vote(self.norm, (self.head[0] - self.head[1]).detach(), clauses)
        self.blocks = nn.ModuleList([*layers, vote])
        self._fetching = range(len(body.layers), len(layers), len(body.layers))

    def forward(self, ids: Int[Tensor, "batch seq"]) -> Float[Tensor, "batch seq word"]:
        x = self.embedding[ids]
        votes: list[Stream] = []
        for number, block in enumerate(self.blocks):
            x = block(x, self.embedding[ids] if number in self._fetching else None, votes)
        return self.norm(x) @ self.head.T
