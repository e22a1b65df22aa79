"""Tool calls with each argument between tags. A value is mostly bare, so that its type comes from the schema."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from jaxserve.errors import InvalidArgumentError
from jaxserve.text import json_schemas
from jaxserve.text.json_schemas import Schema
from jaxserve.text.parsers.calls import Call, CallFormat
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function

_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
_STRING, _NULL = {"type": "string"}, {"type": "null"}
_PYTHON = re.compile(r"True|False|None|\[.*\]|\{.*\}", re.DOTALL)


class _Pair(NamedTuple):
    before_key: str
    before_value: str
    before_end: str
    ends: str
    """The mark that a value cannot hold."""
    after_end: str


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    """The layouts have NAME, KEY and VALUE in their places. White space between marks is free when they are read."""

    head: str
    pair: str
    """One argument."""
    tail: str = ""
    pythonic: bool = False
    """Its templates print a value as Python does, such as `True`, and so the model writes that too."""

    def example(self, name: str, key: str, value: str) -> str:
        return self.head.replace("NAME", name) + self.pair.replace("KEY", key).replace("VALUE", value) + self.tail

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[str | None]:
        marks = self._pair
        while (mark := (yield from scanner.until((marks.before_key, self.end, self.begin), sink))) == marks.before_key:
            sink(mark)
            sink((yield from scanner.until((marks.ends,), sink)) or "")
        return mark

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        marks, (before_name, after_name) = self._pair, self.head.split("NAME")
        head, found, rest = body.strip().removesuffix(self.tail.strip()).partition(marks.before_key)
        name = head.strip().removeprefix(before_name.strip()).removesuffix(after_name.strip())
        *pairs, after = (found + rest).split(marks.ends)
        if (function := functions.get(name.strip())) is None or after.strip():
            return None
        between = r"\s*".join(map(re.escape, marks.before_value.split())) + "\n?" * marks.before_value.endswith("\n")
        members = {}
        for pair in pairs:
            if not (match := re.match(rf"\s*{re.escape(marks.before_key)}(.*?){between}", pair)):
                return None
            if (value := self._read(pair[match.end() :].removesuffix(marks.before_end), function, match[1])) is None:
                return None
            members[_as_json(match[1])] = value
        return Call(function.name, f"{{{', '.join(f'{key}: {value}' for key, value in members.items())}}}")

    def body_grammar(self, lark: Lark, function: Function) -> str:
        marks, name, tail = self._pair, lark.text(self.head.replace("NAME", function.name)), lark.text(self.tail)
        line_end = lark.text(marks.after_end)
        if not function.strict:
            key = rf'{lark.text(marks.before_key)} /[^<>"\n]+/ {lark.text(marks.before_value)}'
            return f"{name} ({key} {self._any_value_grammar(lark)} {line_end})* {tail}"
        root = function.parameters
        schema = json_schemas.target(root, root)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if unenforced := json_schemas.without_notes(schema).keys() - _OF_AN_OBJECT:
            raise InvalidArgumentError(
                f"The parameters of {function.name} have {min(unenforced)} at their top, which cannot be enforced on "
                "this model's calls. List the arguments under properties."
            )
        if not isinstance(properties, dict) or not isinstance(required, list) or {*map(type, required)} - {str}:
            raise InvalidArgumentError(f"The parameters of {function.name} have ill-formed properties or required.")
        pairs = []
        for key in dict.fromkeys([*properties, *required]):
            before = lark.text(marks.before_key + key + marks.before_value)
            pair = f"({before} {self._value_grammar(lark, function, key)} {line_end})"
            pairs.append(pair if key in required else f"{pair}?")
        return " ".join([name, *pairs, tail])

    @functools.cached_property
    def _pair(self) -> _Pair:
        before_key, before_value, after = re.split("KEY|VALUE", self.pair)
        return _Pair(before_key, before_value, *after.partition(after.strip()))

    def _read(self, value: str, function: Function, key: str) -> str | None:
        """As JSON. None if it is ill-formed."""
        as_json = _from_python(value) if self.pythonic else value
        return _typed(value, as_json, _choices(function.parameters, key), function.strict)

    def _any_value_grammar(self, lark: Lark) -> str:
        return lark.through(self._pair.ends)

    def _value_grammar(self, lark: Lark, function: Function, key: str) -> str:
        """With its closing mark. A string that has rules is written in quotes, since only JSON can enforce those."""
        root, ends = function.parameters, self._pair.before_end + self._pair.ends
        choices = _choices(root, key)
        if _is_free_text(choices):
            return lark.through(self._pair.ends)
        if words := _words(choices):
            return f"({' | '.join(lark.text(word + ends) for word in words)})"
        return f"{lark.json(json_schemas.standing_alone(_property(root, key), root), function.name)} {lark.text(ends)}"


class FlaggedCalls(TaggedCalls):
    """DeepSeek V3.2's, where a value begins by saying whether it is a bare string or JSON."""

    _BARE, _JSON = '"true">', '"false">'

    def example(self, name: str, key: str, value: str) -> str:
        return super().example(name, key, self._BARE + value)

    def _read(self, value: str, function: Function, key: str) -> str | None:
        if value.startswith(self._BARE):
            return _as_json(value.removeprefix(self._BARE))
        with contextlib.suppress(ValueError, RecursionError):
            if value.startswith(self._JSON):
                msgspec.json.decode(written := value.removeprefix(self._JSON).strip())
                return written
        return None

    def _any_value_grammar(self, lark: Lark) -> str:
        as_json = f"{lark.text(self._JSON)} {lark.json({}, 'an argument')} {lark.text(self._pair.ends)}"
        return f"({lark.text(self._BARE)} {lark.through(self._pair.ends)} | {as_json})"

    def _value_grammar(self, lark: Lark, function: Function, key: str) -> str:
        choices = _choices(function.parameters, key)
        is_text = _is_free_text(choices)
        value = f"{lark.text(self._BARE if is_text or _words(choices) else self._JSON)} "
        value += super()._value_grammar(lark, function, key)
        return (
            f"({value} | {lark.text(f'{self._JSON}null{self._pair.ends}')})" if is_text and _NULL in choices else value
        )


