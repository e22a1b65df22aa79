"""Builds a grammar in llguidance's Lark, out of texts, marks and JSON schemas."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxserve.api.sampling_params import Grammar
from jaxserve.text.tools import Function

_ANY = "/(?s:.*)/"


class Lark:
    """Each method returns an expression."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the marks that no text can spell, since they are special tokens."""
        self._tokens, self._lines, self._schemas = tokens, dict[str, str](), dict[str, int]()
        self._marks = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def text(self, text: str) -> str:
        pieces = filter(None, self._marks.split(text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else _quoted(piece) for piece in pieces)

    def json(self, schema: Mapping[str, Any], owner: str) -> str:
        """`owner` names the schema in an error."""
        index = self._schemas.setdefault(json.dumps([owner, schema]), len(self._schemas))
        return f"json_{index}"

    def arguments(self, function: Function) -> str:
        """A JSON object, which follows the function's schema if that is `strict`."""
        return self.json((function.parameters if function.strict else {}) | {"type": "object"}, function.name)

    def without(self, *marks: str, not_first: str | None = None) -> str:
        """Any text that holds none of `marks`, and that does not begin with `not_first` after any white space."""
        body = f"{_ANY} & ~({_ANY} ({' | '.join(map(_quoted, marks))}) {_ANY})"
        if not_first is not None:
            body += rf" & ~(/[\s\x1c-\x1f]*/ {_quoted(not_first)} {_ANY})"
        return self._define("TEXT_{}", body)

    def through(self, mark: str, *, but: tuple[str, ...] = ()) -> str:
        """Any text, up to and with the first `mark`. It holds no other of the marks in `but`."""
        text = dict.fromkeys((mark, *but))
        if mark in self._tokens:
            return f"{self.without(*text)} {self.text(mark)}"
        if found := self._marks.search(mark):  # The lexer would not end a free text before the mark's first characters.
            lead = self._define("TEXT_{}", f"{self.without(*text)} & ({_ANY} {_quoted(mark[: found.start()])})")
            return f"{lead} {self.text(mark[found.start() :])}"
        before = self.without(*text) if but else _ANY
        return self._define("through_{}[lazy]", f"{before} {_quoted(mark)}").removesuffix("[lazy]")

    def rule(self, body: str) -> str:
        return self._define("rule_{}", body)

    def recursive(self, name: str, body: Callable[[str], str]) -> str:
        """A rule that refers to itself. `body` is given its name, and is called only the first time."""
        if name not in self._lines.values():
            self._lines[body(name)] = name
        return name

    def grammar(self, start: str) -> Grammar:
        lines = [f"start: {start}", *(f"{name}: {body}" for body, name in self._lines.items())]
        return Grammar("tools", json.dumps(["\n".join(lines), list(map(json.loads, self._schemas))]))

    def _define(self, name: str, body: str) -> str:
        return self._lines.setdefault(body, name.format(len(self._lines)))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
