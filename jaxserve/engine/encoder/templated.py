"""Pairs and conversations that are scored through a chat template. Their text never gives control tokens."""

import functools
from typing import Any

from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.errors import InvalidArgumentError

SAMPLE_TEXTS = ("a", "7 7")


class Templated:
    """The tokens of some messages, with as much of `tokenizers.Encoding` as an intake reads."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, messages: list[dict[str, Any]], limit: int) -> None:
        self._tokenizer, self._messages, self._limit = tokenizer, messages, limit
        self._variables = {"add_generation_prompt": False, "chat_template": template}
        self.ids = self._encode(messages)
        self.type_ids = [0] * len(self.ids)
        if len(self.ids) > limit and (least := len(self._samples[0])) > limit:
            raise InvalidArgumentError(
                f"The template and the instruction take {least} tokens, and the limit is {limit}, which leaves no room "
                "for the text. Shorten the instruction, or raise context_length."
            )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sequence_ids(self) -> list[int | None]:
        """None for what the template puts after any text, which is never cut: the score is read there."""
        return owners_before_closing(len(self), *self._samples, self._limit)

    @functools.cached_property
    def _samples(self) -> tuple[list[int], list[int]]:
        one, other = (
            self._encode([each if each["role"] == "system" else each | {"content": text} for each in self._messages])
            for text in SAMPLE_TEXTS
        )
        return one, other

    def _encode(self, messages: list[dict[str, Any]]) -> list[int]:
        text, encode = self._tokenizer.render_chat(messages, None, self._variables)
        return encode(text)


def owners_before_closing(length: int, one: list[int], other: list[int], limit: int) -> list[int | None]:
    """0 for each token, but None for the ending that a template gave both of the `SAMPLE_TEXTS`."""
    pairs = enumerate(zip(one[::-1], other[::-1], strict=False))
    closing = min(next((count for count, pair in pairs if pair[0] != pair[1]), 0), limit)
    return [*[0] * (length - closing), *[None] * closing]
