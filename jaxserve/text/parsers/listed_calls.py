"""Tool calls that no mark ends: a JSON list of them after one mark, or Mistral's name and arguments after each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxserve.text.parsers.calls import Call, json_call, skip_object
from jaxserve.text.parsers.json_calls import ObjectCalls
from jaxserve.text.parsers.lark import Lark
from jaxserve.text.parsers.scanner import Reading, Scanner, Sink
from jaxserve.text.tools import Function, Tools

_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"
_NINE = "/[A-Za-z0-9]{9}/"


@dataclass(frozen=True, kw_only=True)
class ListedCalls(ObjectCalls):
    """`begin`, and then a list of objects, each with a name and arguments."""

    def signs(self, name: str, key: str, value: str) -> list[str]:
        return [f'{self.begin}[{{"name": "{name}"']

    def read_calls(
        self, scanner: Scanner, raw: list[str], add_call: Callable[[str], bool], sink: Sink
    ) -> Reading[None]:
        """From after the mark, which is in `raw`. `sink` gets the text of which no call comes."""
        parsed = False
        more = not (yield from scanner.comes(self.begin, raw.append)) and (yield from scanner.takes("[", raw.append))
        while more and (yield from scanner.takes("{", raw.append)):
            body = ["{"]
            whole = yield from skip_object(scanner, body.append, (self.begin,))
            if not (parsed := whole and add_call("".join(body))):
                sink("".join(raw + body[1:]))
            raw.clear()
            if not (more := (yield from scanner.takes(",", raw.append))):
                yield from scanner.takes("]", raw.append)
        if parsed and more:
            yield from scanner.takes("]", raw.append)
        if not parsed:
            sink("".join(raw))

    def calls_grammar(self, lark: Lark, tools: Tools) -> str:
        call = lark.rule(" | ".join(self.body_grammar(lark, each) for each in tools.functions.values()))
        return f'" "? "[" {call} {f"({lark.text(self.between)} {call})*" * tools.parallel} "]"'


@dataclass(frozen=True, kw_only=True)
class MistralCalls(ListedCalls):
    """Older models write the list. Newer ones write `begin` and a name for each call. Either may add an id."""

    @property
    def marks(self) -> list[str]:
        return [self.begin, _ID, _ARGUMENTS]

    def signs(self, name: str, key: str, value: str) -> list[str]:
        return [*super().signs(name, key, value), self.begin + name]

    def read_calls(
        self, scanner: Scanner, raw: list[str], add_call: Callable[[str], bool], sink: Sink
    ) -> Reading[None]:
        if (yield from scanner.comes("[", raw.append)):
            yield from super().read_calls(scanner, raw, add_call, sink)
            return
        body: list[str] = []
        if (mark := (yield from scanner.until(("{", "\n", self.begin), body.append))) == "{":
            body.append(mark)
            if (yield from skip_object(scanner, body.append, (self.begin,))) and add_call("".join(body)):
                return
        elif mark:
            scanner.put_back(mark)
        sink("".join(raw + body))

    def parse_body(self, body: str, functions: Mapping[str, Function]) -> Call | None:
        head, brace, rest = body.partition("{")
        if not head:
            return super().parse_body(body, functions)
        return json_call(head.rstrip().removesuffix(_ARGUMENTS).partition(_ID)[0].strip(), brace + rest, functions)

    def body_grammar(self, lark: Lark, function: Function) -> str:
        before, id_ = self.layout.partition("ARGUMENTS")[0].replace("NAME", function.name), ', "id": "'
        return rf'{lark.text(before)} {lark.arguments(function)} ({lark.text(id_)} {_NINE} "\"")? "}}"'

    def calls_grammar(self, lark: Lark, tools: Tools) -> str:
        between = lark.rule(f"({lark.text(_ID)} {_NINE})? {lark.text(_ARGUMENTS)}")
        bodies = (f"{lark.text(each.name)} {between} {lark.arguments(each)}" for each in tools.functions.values())
        call = lark.rule(" | ".join(bodies))
        return f"{call} {f'({lark.text(self.begin)} {call})*' * tools.parallel} | {super().calls_grammar(lark, tools)}"
