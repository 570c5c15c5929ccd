"""The finished pieces of a long stage, kept so that it can resume part-way."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.console import note
from experiments.run_folder.files import read_arrays, write_arrays
from stats.errors import InputError

Piece = dict[str, np.ndarray]
Keep = Callable[[int, Callable[[], Piece]], Piece]
"""`keep(number, compute)` gives the piece of that number, and computes it only if it must."""

_DIGEST = "sha256"


def keep_nothing(number: int, compute: Callable[[], Piece]) -> Piece:
    """A `Keep` that always computes."""
    return compute()


def _digest(piece: Piece) -> np.ndarray:
    content = b"".join(piece[name].tobytes() for name in sorted(piece))
    return np.frombuffer(hashlib.sha256(content).digest(), np.uint8)


def keep_in(folder: Path) -> Keep:
    """A `Keep` that stores each piece in `folder`, with a checksum."""

    def keep(number: int, compute: Callable[[], Piece]) -> Piece:
        path = folder / f"{number}.safetensors"
        if path.exists():
            try:
                piece = read_arrays(path)
                if np.array_equal(piece.pop(_DIGEST, []), _digest(piece)):
                    return piece
            except InputError:
                pass
            note(f"  {path} is damaged, and is made again")
        piece = compute()
        write_arrays(path, piece | {_DIGEST: _digest(piece)})
        return piece

    return keep
