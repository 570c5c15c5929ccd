"""Find the tokens of some places in a text, by the tokenizer's character offsets."""

from collections.abc import Sequence

from llm_bridge.loading.models import Tokenizer
from stats.errors import InputError
from stats.inputs import Inputs


def _align(tokenizer: Tokenizer, text: str, ends: Sequence[int]) -> tuple[list[int], list[int]]:
    encoded = tokenizer(text, return_offsets_mapping=True, verbose=False)
    # A special token covers no character.
    reach = [end if end > start else 0 for start, end in encoded["offset_mapping"]]
    marks = []
    for end in (*ends, len(text)):
        if end not in reach:
            place = text[max(0, end - 4) : end + 4]
            raise InputError(
                f"The tokenizer joins or drops the characters around {place!r}, "
                "so the items cannot be told apart. Name another model."
            )
        marks.append(len(reach) - 1 - reach[::-1].index(end))
    return encoded["input_ids"][: marks[-1] + 1], marks[:-1]


def mark_texts(
    tokenizer: Tokenizer, prefix: str, texts: Sequence[tuple[str, Sequence[int]]]
) -> Inputs:
    """Each text comes with some character offsets, and the tokens that end there are marked.

    A text is tokenized after the prefix, as the model would meet it. It expects no answers yet.
    """
    if not tokenizer.is_fast:
        raise InputError(
            "This tokenizer gives no character offsets. Name a model with tokenizer.json."
        )
    aligned = [
        _align(tokenizer, prefix + text, [len(prefix) + end for end in ends])
        for text, ends in texts
    ]
    shared = tokenizer(prefix, verbose=False)["input_ids"]
    while any(ids[: len(shared)] != shared for ids, _ in aligned):  # the join can change a token
        shared = shared[:-1]
    start = len(shared)
    return Inputs(
        ids=[ids[start:] for ids, _ in aligned],
        marks=[[mark - start for mark in marks] for _, marks in aligned],
        answers=[[] for _ in aligned],
        prefix=shared,
    )
