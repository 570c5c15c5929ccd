"""One instance of a concept, and how its statements become six texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

FORMS = ("en", "zh", "fr", "code", "math", "structured")
NATURAL_FORMS = ("en", "zh", "fr")


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`given` and its computed `answer` are the specification.

    Each form but `code` lists the premises and then the conclusion. `code` lists lines of Python
    that leave the answer in `result`.
    """

    given: Mapping[str, object]
    answer: object
    en: Sequence[str]
    zh: Sequence[str]
    fr: Sequence[str]
    code: Sequence[str]
    math: Sequence[str]
    structured: Sequence[str]

    def texts(self) -> dict[str, str]:
        facts = [f"fact {number}: {row}" for number, row in enumerate(self.structured[:-1], 1)]
        return {
            "en": _prose(self.en, "Therefore, "),
            "zh": "".join(f"{premise}。" for premise in self.zh[:-1]) + f"因此，{self.zh[-1]}。",
            "fr": _prose(self.fr, "Par conséquent, "),
            "code": "\n".join([*self.code, f"assert result == {self.answer!r}"]),
            "math": f"{', '.join(self.math[:-1])} ⊢ {self.math[-1]}.",
            "structured": "\n".join([*facts, f"conclusion: {self.structured[-1]}"]),
        }


def _prose(statements: Sequence[str], therefore: str) -> str:
    sentences = [*statements[:-1], therefore + statements[-1]]
    return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)
