"""How an answer follows its text: with a space or without, and as which tokens."""

import re
import unicodedata
from typing import Any

# Thai, Lao, Tibetan, Myanmar and Khmer; and the scripts and signs of Chinese and Japanese.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uff00-\uffef\U00020000-\U0003ffff]")


def spaced(answer: str, written: str) -> str:
    """Spreadsheets drop leading spaces, so an answer gets one wherever a writer would put one.

    >>> spaced("is", "The key"), spaced("'s", "The key"), spaced("是", "钥匙"), spaced("is", "key ")
    (' is', "'s", '是', 'is')
    >>> spaced("24", "答案是"), spaced("-3", "It is")
    ('24', ' -3')
    """
    first, last = answer[0], written[-1:] or " "
    is_punctuation = unicodedata.category(first).startswith("P") and not re.match(r"-\d", answer)
    joins = first.isspace() or last.isspace() or is_punctuation
    return answer if joins or UNSPACED.match(first) or UNSPACED.match(last) else f" {answer}"


def answer_tokens(tokenizer: Any, written: str, answer: str) -> list[int]:
    """Where the join would change the text's last token, the text keeps the one that it had."""

    def tokens(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    continuation = spaced(answer.rstrip(), written)
    before, joined = tokens(written), tokens(written + continuation)
    return joined[len(before) :] if joined[: len(before)] == before else tokens(continuation)


def runs_on(answer: str, following: str) -> bool:
    """Whether what follows an answer makes it another number or word.

    >>> runs_on("2", "4"), runs_on("2", "."), runs_on("cat", "s"), runs_on("2", "个")
    (True, False, True, False)
    """
    join = answer[-1:] + following[:1]
    return bool(re.fullmatch(r"\d\d|[^\W\d_]{2}", join)) and not UNSPACED.search(join)
