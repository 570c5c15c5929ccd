"""What a user's own module proves on a study's texts: its blocks carry the whole stream, and no
token depends on a later one or on another text. It works on NumPy copies, for either framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from llm_bridge.forward.proofs.structure import require_order
from stats.checks import as_numpy
from stats.edits import Site
from stats.errors import InputError
from stats.wrapped import Ids, Shape, Wrapped

_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.06  # of a token's norm, as for a batch of any other model
_SAME = 1e-6

Stream = Float[np.ndarray, "batch seq width"]


class _Pass(NamedTuple):
    taken: dict[Site, Stream]
    """By each block."""
    returned: dict[Site, Stream]
    """Before any replacement."""
    logits: Float[np.ndarray, "batch seq_or_1 vocab"]
    tolerance: float


def _described(value: Any) -> str:
    return f"the shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def _run(
    module: Wrapped, ids: Ids, replace: Callable[[Site, Stream], Stream | None] = lambda *_: None
) -> _Pass:
    taken: dict[Site, Stream] = {}
    returned: dict[Site, Stream] = {}
    ran, sizes = [], set()

    def copied(site: Site, value: Any, verb: str) -> Stream:
        shape = tuple(getattr(value, "shape", ()))
        width = next(iter(taken.values())).shape[2:] if taken else shape[-1:]
        is_flat_part = site.part != "block" and shape == (ids.size, *width)
        if shape != (*ids.shape, *width) and not is_flat_part:
            raise InputError(
                f"In {module.name}, {site} {verb} {_described(value)} for {len(ids)} texts of "
                f"{ids.shape[1]} tokens. It must be the residual stream's [batch, seq, width], "
                "alone or first. PyTorch's own layers need batch_first=True."
            )
        sizes.add(value.dtype.itemsize)
        return as_numpy(value).astype(np.float32).reshape(*ids.shape, -1)

    def on_input(site: Site, value: Any) -> Any:
        taken[site] = copied(site, value, "takes")
        return value

    def on_output(site: Site, value: Any) -> Any:
        ran.append(site)
        returned[site] = copied(site, value, "returns")
        if (other := replace(site, returned[site])) is None:
            return value
        return module.array_like(
            other if site.part == "block" else other.reshape(value.shape), value
        )

    logits = module.logits(ids, on_input, on_output)
    require_order(module.name, ran, module.paths)
    shape = tuple(getattr(logits, "shape", ()))
    if len(shape) not in (2, 3):
        raise InputError(f"{module.name} returns {_described(logits)} in place of its logits.")
    is_half = min(*sizes, logits.dtype.itemsize) < 4
    logits = as_numpy(logits).astype(np.float32).reshape(shape[0], -1, shape[-1])
    return _Pass(taken, returned, logits, _HALF_TOLERANCE if is_half else _TOLERANCE)


def _agree(found: Stream, truth: Stream, tolerance: float) -> bool:
    """No norm or softmax sees a constant that is added to a whole vector, so it is left out."""
    errors, sizes = (found - truth).std(axis=-1), truth.std(axis=-1)
    return bool((errors <= tolerance * sizes.clip(min=sizes.mean() / 10)).all())


def _require_logits(name: str, found: _Pass, ids: Ids) -> None:
    logits = found.logits
    if logits.shape[:2] not in (ids.shape, (len(ids), 1)):
        raise InputError(
            f"{name} returns logits of {_described(logits)} for {len(ids)} texts of {ids.shape[1]} "
            "tokens. They must be [batch, seq, vocab], or those of the last position."
        )
    if not all(np.isfinite(x).all() for x in (*found.returned.values(), logits)):
        raise InputError(f"{name} gives values that are not finite.")
    if logits.min() >= 0 and np.allclose(logits.sum(axis=2), 1, atol=found.tolerance):
        raise InputError(f"{name} returns probabilities. Leave out its last softmax.")


def _outputs(found: _Pass, seq: int) -> list[Stream]:
    """All that has a row for each of `seq` tokens."""
    return [x for x in (*found.returned.values(), found.logits) if x.shape[1] == seq]


def _require_whole_stream(module: Wrapped, ids: Ids, plain: _Pass) -> None:
    """Each block hands its output on to the next text's row. All that follows must move with it."""

    def moved(x: Stream, layer: int) -> Stream:
        return np.roll(x, 1 + layer % (len(x) - 1), axis=0)

    blocks = {at: moved(x, at.layer) for at, x in plain.returned.items() if at.part == "block"}
    found = _run(module, ids, lambda site, _: blocks.get(site))
    for layer in range(module.depth):
        after, truth = (each.taken.get(Site(layer + 1), each.logits) for each in (found, plain))
        if not _agree(after, moved(truth, layer), plain.tolerance):
            raise InputError(
                f"In {module.name}, {Site(layer)} does not return the residual stream, since the "
                "text also reaches what follows it by another way. A block must return its input "
                "plus its update, and not the update alone."
            )


