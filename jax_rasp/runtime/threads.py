"""Keep a CPU busy with independent pieces of JAX work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from jax_rasp.runtime.devices import active_devices, spans_hosts, using

Item = TypeVar("Item")
Result = TypeVar("Result")


def two_at_a_time(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`work` on each item, in order. Small arrays leave a core idle much of the time, which a
    second thread fills. Several devices must all see one order of calls, so they get a loop."""
    devices = active_devices()
    if len(items) < 2 or len(devices) > 1 or devices[0].platform != "cpu" or spans_hosts():
        yield from map(work, items)
        return

    def on_the_device(item: Item) -> Result:
        with using(devices):  # the choice belongs to a thread
            return jax.block_until_ready(work(item))

    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(on_the_device, items)
