"""What every format of tool calls has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from jaxserve.api.sampling_params import Grammar
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function, Tools

json_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
"""The values stay as they were written, so no number is rounded."""


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as `opens`, then `begin`, a body and `end` for each, and then `closes`."""

    begin: str
    end: str
    opens: str = ""
    closes: str = ""
    inner: tuple[str, ...] = ()
    """The marks within a body."""
    between: str = ""
    """What the model writes between two calls."""
    padding: str = ""
    """What it writes after `opens` and before `closes`."""
    aliases: tuple[str, ...] = ()
    """What models write in place of the first mark."""
    stops: tuple[str, ...] = ()
    """The tokens with which the model ends its turn, where a checkpoint may not name them all."""

    @property
    def marks(self) -> list[str]:
        return [mark for mark in (self.opens, self.begin, *self.aliases, *self.inner, self.end, self.closes) if mark]

    @property
    def first_marks(self) -> tuple[str, ...]:
        return (self.opens or self.begin, *self.aliases)

    def example(self, name: str, key: str, value: str) -> str:
        """The body of a call with one string as its argument."""
        raise NotImplementedError

    def signs(self, name: str, key: str, value: str) -> list[str]:
        """A chat template of this format writes one of these for that call."""
        return [self.example(name, key, value) + self.end]

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[str | None]:
        """Gives `sink` a body, and takes the mark after it: `end`, or another call's `begin` if this one is unfinished.

        A mark inside a value does not count.
        """
        raise NotImplementedError

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        """None unless it is a well-formed call of one of `functions`."""
        raise NotImplementedError

    def body_grammar(self, lark: Lark, function: Function) -> str:
        """For a call of `function`, with arguments that follow its schema if it is `strict`."""
        raise NotImplementedError

    def calls_grammar(self, lark: Lark, tools: Tools) -> str:
        """For all the calls of an answer, from after the first mark."""
        bodies = (self.body_grammar(lark, each) for each in tools.functions.values())
        call = f"{lark.rule(' | '.join(bodies))} {lark.text(self.end)}"
        begin, padding = lark.text(self.begin), lark.text(self.padding)
        calls = f"{call} {f'({lark.text(self.between)} {begin} {call})*' * tools.parallel}"
        return f"{padding} {begin} {calls} {padding} {lark.text(self.closes)}" if self.opens else calls

    def grammar(self, lark: Lark, tools: Tools, schema: Any, reasoning: Reasoning | None) -> Grammar:
        """For the answer, which comes after any `reasoning`."""
        marks, calls = self.first_marks, lark.rule(self.calls_grammar(lark, tools))
        at_once = f"({' | '.join(map(lark.text, marks))}) {calls}"
        if tools.required:
            return lark.grammar(at_once)
        if schema is not None:
            return lark.grammar(f"{lark.json(schema, 'the answer')} | {at_once}")
        leads = (lark.through(mark, but=tuple(other for other in marks if other != mark)) for mark in marks)
        return lark.grammar(f"{lark.without(*marks)} | ({' | '.join(leads)}) {calls}")


def json_call(name: str, arguments: str, functions: Mapping[str, Function]) -> Call | None:
    """None unless `arguments` is a JSON object and `name` is one of `functions`."""
    try:
        json_members(arguments)
    except (ValueError, RecursionError):
        return None
    return Call(name, arguments) if name in functions else None


def skip_object(scanner: Scanner, sink: Sink, breaks: tuple[str, ...] = ()) -> Reading[bool]:
    """Gives `sink` the rest of an object, after its opening brace. False if the text ends or one of `breaks` comes."""
    depth = 1
    while depth and (mark := (yield from scanner.until(('"', "{", "}", *breaks), sink))):
        if mark in breaks:
            scanner.put_back(mark)
            break
        if mark == '"':
            yield from skip_string(scanner, sink)
        else:
            sink(mark)
            depth += 1 if mark == "{" else -1
    return not depth


def skip_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Gives `sink` the whole of a JSON string, whose opening quote has just been taken. None spans two lines."""
    sink('"')
    while mark := (yield from scanner.until(("\\\\", '\\"', '"', "\n"), sink)):
        sink(mark)
        if mark in ('"', "\n"):
            return
