"""How one form writes every concept."""

from collections.abc import Mapping
from dataclasses import dataclass

WORDINGS = 3


@dataclass(frozen=True)
class Form:
    """A concept's phrases share no word stem, sign or digit with its phrases in another form.
    Nor is a concept long in every form, which is why some phrases are wordier than they need be."""

    frames: tuple[str, str, str]
    """Each names the numbers `{a}` and `{b}`, and has a `{slot}` that is not at its end."""
    phrases: Mapping[str, tuple[str, str, str]]
    """By concept, what goes in the slot of each frame."""

    def text(self, concept: str, wording: int, a: int, b: int) -> str:
        return self.frames[wording].format(a=a, b=b, slot=self.phrases[concept][wording])
