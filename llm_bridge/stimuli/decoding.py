"""Turn the bytes of a user's file into text."""

import re
from dataclasses import dataclass

import chardet

from stats.errors import InputError

_UTF_8 = ("ascii", "utf-8", "utf-8-sig")
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Each further one is mistaken for these in a short file: with Windows-1251, "città" ends in
# Cyrillic, and with the Korean encodings, a few Chinese characters turn into Hangul.
_LEGACY = ("cp1252", "mac-roman", "gb18030", "big5hkscs", "cp932")
_SAMPLE_SIDE = 30


@dataclass(frozen=True)
class Decoded:
    text: str
    note: str | None
    """For the user to check, if the encoding was guessed and is not UTF-8."""


def _sample(text: str) -> str:
    """The part of a line around the first character that a wrong encoding would garble."""
    found = re.search(r"[^\x00-\x7f]", text)
    at = found.start() if found else 0
    before = re.split("[\r\n]", text[max(0, at - _SAMPLE_SIDE) : at])[-1]
    return before + re.split("[\r\n]", text[at : at + _SAMPLE_SIDE])[0]


def decode(data: bytes, encoding: str | None = None, advice: str = "save it as UTF-8") -> Decoded:
    """In the given `encoding`, or else the likeliest. `advice` says how to mend a wrong one.

    >>> decode('suffix = " Réponse :"'.encode("cp1252")).text
    'suffix = " Réponse :"'
    """
    name = encoding
    if name is None:
        name = chardet.detect(
            data,
            max_bytes=len(data) + 1,  # the only accent may be in the last line
            include_encodings=(*_UTF_8, *_WIDE, *_LEGACY),
            compat_names=False,
        )["encoding"]
    if name is None:
        raise InputError(f"it does not look like text. If it is, {advice}.")
    try:
        text = data.decode(name).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(name, errors="replace").count("\n") + 1
        raise InputError(f"line {line} is not {name}. To mend that, {advice}.") from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name!r} is not an encoding. Give one such as utf-8, cp1252 or gb18030."
        ) from error
    if encoding is not None or name in _UTF_8 or (name in _LEGACY and data.isascii()):
        return Decoded(text, None)
    return Decoded(text, f"read as {name}, as in {_sample(text)!r}. If that is garbled, {advice}.")
