"""Telling a model's reasoning from its answer, as DeepSeek-R1 writes them."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.checkpoint.tokenizer import Tokenizer

START, END = "<think>", "</think>"


class Reasoning(NamedTuple):
    tokenizer: Tokenizer
    open: bool
    """The output begins as reasoning. A template turns that off by ending the prompt with the closing mark."""

    @classmethod
    def after(cls, prompt: Sequence[int], tokenizer: Tokenizer) -> "Reasoning":
        return cls(tokenizer, not tokenizer.decode(prompt[-len(END) - 4 :]).rstrip().endswith(END))

    def split(self, text: str, ids: list[int], finished: bool) -> dict[str, str]:
        """Both parts only ever grow along a stream."""
        thought, ended, answer = text.partition(END) if self.open else ("", END, text)
        mark = self.tokenizer.special_id(END)
        if not ended and mark in ids:  # A special token, which the text leaves out.
            length = len(self.tokenizer.decode(ids[: ids.index(mark)], skip_special=True))
            thought, ended, answer = text[:length], END, text[length:]
        thought = thought.lstrip()
        if not (finished or ended):
            unsure = max(size for size in range(len(END)) if thought.endswith(END[:size]))
            thought = "" if START.startswith(thought) else thought[: len(thought) - unsure]
        return {
            "reasoning_content": thought.removeprefix(START).strip(),
            "content": answer.lstrip() if self.open else answer,
        }
