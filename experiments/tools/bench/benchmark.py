"""Time our way of doing some work beside other ways, and check that the answers agree."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.console import note

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options that every benchmark is built from."""

    small: bool
    """Tiny work, to try the command: its times mean nothing."""
    device: str
    seed: int
    model: str | None
    scratch: Path
    """A folder for the files that the benchmarks make."""

    @property
    def on_cpu(self) -> bool:
        return self.device.startswith("cpu")

    @property
    def has_random_weights(self) -> bool:
        """A GPU's machine may have no network."""
        return self.small or not self.on_cpu

    @property
    def product_size(self) -> int:
        """Of two square matrices whose product keeps the device busy."""
        return 128 if self.small else 2048 if self.on_cpu else 8192


@dataclass(frozen=True)
class Entry:
    """One way to do the work. `run` returns its answer on the host, so no work is left queued."""

    run: Callable[[], Any]
    warm_up: Callable[[], object] | None = None
    """Stands in for the first call, where the whole work is slow and nothing is compiled."""
    share: float = 1.0
    """Of the work that `run` does. Its time is scaled up, and its answer is a prefix of ours."""
    peak_bytes: Callable[[], float] = lambda: np.nan
    """Of the runs so far, for work that has a process of its own."""


@dataclass(frozen=True)
class Peer:
    """Another tool's entry. `target` is how many times faster ours should be."""

    name: str
    prepare: Callable[[], Entry]
    """Raises ModuleNotFoundError where the peer is not installed."""
    target: float = np.nan


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One piece of work: our entry, the peers, and the targets to meet."""

    size: str
    ours: Entry
    peers: Sequence[Peer] = ()
    tolerance: float = 0.0
    """On the largest absolute difference between two answers."""
    score: Callable[[Any], float] | None = None
    """For answers that are not unique. It is not timed, and only a peer's lead is a difference."""
    repeats: int = 3
    flops: float = np.nan
    """In the matrix products that our way needs."""
    rate: Callable[[], float] = lambda: np.nan
    """Measures the operations a second of a large product, in the same library and dtype."""
    least_share: float = np.nan
    most_seconds: float = np.nan


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that `work` takes, and its answer."""
    start = time.perf_counter()
    answer = work()
    return time.perf_counter() - start, answer


def product_rate(multiply: Callable[[], object], size: int) -> float:
    """The best of several products of two square matrices. `multiply` waits for its result."""
    return 2 * size**3 / min(timed(multiply)[0] for _ in range(10))


def _spread(prefix: str, first: float, seconds: Sequence[float]) -> Row:
    values = {"seconds": np.median(seconds), "low": min(seconds), "high": max(seconds)}
    return {f"{prefix}_{name}": value for name, value in (values | {"first": first}).items()}


def _verdict(row: Row, benchmark: Benchmark) -> str:
    if not row.get("difference", 0) <= benchmark.tolerance:
        return "answers differ"
    margins = np.array(
        [
            row.get("ratio", np.nan) / row.get("target_ratio", np.nan),
            row["rate_share"] / benchmark.least_share,
            benchmark.most_seconds / row["our_seconds"],
        ]
    )
    if np.isnan(margins).all():
        return "no target"
    return "missed" if (margins < 1).any() else "met"


def _agreement(ours: Any, theirs: Any, benchmark: Benchmark) -> Row:
    if benchmark.score:
        our_score, peer_score = benchmark.score(ours), benchmark.score(theirs)
        lead = np.maximum(peer_score - our_score, 0)
        return {"our_score": our_score, "peer_score": peer_score, "difference": lead}
    theirs = np.asarray(theirs, dtype=float)
    return {"difference": np.abs(theirs - ours[: len(theirs)]).max()}


def run_benchmark(benchmark: Benchmark, repeats: int | None) -> Iterator[Row]:
    """A row for each peer. All take turns in each repeat, so a slow spell falls on them alike."""
    repeats = repeats or benchmark.repeats
    entries = {"subspan": benchmark.ours}
    absent = {}
    first = {"subspan": timed(benchmark.ours.warm_up or benchmark.ours.run)[0]}
    for peer in benchmark.peers:
        try:
            entry = peer.prepare()
            first[peer.name] = timed(entry.warm_up or entry.run)[0]
            entries[peer.name] = entry
        except ModuleNotFoundError as error:
            absent[peer.name] = f"{error.name} is not installed"
        except Exception as error:  # such as a missing compiler. The other rows still count.
            absent[peer.name] = f"failed: {error!r:.100}"
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    answers = {}
    rates = []
    for _ in range(repeats):
        rates.append(benchmark.rate())
        for name, entry in entries.items():
            taken, answers[name] = timed(entry.run)
            seconds[name].append(taken / entry.share)
        note("  " + ", ".join(f"{name} {times[-1]:.3g} s" for name, times in seconds.items()))
    ours: Row = {"size": benchmark.size} | _spread("our", first["subspan"], seconds["subspan"])
    ours |= {"repeats": repeats, "our_gigabytes": benchmark.ours.peak_bytes() / 1e9}
    rate = np.max(rates)
    ours |= {"gflops": rate / 1e9, "rate_share": benchmark.flops / ours["our_seconds"] / rate}
    if not benchmark.peers:
        limits = {"least_share": benchmark.least_share, "most_seconds": benchmark.most_seconds}
        yield ours | limits | {"result": _verdict(ours, benchmark)}
    for peer in benchmark.peers:
        row: Row = {"peer": peer.name, "target_ratio": peer.target} | ours
        if peer.name in absent:
            yield row | {"result": absent[peer.name]}
            continue
        row |= _agreement(answers["subspan"], answers[peer.name], benchmark)
        row |= _spread("peer", first[peer.name], seconds[peer.name])
        row |= {"peer_share": entries[peer.name].share, "tolerance": benchmark.tolerance}
        row["ratio"] = row["peer_seconds"] / row["our_seconds"]
        yield row | {"result": _verdict(row, benchmark)}
