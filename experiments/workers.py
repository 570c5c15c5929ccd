"""Share independent pieces of NumPy work among the cores.

They are processes, since the pieces are many small operations, for which threads would queue.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from joblib import Parallel, delayed
from threadpoolctl import threadpool_info, threadpool_limits

from experiments.language_models.memory import free_memory

Result = TypeVar("Result")

_BYTES_TO_START = 3e8  # of a process that has imported the analysis
_IDLE_SECONDS = 15

_pool: ContextVar[Parallel | None] = ContextVar("pool", default=None)


def cores() -> int:
    """As many as the matrix library takes, which heeds OMP_NUM_THREADS and a job's allocation."""
    counts = [found["num_threads"] for found in threadpool_info() if found["user_api"] == "blas"]
    return max(counts, default=1)


@contextmanager
def workers(bytes_each: float) -> Iterator[None]:
    """Inside, `each` uses a process for every core, or as many as fit in memory."""
    count = min(cores(), int(free_memory() / 2 / (_BYTES_TO_START + bytes_each)))
    with ExitStack() as undo:
        if count > 1:
            # A new process would import from the working folder, where a user's random.py may be.
            if "PYTHONSAFEPATH" not in os.environ:
                os.environ["PYTHONSAFEPATH"] = "1"
                undo.callback(os.environ.pop, "PYTHONSAFEPATH")
            pool = undo.enter_context(
                Parallel(count, return_as="generator", idle_worker_timeout=_IDLE_SECONDS)
            )
            undo.callback(_pool.reset, _pool.set(pool))
        yield


def each(work: Callable[..., Result], arguments: Iterable[tuple[Any, ...]]) -> list[Result]:
    """`work` on each tuple of arguments, in order. Outside `workers`, it is a plain loop."""
    pool = _pool.get()
    arguments = list(arguments)
    if pool is None or len(arguments) < 2:
        return [work(*given) for given in arguments]
    return list(pool(delayed(work)(*given) for given in arguments))


@contextmanager
def starting_workers(prepare: Callable[[], object] | None) -> Iterator[None]:
    """They start, and each runs `prepare`, during the work inside. That must not call `each`."""
    pool = _pool.get()
    started = pool([delayed(prepare)()] * pool.n_jobs) if pool and prepare else []
    try:
        # Idle threads would spin on the workers' cores.
        with threadpool_limits(1 if started else None):
            yield
    finally:
        list(started)
