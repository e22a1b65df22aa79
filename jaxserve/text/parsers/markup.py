"""How one model marks its reasoning and its tool calls, as its chat template shows or the options say."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.api import checks
from jaxserve.api.options import TOOL_CALL_PARSERS
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.errors import InvalidArgumentError
from jaxserve.text.parsers import harmony
from jaxserve.text.parsers.calls import CallFormat
from jaxserve.text.parsers.formats import call_formats
from jaxserve.text.parsers.reasoning import Reasoning

_SUFFIX = re.compile(r"<(?:/think|tool_calls)(:\w+)>")
_THREE_EFFORTS = {"none": "no_think", "minimal": "low", "medium": "high", "xhigh": "high", "max": "high"}
"""OpenAI's levels, for a template that knows only no_think, low and high."""
_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
"""gpt-oss knows low, medium and high, and its template prints whatever it is given."""
_EFFORTS = (*_THREE_EFFORTS, "low", "high")
_SWITCH = re.compile(r"(?<![.'\"\w])(?:enable_)?thinking is (?:un|not )?defined|\benable_thinking\b")
_PROMPT_TAIL = 32
"""Tokens that hold a mark and the white space after it, however they are cut."""
_EXAMPLE = ("look_up", "place", "Oslo")
_OWN_MARKS = {
    "gpt-oss": harmony.ANALYSIS,
    "gemma4": Reasoning("<|channel>", "<channel|>", label="thought", recurs=True),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
}
"""Of the reasoning parsers that do not look for `<think>`."""


class Markup:
    def __init__(self, tokenizer: Tokenizer, reasoning_parser: str, tool_call_parser: str) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.pretrained.chat_template)
        shown = _with_a_call(tokenizer) if "tool_call" in template else ""
        found = _SUFFIX.search(" ".join([shown, template, *tokenizer.pretrained.get_added_vocab()]))
        suffix = found[1] if found else ""

        formats = call_formats(suffix)
        own = _format_of(formats, shown)
        chosen = own if tool_call_parser == "auto" else TOOL_CALL_PARSERS.get(tool_call_parser)
        think = Reasoning(f"<think{suffix}>", f"</think{suffix}>")
        self._has_channels = harmony.CHANNEL in template and harmony.MESSAGE in template
        if reasoning_parser != "auto":
            self._marks = None if reasoning_parser == "none" else _OWN_MARKS.get(reasoning_parser, think)
        elif chosen == "gpt-oss" or self._has_channels:
            self._marks = harmony.ANALYSIS
        else:
            known = (marks for marks in (_OWN_MARKS["gemma4"], _OWN_MARKS["mistral"]) if marks.end in template)
            self._marks = next(known, think if "</think" in template else None)
        if harmony.has_channels(self._marks) and tool_call_parser == "auto" and chosen:
            chosen = "gpt-oss"
        if chosen and self._marks and (chosen == "gpt-oss") != harmony.has_channels(self._marks):
            raise InvalidArgumentError(
                f"reasoning_parser is {reasoning_parser} and tool_call_parser is {tool_call_parser}, but gpt-oss's "
                "format goes with no other. Set both to gpt-oss, or one to none."
            )
        self.calls = None if chosen is None else formats[chosen]
        used = [own, chosen, "gpt-oss" if harmony.has_channels(self._marks) else None]
        self._stops = {stop for name in used if name for stop in formats[name].stops}

        self._always_reasons = reasoning_parser == "deepseek-r1"
        self._efforts = _THREE_EFFORTS if "no_think" in template else _HARMONY_EFFORTS if self._has_channels else {}
        self._reads_effort, switch = "reasoning_effort" in template, _SWITCH.search(template)
        self._switch = switch and switch[0].split()[0]
        self.names = {"tool_calls": chosen, "reasoning": self._marks and self._marks.begin + self._marks.label}

    def end_ids(self, named: frozenset[int], vocab_size: int) -> frozenset[int]:
        """The tokens that end an output: those that the checkpoint has `named`, and the format's own."""
        added = self._tokenizer.pretrained.get_added_vocab()
        own = {added[stop] for stop in self._stops if added.get(stop, vocab_size) < vocab_size}
        if own and self._stops.issuperset(harmony.STOPS):  # There it ends only a message, though it ends Phi's turn.
            named -= {added.get(harmony.END)}
        return named | own

    def special_marks(self, *, calls: bool) -> frozenset[int]:
        """The ids of the marks that decoding would leave out, but that the parser must see."""
        marks = self.calls.marks if calls and self.calls else []
        if self._marks is not None:
            marks += harmony.MARKS if harmony.has_channels(self._marks) else (self._marks.begin, self._marks.end)
        return frozenset(id_ for id_ in map(self._tokenizer.special_id, marks) if id_ is not None)

    def reasoning_after(self, prompt: Sequence[int], begun: str, *, chat: bool) -> Reasoning | None:
        """`begun` is the text of a message that the output continues."""
        if (marks := self._marks) is None:
            return None
        tail = self._tokenizer.decode(prompt[-_PROMPT_TAIL:]).rstrip()
        if harmony.has_channels(marks):
            if tail.endswith(marks.begin):
                return marks._replace(state="open")
            in_header = tail.endswith(harmony.TURN) or (chat and not begun and not tail.endswith(harmony.MESSAGE))
            return marks._replace(state="optional" if in_header else "closed")
        if tail.endswith(marks.end) or marks.end in begun:
            return marks._replace(state="closed")
        if tail.endswith(marks.begin + marks.label) or marks.begin in begun or self._always_reasons:
            return marks._replace(state="open")
        return marks._replace(state="optional" if chat and not begun else "closed")

    def effort_variables(self, level: str) -> dict[str, Any]:
        """What tells the template of a `reasoning_effort`. Where it has only a switch, all levels but one mean on."""
        variables: dict[str, Any] = {"reasoning_effort": self._efforts.get(level, level)}
        if self._reads_effort and not self._has_channels:
            return variables
        checks.choice("reasoning_effort", level, _EFFORTS)
        if self._switch:
            return variables | {self._switch: level != "none"}
        if level == "none" and (self._marks or self._has_channels):
            raise InvalidArgumentError("reasoning_effort is none, but the chat template cannot turn reasoning off.")
        return variables


def _format_of(formats: Mapping[str, CallFormat], shown: str) -> str | None:
    """`shown` is a prompt that holds the example of a call."""
    signs = [(name, sign) for name, form in formats.items() for sign in form.signs(*_EXAMPLE)]
    alike = [(name, sign) for name, sign in signs if _squeezed(sign) in _squeezed(shown)]
    return max(alike, key=lambda pair: pair[1] in shown)[0] if alike else None  # GLM's differ only in spaces.


def _with_a_call(tokenizer: Tokenizer) -> str:
    """The prompt of a conversation in which the model has called a tool. Empty if the template cannot show one."""
    name, key, value = _EXAMPLE
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": json.dumps({key: value})}}
    messages: list[Any] = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "Where."}}}
    tool = {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}
    for tools in ([tool], None):  # Some templates show calls, but take the tools in a system message.
        with contextlib.suppress(InvalidArgumentError):
            return tokenizer.render_chat(messages, tools, {"add_generation_prompt": False})[0]
    return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())
