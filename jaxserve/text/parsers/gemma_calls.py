"""Gemma 4's tool calls. Arguments are like JSON, but keys are bare and a string stands unescaped between marks."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.text import json_schemas
from jaxserve.text.json_schemas import Schema
from jaxserve.text.parsers.calls import Call, CallFormat, json_call, skip_string
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function

QUOTE = '<|"|>'
_PIECE = re.compile(
    r'\s*+(?:<\|"\|>(?P<string>.*?)<\|"\|>|(?P<json>"(?:[^"\\]|\\.)*+"|[{}\[\],:])'
    r'|(?P<key>[^{}\[\],:"<]++)(?=:)|(?P<word>[\w.+-]++)(?=\s*+[,\]}]))',
    re.DOTALL,
)
_SPELLINGS = {",": ", ", ":": ": ", "None": "null"}
"""The first of Gemma's templates show a null as Python does."""
_BARE_KEY = r"[A-Za-z0-9_$@.-]+"
_MOST_LEVELS, _MOST_ITEMS = 12, 64
"""Of a schema that is followed in Gemma's notation, and of a count on a list."""


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    """Any value may also be plain JSON, which is how a grammar enforces what it cannot in Gemma's notation."""

    def example(self, name: str, key: str, value: str) -> str:
        return f"call:{name}{{{key}:{QUOTE}{value}{QUOTE}}}"

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[str | None]:
        while (mark := (yield from scanner.until((QUOTE, '"', self.end, self.begin), sink))) in (QUOTE, '"'):
            if mark == QUOTE:
                sink(mark)
                sink((yield from scanner.until((QUOTE,), sink)) or "")
            else:
                yield from skip_string(scanner, sink)
        return mark

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        name, brace, rest = body.strip().removeprefix("call:").partition("{")
        text, at, pieces = brace + rest, 0, []
        while at < len(text):
            if not (piece := _PIECE.match(text, at)):
                return None
            if plain := piece["json"] or piece["word"]:
                pieces.append(_SPELLINGS.get(plain, plain))
            else:
                pieces.append(json.dumps(piece["key"].strip() if piece["key"] else piece["string"], ensure_ascii=False))
            at = piece.end()
        return json_call(name.strip(), "".join(pieces), functions)

    def body_grammar(self, lark: Lark, function: Function) -> str:
        root = function.parameters if function.strict else {}
        arguments = _Values(lark, root, function.name).object(json_schemas.target(root, root), 0)
        return f"{lark.text(f'call:{function.name}')} {arguments or lark.arguments(function)}"


class _Values:
    """Expressions for the parts of one schema. Each method but `value` gives None for what only JSON can enforce."""

    def __init__(self, lark: Lark, root: Schema, owner: str) -> None:
        self._lark, self._root, self._owner = lark, root, owner
        self._known: dict[int, str] = {}

    def value(self, part: Any, level: int) -> str:
        schema = json_schemas.target(part, self._root)
        if not json_schemas.without_notes(schema):
            return self._anything()
        if not isinstance(part, dict):
            return self._json(part)
        if id(schema) not in self._known:
            self._known[id(schema)] = ""  # Where it refers to itself, the rest is JSON.
            own = self._native(schema, level + 1) if level < _MOST_LEVELS else None
            self._known[id(schema)] = self._lark.rule(own) if own else self._json(part)
        return self._known[id(schema)] or self._json(part)

    def object(self, schema: Schema, level: int) -> str | None:
        rules = _rules(schema)
        properties, required = rules.pop("properties", {}), rules.pop("required", [])
        others = rules.pop("additionalProperties", True)
        if rules not in ({}, {"type": "object"}) or not isinstance(properties, dict) or not isinstance(required, list):
            return None
        if {*map(type, required)} - {str}:
            return None
        if not properties and not required:
            return '"{" "}"' if others is False else self._map(self.value(others, level))
        members = [  # In the order in which the chat template shows them, and so the model writes them.
            (f'{self._key(key)} ":" {self.value(properties.get(key, others), level)}', key in required)
            for key in sorted(dict.fromkeys([*properties, *required]), key=str.lower)
        ]
        return f'"{{" {self._some(members)}{"?" * (not required)} "}}"'

    def _native(self, schema: Schema, level: int) -> str | None:
        match _rules(schema):
            case {"anyOf": [_, *_] as choices, **rest} | {"allOf": [_] as choices, **rest} if not rest:
                return " | ".join(self.value(choice, level) for choice in choices)
            case {"type": [_, *_] as kinds, **rest} if not rest.keys() & {"enum", "const"}:
                typed = [{"type": kind} if kind == "null" else rest | {"type": kind} for kind in kinds]
                if rest.keys() <= {"items", "properties", "required", "additionalProperties"}:
                    return " | ".join(self._native(each, level) or self._json(each) for each in typed)
            case {"type": "string", **rest} if not rest:
                return self._string()
            case {"type": "object"}:
                return self.object(schema, level)
            case {"type": "array", **rest} if rest.keys() <= {"items", "minItems", "maxItems"}:
                return self._array(rest, level)
            case {"enum": list()} | {"const": _}:
                return self._listed(schema)
        return None

    def _array(self, rules: Schema, level: int) -> str | None:
        least, most, items = rules.get("minItems", 0), rules.get("maxItems", _MOST_ITEMS), rules.get("items", {})
        if {type(least), type(most)} != {int} or not 0 <= least <= most <= _MOST_ITEMS or not isinstance(items, dict):
            return None
        if most == 0:
            return None
        item, limit = self.value(items, level), most - 1 if "maxItems" in rules else ""
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{limit}}}'
        return f'"[" ({item} {more}){"?" * (least == 0)} "]"'

    def _listed(self, schema: Schema) -> str | None:
        try:
            values = json_schemas.listed_values(schema, self._root)
        except TypeError:
            return None
        if any(isinstance(value, str) and QUOTE in value for value in values):
            return None
        words = (f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value) for value in values)
        return " | ".join(map(self._lark.text, words))

    def _some(self, members: list[tuple[str, bool]]) -> str:
        """At least one, and all that are required. Halving keeps the rules few and their chains short."""
        if len(members) == 1:
            return self._lark.rule(members[0][0])
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        (left, right), (needs_left, needs_right) = map(self._some, halves), (any(r for _, r in h) for h in halves)
        return self._lark.rule(f'{left} ("," {right}){"?" * (not needs_right)}' + f" | {right}" * (not needs_left))

    def _anything(self) -> str:
        scalar = self._lark.json({"type": ["number", "boolean", "null"]}, "any value")
        return self._lark.recursive(
            "any_value", lambda own: f'{self._string()} | {scalar} | "[" ({own} ("," {own})*)? "]" | {self._map(own)}'
        )

    def _map(self, value: str) -> str:
        member = self._lark.rule(f'(/{_BARE_KEY}/ | {self._string()}) ":" {value}')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _string(self) -> str:
        return f"{self._lark.text(QUOTE)} {self._lark.through(QUOTE)}"

    def _key(self, key: str) -> str:
        is_bare = re.fullmatch(r"[\w$@.-]+( [\w$@.-]+)*", key)
        return self._lark.text(key if is_bare else json.dumps(key, ensure_ascii=False))

    def _json(self, part: Any) -> str:
        return self._lark.json(json_schemas.standing_alone(part, self._root), self._owner)


def _rules(schema: Schema) -> Schema:
    plain = json_schemas.without_notes(schema)
    return {keyword: value for keyword, value in plain.items() if keyword not in ("$defs", "definitions", "$schema")}
