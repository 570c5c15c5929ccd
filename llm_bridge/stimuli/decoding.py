"""Find the encoding of a user's file, and check that all of it decodes."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import chardet

from stats.errors import InputError

_UTF_8 = ("ascii", "utf-8", "utf-8-sig")
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WINDOWS = (*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "cp949")
_OTHERS = ("gb18030", "big5hkscs", "euc-jp", "koi8-r", "iso8859-2", "mac-roman")
_BLOCK = 2**18
_LEAST_CONFIDENCE = 0.1  # below it chardet errs, as on a file with only a few accents
_TIE = 0.95
_SHOWN_SIDE = 20


class Encoding(NamedTuple):
    name: str
    note: str | None = None
    """For the user, if it was detected and is not UTF-8."""


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _BLOCK), b"")


def _sample(path: Path) -> bytes:
    """The lines that are not plain ASCII. The others would vouch for any encoding."""
    sample = b""
    with path.open("rb") as file:
        while len(sample) < _BLOCK and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
            if b"\0" in block and not sample:  # a wide encoding, whose lines cannot be told yet
                return block
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(True) if not line.isascii())
    return sample


def _shown(text: str) -> str:
    """The part of a line around the first character that a wrong encoding would garble."""
    found = re.search(r"[^\x00-\x7f]", text)
    at = found.start() if found else 0
    before = re.split("[\r\n]", text[max(0, at - _SHOWN_SIDE) : at])[-1]
    return before + re.split("[\r\n]", text[at : at + _SHOWN_SIDE])[0]


def _mixes_alphabets(text: str) -> bool:
    """As when the Italian città ends in a Cyrillic letter."""
    words = [
        word for word in re.findall(r"[^\W\d_]{2,}", text) if re.search("[\u0370-\u06ff]", word)
    ]
    return 4 * sum(bool(re.search("[a-z]", word)) for word in words) > len(words)


def _detected(sample: bytes, advice: str) -> Encoding:
    allowed = (*_UTF_8, *_WIDE, *_WINDOWS, *_OTHERS)
    found = chardet.detect_all(sample, True, include_encodings=allowed, compat_names=False)
    name, confidence = found[0]["encoding"], found[0]["confidence"]
    if name is None:
        raise InputError(f"it does not look like text. If it is, {advice}.")
    if name in _UTF_8:
        return Encoding("utf-8")
    readings: dict[str, str] = {}
    for guess in found:
        if guess["encoding"] and guess["confidence"] >= _TIE * confidence:
            readings.setdefault(sample.decode(guess["encoding"], "replace"), guess["encoding"])
    text = next(iter(readings))
    if len(readings) > 1 or confidence < _LEAST_CONFIDENCE or _mixes_alphabets(text):
        readings.setdefault(sample.decode("cp1252", "replace"), "cp1252")  # the commonest
        shown = [f"in {encoding} it has {_shown(text)!r}" for text, encoding in readings.items()]
        raise InputError(
            f"it is not UTF-8, and its encoding cannot be told: {'; '.join(shown[:4])}. "
            f"To settle that, {advice}."
        )
    return Encoding(name, f"read as {name}, as in {_shown(text)!r}.")


def _require_decodable(path: Path, name: str, advice: str) -> None:
    try:
        b"a".decode(name, "replace")  # which also refuses a codec such as hex
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name!r} is not an encoding. Give one such as utf-8, cp1252 or gb18030."
        ) from error
    line = 1
    try:
        for text in codecs.iterdecode(_blocks(path), name):
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(name, "replace").count("\n")
        raise InputError(f"line {line} is not {name}. To mend that, {advice}.") from error


def find_encoding(path: Path, given: str | None, advice: str = "save it as UTF-8") -> Encoding:
    """The `given` one, or else the one that is clearly likeliest. `advice` says how to mend it."""
    found = Encoding("utf-8" if given is None else given)
    if given is None and (sample := _sample(path)):
        found = _detected(sample, advice)
    _require_decodable(path, found.name, advice)
    return found