def _property(root: Schema, key: str) -> Any:
    schema = json_schemas.target(root, root)
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return properties.get(key, schema.get("additionalProperties", True))


def _choices(root: Schema, key: str) -> list[Schema]:
    """An argument's alternatives, each of one type at most. A schema that is ill-formed says nothing."""
    with contextlib.suppress(TypeError, RecursionError):
        schema = json_schemas.target(_property(root, key), root)
        match json_schemas.without_notes(schema):
            case {"allOf": [only], **rest} if not rest:  # How Pydantic 1 puts a description beside a reference.
                schema = only
        choices = list(map(json_schemas.without_notes, json_schemas.alternatives(schema, root)))
        return [
            choice if kind is None else choice | {"type": kind}
            for choice in choices
            for kind in (choice["type"] if isinstance(choice.get("type"), list) else [choice.get("type")])
        ]
    return [{}]


def _is_free_text(choices: list[Schema]) -> bool:
    return _STRING in choices and all(choice in (_STRING, _NULL) for choice in choices)


def _words(choices: list[Schema]) -> list[str]:
    """The strings that an argument is one of. Empty if it may be anything else."""
    with contextlib.suppress(TypeError):
        values = json_schemas.listed_values({"anyOf": choices}, {})
        return values if all(isinstance(value, str) for value in values) else []
    return []


def _from_python(value: str) -> str:
    """Python's constants, lists and dicts as JSON. Any other text stays as it is."""
    try:
        msgspec.json.decode(value)
    except (ValueError, RecursionError):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if _PYTHON.fullmatch(literal := value.strip()):
                return json.dumps(ast.literal_eval(literal), ensure_ascii=False, allow_nan=False)
    return value


def _typed(value: str, as_json: str, choices: list[Schema], enforced: bool) -> str:
    """As JSON: a string, or else `as_json` if the schema allows that. Only a grammar puts a string in quotes."""
    if not enforced:
        if any(isinstance(words := choice.get("enum"), list) and value in words for choice in choices):
            return _as_json(value)
        choices = [_STRING if choice.get("type") == "string" else choice for choice in choices]
    if _is_free_text(choices):
        return as_json if as_json == "null" and _NULL in choices else _as_json(value)
    if not _words(choices):
        with contextlib.suppress(ValueError, RecursionError):
            kinds = json_schemas.types_of(msgspec.json.decode(as_json))
            if any(str(choice.get("type", min(kinds))) in kinds for choice in choices):
                return as_json.strip()
    return _as_json(value)


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
