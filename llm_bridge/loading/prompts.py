"""Turn texts into token ids: a suffix, a chat template and one BOS policy. Nothing is cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from llm_bridge.loading.continuations import Lead
from stats.errors import InputError, require_choice

BOS_POLICIES = ("tokenizer", "always", "never")

_REPLY = "PLACEHOLDER0REPLY"
_TEMPLATE_DATE = datetime(2024, 7, 26)
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdeFHIjmMpSTuwxXyYzZ", "-d", "-m")]


def _with_fixed_date(template: str) -> str:
    """A macro hides the `strftime_now` of transformers, which passes a template no functions."""
    filters = [f"replace({code!r}, {_TEMPLATE_DATE.strftime(code)!r})" for code in _DATE_CODES]
    body = "{{ format | " + " | ".join(filters) + " }}"
    macro = "{% macro strftime_now(format) %}" + body + "{% endmacro %}\n"
    return macro + template if "strftime_now" in template else template


def _without_appended(ids: list[int], added: Sequence[int]) -> list[int]:
    written = [at for at, is_added in enumerate(added) if not is_added]
    return ids[: written[-1] + 1] if written else ids[:1]


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    bos: str = "tokenizer"
    chat_template: bool = False
    suffix: str = ""

    def __post_init__(self) -> None:
        require_choice("BOS policy", self.bos, BOS_POLICIES)
        if not isinstance(self.suffix, str):
            raise InputError(f"The suffix is a text, not {self.suffix!r}.")

    def _rendered(self, tokenizer: Any, texts: Sequence[str], *, finished: bool) -> list[str]:
        if not tokenizer.chat_template:
            raise InputError("This tokenizer has no chat template. Name a chat model.")
        reply = [{"role": "assistant", "content": _REPLY}] if finished else []
        return tokenizer.apply_chat_template(
            [[{"role": "user", "content": text + self.suffix}, *reply] for text in texts],
            chat_template=_with_fixed_date(tokenizer.get_chat_template()),
            tokenize=False,
            add_generation_prompt=not finished,
            **({"enable_thinking": False} if finished else {}),
        )

    def write(self, tokenizer: Any, texts: Sequence[str]) -> list[str]:
        """Each text with its suffix, and in the chat template."""
        if self.chat_template:
            return self._rendered(tokenizer, texts, finished=False)
        return [text + self.suffix for text in texts]

    def leads(self, tokenizer: Any, texts: Sequence[str]) -> list[Lead]:
        """What comes before each text's answer. In a chat, that is the start of a finished turn,
        which unlike the prompt for one has no open block of thoughts."""
        written = self.write(tokenizer, texts)
        if not self.chat_template:
            return [*map(Lead.ending_as_written if self.suffix.endswith(" ") else Lead, written)]
        turns = [
            turn.rpartition(_REPLY) for turn in self._rendered(tokenizer, texts, finished=True)
        ]
        return [
            Lead.ending_as_written(before) if reply else Lead(prompt)
            for (before, reply, _), prompt in zip(turns, written, strict=True)
        ]

    def with_bos(self, tokenizer: Any, ids: list[int]) -> list[int]:
        """`ids` with one BOS in front or with none, as the policy says."""
        bos = tokenizer.bos_token_id
        if self.bos == "always" and bos is None:
            raise InputError("This tokenizer has no BOS token to add. Use the policy tokenizer.")
        start = next((at for at, token in enumerate(ids) if token != bos), len(ids))
        wanted = self.bos == "always" or (self.bos == "tokenizer" and start > 0)
        return [bos, *ids[start:]] if wanted else ids[start:]

    def encode(self, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_written(tokenizer, self.write(tokenizer, texts))

    def encode_written(self, tokenizer: Any, written: Sequence[str]) -> list[list[int]]:
        """Each ends with its own last token, also if the tokenizer appends EOS."""
        encoded = tokenizer(
            written,
            add_special_tokens=not self.chat_template,  # a template writes its own
            return_special_tokens_mask=True,
            verbose=False,
        )
        both = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        return [self.with_bos(tokenizer, _without_appended(ids, added)) for ids, added in both]


PLAIN = PromptFormat()


def why_not_runnable(ids: Sequence[int], config: Any) -> str | None:
    """The end of a sentence that names the text. `config` is the model's text configuration."""
    limit = getattr(config, "max_position_embeddings", None)
    if not ids:
        return "has no tokens: it is empty, or the tokenizer's files are."
    if limit and 0 < limit < len(ids):
        return f"has {len(ids)} tokens, and the model takes {limit}."
    if max(ids) >= config.vocab_size:
        return f"has the token id {max(ids)}, which the model lacks. Use its own tokenizer."
    return None


def require_runnable(prompts: Sequence[Sequence[int]], config: Any) -> None:
    for index, ids in enumerate(prompts):
        if problem := why_not_runnable(ids, config):
            raise InputError(f"Text {index} {problem}")