def _require_update(module: Wrapped, ids: Ids, part: str) -> None:
    """With the part's output taken from the first text, the texts must still differ after it."""
    found = _run(module, ids, lambda site, x: x[[0] * len(x)] if site.part == part else None)
    for layer in range(module.depth):
        if _agree(found.returned[Site(layer)], found.returned[Site(layer)][:1], _SAME):
            raise InputError(
                f"In {module.name}, {Site(layer, part)} returns the whole stream. Give the module "
                "whose output is added to the stream."
            )


def _logits_by_token(module: Wrapped, ids: Ids) -> Stream | None:
    """At every position, if the last block's output can go on as texts of one token each."""

    def apart(site: Site, x: Stream) -> Stream | None:
        return x.reshape(ids.size, 1, -1) if site == Site(module.depth - 1) else None

    try:
        logits = _run(module, ids, apart).logits
    except Exception:  # a module that relies on the shape can fail in any way
        return None
    return logits.reshape(*ids.shape, -1) if logits.shape[:2] == (ids.size, 1) else None


def prove_stream(
    module: Wrapped, text: Sequence[int], other: Sequence[int], shortest: int
) -> tuple[Shape, Float[np.ndarray, " vocab"]]:
    """`text` is the longest, and `other` differs from it in every token. This also gives the logits
    after `text`."""
    name, seq, half = module.name, len(text), (len(text) + 1) // 2
    # The texts do not number as many as the tokens, or a swap of those axes would go unseen.
    ids = np.array([text, [*text[:half], *other[half:]], *[other] * (2 if seq == 3 else 1)])
    alike = ids[[0] * len(ids)]
    first, mixed = _run(module, alike), _run(module, ids)
    _require_logits(name, first, ids)
    tolerance, pairs = (
        first.tolerance,
        [*zip(_outputs(mixed, seq), _outputs(first, seq), strict=True)],
    )
    if not all(_agree(x[:1], y, tolerance) for x, y in pairs):
        raise InputError(
            f"{name} gives one text different values in different calls or batches. Switch off "
            "what is random in it, such as dropout, and whatever mixes the texts of a batch."
        )
    if not all(_agree(x[1, :half], y[0, :half], tolerance) for x, y in pairs):
        raise InputError(
            f"{name} is not causal: a token's activations change with the tokens after it. Give "
            "its attention a causal mask."
        )
    short = _run(module, ids[:, :shortest])
    starts = zip(_outputs(short, shortest), _outputs(mixed, seq), strict=False)
    if not all(_agree(x, y[:, :shortest], tolerance) for x, y in starts):
        raise InputError(
            f"In {name}, a token's activations change with the length of the text, so texts "
            "cannot be padded."
        )
    _require_whole_stream(module, ids, mixed)
    for part in sorted({site.part for site in module.paths} - {"block"}):
        _require_update(module, ids, part)
    logits = _logits_by_token(module, ids)
    by_token = logits is not None and all(
        _agree(logits[:, end - known.shape[1] : end], known, tolerance)
        for end, known in ((seq, mixed.logits), (shortest, short.logits))
    )
    if not by_token and mixed.logits.shape[1] < seq:
        raise InputError(
            f"{name} returns logits for one position, and those of the others cannot be had from "
            "its last block. Make it return [batch, seq, vocab]."
        )
    return Shape(first.taken[Site(0)].shape[2], seq, by_token), first.logits[0, -1]
