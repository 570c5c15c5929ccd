"""Numbers and lists, as the sentences of a report's opening write them."""

from collections.abc import Iterable

_MOST_NAMED = 6
_LONGEST_SAMPLE = 300


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[object], last: str = "and") -> str:
    """Each name once, as in "a, b and c". The end of a long list is only counted."""
    words = list(dict.fromkeys(map(str, names)))
    if len(words) > _MOST_NAMED:
        shown = _MOST_NAMED - 1
        words = [*words[:shown], f"{len(words) - shown} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def quoted(names: Iterable[object]) -> str:
    return listed(f'"{name}"' for name in names)


def spanned(values: Iterable[float], form: str = "{:.0%}") -> str:
    """The least and the most, as in "20% to 35%", or one number where they read the same."""
    numbers = list(values)
    least, most = form.format(min(numbers)), form.format(max(numbers))
    return least if least == most else f"{least} to {most}"


def layer_list(layers: Iterable[int]) -> str:
    numbers = sorted(set(layers))
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the other letters alone."""
    return text[:1].upper() + text[1:]


def excerpt(text: str) -> str:
    return text if len(text) <= _LONGEST_SAMPLE else f"{text[:_LONGEST_SAMPLE]}…"
