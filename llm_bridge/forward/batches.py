"""Run prompts in batches that shrink when memory runs out, and gather their results."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from llm_bridge.forward.state import to_host
from stats.errors import InputError, is_out_of_memory

Result = TypeVar("Result")

_VALUES_ON_DEVICE = 2**24  # the host waits for the device no more often than this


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


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]  # whole logits are slow to copy


def gather(
    batches: Iterable[tuple[list[int], Float[Tensor, "token ..."]]],
    starts: Int[np.ndarray, " text_and_end"],
) -> Float[np.ndarray, "token ..."]:
    """Each batch's rows, on the host and in the order of the texts, whose rows have `starts`."""
    found, rows, waiting, left = np.empty(0, np.float32), [], [], len(starts) - 1
    for texts, values in batches:
        rows += [np.arange(starts[text], starts[text + 1]) for text in texts]
        waiting.append(values)
        left -= len(texts)
        if not left or sum(map(torch.numel, waiting)) >= _VALUES_ON_DEVICE:
            arrived = to_host(joined(waiting))
            if not found.size:
                found = np.empty((starts[-1], *arrived.shape[1:]), arrived.dtype)
            found[np.concatenate(rows)] = arrived
            rows, waiting = [], []
    return found
