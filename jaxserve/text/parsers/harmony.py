"""gpt-oss's output: a run of messages, each with a header that names its channel and, for a call, its recipient."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.api.sampling_params import Grammar
from jaxserve.text.parsers.calls import Call, CallFormat, json_call, skip_string
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function, Tools

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
STOPS = ("<|return|>", "<|call|>")
TURN = f"{START}assistant"
"""A prompt ends with this, in the middle of a header."""
ANALYSIS = Reasoning(f"{CHANNEL}analysis{MESSAGE}", END, recurs=True)

_ENDS, _ALL, _TO = (END, *STOPS), (*MARKS, *STOPS), "to="
_FIELDS = re.compile(
    r"(?:\s|<\|start\|>\s*(?:assistant)?|<\|channel\|>\s*(?:analysis|commentary|final)?|<\|constrain\|>\s*\w*|to=\w+)*+"
)
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"to=(?!(?:assistant|user|all)\b)([\w./:-][\w./: -]*)")


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(CallFormat):
    """A body is a whole message. The model stops after one call, and the token that it stops at is not in the text."""

    @property
    def marks(self) -> list[str]:
        return list(MARKS)

    def signs(self, name: str, key: str, value: str) -> list[str]:
        return [f"{_TO}functions.{name}{mark}" for mark in (CHANNEL, CONSTRAIN)]

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        header, found, arguments = body.partition(MESSAGE)
        if not found:
            header, brace, rest = body.partition("{")
            arguments = brace + rest
        if not (recipient := _RECIPIENT.search(header)):
            return None
        words = f"{recipient[1].removeprefix('functions.')} "  # The name, and perhaps a type such as `json`.
        name = max((name for name in functions if words.startswith(f"{name} ")), key=len, default="")
        return json_call(name, arguments.strip(), functions)

    def body_grammar(self, lark: Lark, function: Function) -> str:
        to, channel = lark.text(f" {_TO}functions.{function.name}"), lark.text(f"{CHANNEL}commentary")
        typed = lark.rule(f'" "? {lark.text(f"{CONSTRAIN}json")}')
        header = f'({channel} {to} {typed}? | {to} {channel} ({typed} | " json")?)'
        return f"{header} {lark.text(MESSAGE)} {lark.arguments(function)}"

    def grammar(self, lark: Lark, tools: Tools, schema: Any, reasoning: Reasoning | None) -> Grammar:
        """It covers the reasoning too, since a header must be written after that."""
        call = lark.rule(" | ".join(self.body_grammar(lark, each) for each in tools.functions.values()))
        text, then = lark.without(*_ALL), lark.text(END + TURN)
        answer = text if schema is None else lark.json(schema, "the answer")
        if reasoning is not None and reasoning.state == "closed":  # The prompt has begun the answer.
            return lark.grammar(f"{then} {call}" if tools.required else f"{answer} | {then} {call}")
        choices = [call]
        if not tools.required:
            choices.append(f"{_final_header(lark)} {answer}")
        if not tools.required and schema is None:
            choices.append(f"{lark.text(f'{CHANNEL}commentary{MESSAGE}')} {_text_then_turn(lark)} {call}")
        return lark.grammar(f"{_analysis(lark, reasoning)} ({' | '.join(choices)})")


def has_channels(reasoning: Reasoning | None) -> bool:
    return reasoning is not None and reasoning.begin == ANALYSIS.begin


def lead_grammar(tokens: Mapping[str, int], reasoning: Reasoning) -> Grammar:
    """All that comes before the first character of the answer."""
    lark = Lark(tokens)
    return lark.grammar(f"{_analysis(lark, reasoning)} {_final_header(lark)}")


def _analysis(lark: Lark, reasoning: Reasoning | None) -> str:
    if reasoning is None:
        return ""
    rest = _text_then_turn(lark)
    return rest if reasoning.state == "open" else f"({lark.text(reasoning.begin)} {rest})?"


def _text_then_turn(lark: Lark) -> str:
    return f"{lark.through(END, but=_ALL)} {lark.text(TURN)}"


def _final_header(lark: Lark) -> str:
    return lark.text(f"{CHANNEL}final{MESSAGE}")


@dataclass(frozen=True)
class Messages:
    """Reads an output. `thought` and `content` are called for each message, and give the sink for its text."""

    scanner: Scanner
    thought: Callable[[], Sink]
    content: Callable[[], Sink]
    add_call: Callable[[str], bool]
    recurs: bool
    """If not, the message on the channel `final` runs to the end, whatever it spells."""

    def read(self, *, in_analysis: bool) -> Reading[None]:
        scanner, space = self.scanner, list[str]()
        if in_analysis:
            yield from self._read_text(self.thought())
        elif not (yield from self._header_comes(space.append)):
            (sink := self.content())("".join(space))
            yield from self._read_text(sink)
        while not (yield from scanner.at_end(lambda _: None)):
            if (yield from self._header_comes(lambda _: None)):
                yield from self._read_message()
            else:
                yield from self._read_text(self.content())

    def _header_comes(self, sink: Sink) -> Reading[bool]:
        for mark in (START, CHANNEL, CONSTRAIN, MESSAGE, _TO):
            if (yield from self.scanner.comes(mark, sink)):
                return True
        return False

    def _read_message(self) -> Reading[None]:
        scanner, raw = self.scanner, list[str]()
        yield from scanner.takes(START, raw.append)
        mark = yield from scanner.until((MESSAGE, START, *_ENDS), raw.append)
        header = "".join(raw)
        if mark == START:
            scanner.put_back(mark)
        if _RECIPIENT.search(header, 0, len(header.partition("{")[0])) and not _is_prose(header, mark):
            if mark == MESSAGE:
                raw.append(mark)
                yield from self._read_arguments(raw.append)
            if not self.add_call(message := "".join(raw)):
                self.content()(message.removeprefix(TURN))
            return
        channel = found[1] if (found := _CHANNEL.search(header)) else None
        sink = self.thought() if channel == "analysis" else self.content()
        rest = _after_fields(header) if header.startswith("<|") or mark == MESSAGE else header
        if mark != MESSAGE or len(rest.split()) > 1:  # One stray word is a damaged field. More is the model's text.
            sink(re.sub("|".join(map(re.escape, MARKS)), "", rest))
        if mark == MESSAGE and channel == "final" and not self.recurs:
            yield from scanner.until((), sink)
        elif mark == MESSAGE:
            yield from self._read_text(sink)

    def _read_text(self, sink: Sink) -> Reading[None]:
        """To the end of the message, or to the next header if the model leaves that end out."""
        while (mark := (yield from self.scanner.until(_ALL, sink))) in (MESSAGE, CONSTRAIN):
            pass
        if mark in (START, CHANNEL):
            self.scanner.put_back(mark)

    def _read_arguments(self, sink: Sink) -> Reading[None]:
        while (mark := (yield from self.scanner.until(('"', START, CHANNEL, *_ENDS), sink))) == '"':
            yield from skip_string(self.scanner, sink)
        if mark in (START, CHANNEL):
            self.scanner.put_back(mark)


def _after_fields(header: str) -> str:
    return header[next(_FIELDS.finditer(header)).end() :]


def _is_prose(header: str, mark: str | None) -> bool:
    """A header that never ended holds the message's text, where `to=` names no recipient."""
    return mark != MESSAGE and _TO not in header[: len(header) - len(_after_fields(header))]
