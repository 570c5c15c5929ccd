"""Make a figure's text drawable, whatever script and length users' labels have."""

from functools import cache

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator

_DEFAULT_FONT = "DejaVu Sans"
LONGEST_LINE = 44


@cache
def _characters(font_file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(font_file).get_charmap())
    except (OSError, RuntimeError):  # removed or broken since Matplotlib listed it
        return frozenset()


@cache
def _font_with(character: str) -> str | None:
    if character == "\n" or ord(character) in _characters(font_manager.findfont(_DEFAULT_FONT)):
        return _DEFAULT_FONT
    # Last Resort has a placeholder for every character, and colour fonts do not scale.
    fonts = [
        font
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400)
        and not any(word in font.name for word in ("Last Resort", "Color"))
    ]
    return next((font.name for font in fonts if ord(character) in _characters(font.fname)), None)


def _shortened(line: str) -> str:
    half = LONGEST_LINE // 2
    return line if len(line) <= LONGEST_LINE else f"{line[: half - 1]}…{line[-half:]}"


def _keep_tick_labels(axis: Axis) -> None:
    """Drawing would otherwise write the labels afresh, as they were given."""
    labels = [tick.label1 for tick in axis.get_major_ticks()]
    axis.set_major_formatter(lambda _, index: labels[int(index)].get_text())


def make_drawable(figure: Figure) -> dict[Text, str]:
    """Shorten long lines, and find installed fonts for rare characters.

    A character that no font has is written as its escape. Returns what those texts said before.
    """
    for axis in figure.findobj(Axis):
        if isinstance(axis.get_major_locator(), FixedLocator) and axis.get_ticklabels():
            _keep_tick_labels(axis)
    escaped = {}
    for text in figure.findobj(Text):
        wording = "\n".join(map(_shortened, text.get_text().split("\n")))
        fonts = {character: _font_with(character) for character in wording}
        text.set_fontfamily(list(dict.fromkeys([_DEFAULT_FONT, *filter(None, fonts.values())])))
        text.set_text("".join(char if fonts[char] else ascii(char)[1:-1] for char in wording))
        if None in fonts.values() and wording.replace("\n", "").isprintable():
            escaped[text] = wording
    return escaped
