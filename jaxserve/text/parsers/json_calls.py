"""Formats of tool calls whose arguments are one JSON object."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from jaxserve.api.sampling_params import Grammar
from jaxserve.text.parsers.calls import Call, CallFormat, json_call, json_members, skip_object, skip_string
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function, Tools


@dataclass(frozen=True, kw_only=True)
class _LaidOut(CallFormat):
    layout: str
    """A call's body, with NAME and ARGUMENTS in their places."""

    def example(self, name: str, key: str, value: str) -> str:
        return self.layout.replace("NAME", name).replace("ARGUMENTS", f'{{"{key}": "{value}"}}')

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[str | None]:
        while (mark := (yield from scanner.until(('"', self.end, self.begin), sink))) == '"':
            yield from skip_string(scanner, sink)
        return mark

    def body_grammar(self, lark: Lark, function: Function) -> str:
        before, _, after = self.layout.partition("ARGUMENTS")
        return f"{lark.text(before.replace('NAME', function.name))} {lark.arguments(function)} {lark.text(after)}"


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(_LaidOut):
    """The body is an object with the name and the arguments."""

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        try:
            members = json_members(body.strip().removeprefix("".join(self.inner)))
            given = members.get("arguments") or members.get("parameters")
            if given is None and members.keys() - {"name", "type", "id"}:  # It has them in some other way.
                return None
            arguments: Any = b"{}" if given is None or bytes(given) == b"null" else bytes(given)
            if arguments.startswith(b'"'):  # Some models write the object as a string, as OpenAI's API does.
                arguments = msgspec.json.decode(arguments).encode()
            return json_call(msgspec.json.decode(members["name"], type=str), arguments.decode(), functions)
        except (KeyError, ValueError, RecursionError):
            return None


@dataclass(frozen=True, kw_only=True)
class BareCalls(ObjectCalls):
    """Objects with no marks around them, at the start of the answer or after `begin`."""

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[str | None]:
        """From after the opening brace."""
        return self.end if (yield from skip_object(scanner, sink)) else None

    def grammar(self, lark: Lark, tools: Tools, schema: Any, reasoning: Reasoning | None) -> Grammar:
        call = lark.rule(" | ".join(self.body_grammar(lark, each) for each in tools.functions.values()))
        calls = f"({lark.text(self.begin)})? {call} {f'({lark.text(self.between)} {call})*' * tools.parallel}"
        if tools.required:
            return lark.grammar(calls)
        other = lark.without(self.begin, not_first="{") if schema is None else lark.json(schema, "the answer")
        return lark.grammar(f"{other} | {calls}")


@dataclass(frozen=True, kw_only=True)
class NamedCalls(_LaidOut):
    """The name stands outside the JSON, before or after a separator."""

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        before, between, after = (part.strip() for part in re.split("NAME|ARGUMENTS", self.layout))
        name, _, arguments = body.strip().removeprefix(before).removesuffix(after).partition(between)
        return json_call(name.strip(), arguments.strip(), functions)
