"""Train a tiny transformer, and ask whether it uses a variable that it has to compute.

A text such as `3 + 4 ? c f` has two digits and two letters. The answer is the first letter if the
sum is even, and otherwise the second.
"""

import random

import torch
from torch import nn

import subspan

DIGITS, LETTERS = list("0123456789"), list("abcdefgh")
WORDS = [*DIGITS, *LETTERS, "+", "?"]
WIDTH, LENGTH = 32, 6


def example(a, b, first, second):
    is_even = (a + b) % 2 == 0
    return {
        "text": f"{a} + {b} ? {first} {second}",
        "label": "even" if is_even else "odd",
        "answer": first if is_even else second,
        "foil": second if is_even else first,
    }


def draw():
    return random.randrange(10), random.randrange(10), *random.sample(LETTERS, 2)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(len(WORDS), WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(WORDS)))

    def forward(self, ids):
        x = self.tokens(ids) + self.places[: ids.shape[1]]
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for layer in self.layers:
            x = layer(x, causal)
        return self.head(x)


def train(net, steps=600):
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
    for _ in range(steps):
        rows = [example(*draw()) for _ in range(64)]
        ids = torch.tensor([[WORDS.index(word) for word in row["text"].split()] for row in rows])
        answers = torch.tensor([WORDS.index(row["answer"]) for row in rows])
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(ids)[:, -1], answers).backward()
        optimizer.step()


random.seed(0)
torch.manual_seed(0)
net = Tiny()
train(net)

# The two texts of a pair differ in one digit, and so in their label and their answer.
table = [
    example(a, digit, first, second) | {"pair": pair}
    for pair, (a, b, first, second) in enumerate(draw() for _ in range(100))
    for digit in (b, (b + 1) % 10)
]

model = subspan.wrap(net, blocks=net.layers)
result = subspan.ask(table, model, WORDS, out="runs/tiny")
print(result)
