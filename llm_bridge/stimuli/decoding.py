"""The text of a user's file, in whichever encoding it was saved."""

import re
from pathlib import Path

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


def _detected(sample: bytes, advice: str) -> str:
    allowed = (*_UTF_8, *_WIDE, *_WINDOWS, *_OTHERS)
    found = chardet.detect_all(sample, True, include_encodings=allowed, compat_names=False)
    name, confidence = found[0]["encoding"], found[0]["confidence"]
    if name is None:
        raise InputError(f"it does not look like text. If it is, {advice}.")
    if name in _UTF_8:
        return "utf-8"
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
    return name


def _decoded(content: bytes, name: str, advice: str) -> str:
    try:
        b"a".decode(name, "replace")  # which also refuses a codec such as hex
        return content.decode(name)
    except UnicodeDecodeError as error:
        line = 1 + error.object[: error.start].decode(name, "replace").count("\n")
        raise InputError(f"line {line} is not {name}. To mend that, {advice}.") from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name!r} is not an encoding. Give one such as utf-8, cp1252 or gb18030."
        ) from error


def read_text(
    path: Path, encoding: str | None = None, advice: str = "save it as UTF-8"
) -> tuple[str, list[str]]:
    """The text with plain line ends, and a note if its encoding was detected and is not UTF-8.

    Without an `encoding`, one must be clearly likeliest. `advice` says how to mend the file.
    """
    notes = []
    if encoding is None:
        sample = _sample(path)
        encoding = _detected(sample, advice) if sample else "utf-8"
        if encoding != "utf-8":
            notes = [f"read as {encoding}, as in {_shown(sample.decode(encoding, 'replace'))!r}."]
    text = _decoded(path.read_bytes(), encoding, advice)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), notes
