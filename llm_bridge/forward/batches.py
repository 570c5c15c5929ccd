"""Run prompts in batches that shrink when memory runs out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from stats.errors import InputError, is_out_of_memory

Result = TypeVar("Result")


def in_batches(
    sizes: Sequence[int], budget: int, work: Callable[[list[int]], Result]
) -> Iterator[tuple[list[int], Result]]:
    """Work through indices, largest first, in groups that stay within `budget` when padded.

    A group that runs out of memory is halved, and so are all later ones.
    """
    order, done = sorted(range(len(sizes)), key=lambda index: -sizes[index]), 0
    while done < len(order):
        longest = sizes[order[done]]
        batch = order[done : done + max(1, budget // longest)]
        try:
            result = work(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise InputError(
                    "Out of memory, even on one text at a time. Shorten the longest text, or use "
                    "the dtype bfloat16, fewer layers or a larger device."
                ) from error
        else:
            done += len(batch)
            yield batch, result
            continue
        # Outside the handler, whose traceback keeps the failed batch's tensors alive.
        budget = longest * (len(batch) // 2)
        gc.collect()
        torch.cuda.empty_cache()
