"""Whatever a grammar of calls lets a model write is read back as calls that follow their schemas."""

import datetime
import enum
import json
import random
import re

import jsonschema
import numpy as np
import pydantic
import pytest

from jaxserve import InvalidArgumentError
from jaxserve.text.grammars import Grammars
from jaxserve.text.parsers.answer import AnswerParser
from jaxserve.text.parsers.formats import answer_grammar, call_formats
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.tools import Tools
from tests.text.formats import DSML, SUFFIX, WRITERS, byte_tokenizer, listed, tool

END = 256


class Unit(enum.StrEnum):
    METRE, METRES, NUMBER = "m", "mm", "12"


class Stop(pydantic.BaseModel):
    day: datetime.date
    then: "Stop | None" = None


class Trip(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    city: str
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    people: int = pydantic.Field(ge=1, le=9)
    unit: Unit
    note: str | None = None
    stops: list[Stop] = pydantic.Field([], max_length=1)


SCHEMAS = {"go": Trip.model_json_schema(), "go_on": {"type": "object", "additionalProperties": False}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]


class Writer:
    def __init__(self, family, special, folder):
        self.family, self.form = family, call_formats(SUFFIX)[family]
        marks = [*([DSML] if DSML in self.form.marks else self.form.marks), "<think>", "</think>"]
        self.tokenizer = byte_tokenizer(folder, special=marks * special)
        self.size = len(self.tokenizer.pretrained)
        self.grammars = Grammars(self.tokenizer, self.size, frozenset([END]))

    def start(self, tools, schema=None, reasoning=None):
        tokens = self.grammars.special_tokens(self.form.marks)
        return self.grammars.start(answer_grammar(self.form, tools, tokens, schema), reasoning)

    def allowed(self, constraint):
        [[mask]] = self.grammars.masks({(0, 0): constraint}, 1, 1)
        return np.flatnonzero(np.unpackbits(np.ascontiguousarray(mask).view(np.uint8), bitorder="little")[: self.size])

    def allows(self, text, *arguments):
        constraint = self.start(*arguments)
        for token in [*self.tokenizer.encode(text), END]:
            if token not in self.allowed(constraint):
                return False
            constraint.advance(token)
        return True

    def at_random(self, tools, chance):
        """It leans to what closes a value or lengthens a name, and in free text now and then spells a mark."""
        constraint, ids, planned = self.start(tools), [], []
        closing = {*self.tokenizer.encode('"}]\n_<'), *range(END, self.size)}
        while END not in ids[-1:]:
            allowed = self.allowed(constraint).tolist()
            if not planned and len(allowed) > 100 and chance.random() < 0.3:
                mark = chance.choice(self.form.marks)
                planned = [token for piece in chance.choice([mark, [mark]]) for token in self.tokenizer.encode(piece)]
            if planned and (token := planned.pop(0)) in allowed:
                ids.append(token)
            else:
                ids += chance.choices(allowed, [20 if token in closing else 1 for token in allowed])
            constraint.advance(ids[-1])
        return self.tokenizer.decode(ids[:-1])


@pytest.fixture(scope="module", params=[(family, special) for family in WRITERS for special in (True, False)], ids=str)
def writer(request, tmp_path_factory):
    return Writer(*request.param, tmp_path_factory.mktemp("tokenizer"))


def test_required_calls_follow_their_schemas(writer):
    tools, chance, names = Tools.parse(TOOLS, "required", True), random.Random(0), set()
    for _ in range(12):
        text = writer.at_random(tools, chance)
        parts = AnswerParser(None, writer.form, tools.functions).feed(text, last=True)
        assert parts.calls and not parts.content, text
        for call in (call["function"] for call in parts.calls):
            jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
            names.add(call["name"])
    assert names == set(SCHEMAS)


def test_each_option_allows_what_it_says(writer):
    def allowed(choice=None, parallel=None, strict=None, schema=None):
        listed = [tool("f", {"a": {"type": "integer"}}, strict, required=["a"]), tool("g")]
        tools = Tools.parse(listed, choice, parallel)
        return {name for name, text in answers.items() if writer.allows(text, tools, schema)}

    write, good = WRITERS[writer.family], ("f", {"a": 1})
    answers = {"text": "It is <so>.", "json": "[1]", "f": write([good]), "g": write([("g", {})])}
    answers |= {"two": write([good, good]), "ill-typed": write([("f", {"a": "x"})]), "unknown": write([("h", {})])}
    assert allowed("required") == allowed("required", schema={"type": "array"}) == {"f", "g", "two"}
    assert allowed({"type": "function", "function": {"name": "f"}}) == {"f"}
    assert allowed(strict=True) == {"text", "json", "f", "g", "two"}
    assert allowed(parallel=False) == {"text", "json", "f", "g", "ill-typed"}
    assert allowed(schema={"type": "array"}) == {"json", "f", "g", "two", "ill-typed"}


@pytest.mark.parametrize("mark", ["<|tool_call|>", "<tool_call>"])
def test_a_strict_call_is_enforced_after_either_of_granites_marks(mark, tmp_path):
    writer = Writer("granite", False, tmp_path)
    tools = Tools.parse([tool("f", {"a": {"type": "integer"}}, True)], None, None)
    assert [writer.allows(f"So{mark}{listed([('f', {'a': value})])}", tools) for value in (1, "x")] == [True, False]


def test_a_required_call_waits_for_the_reasoning(tmp_path):
    writer, tools = Writer("hermes", True, tmp_path), Tools.parse([tool("g")], "required", None)
    call = WRITERS["hermes"]([("g", {})])
    for state, want in (
        ("open", [False, True, True]),
        ("optional", [True, False, True]),
        ("closed", [True, False, False]),
    ):
        texts = (call, f"so</think>{call}", f"<think>so</think>{call}")
        assert [writer.allows(text, tools, None, Reasoning("<think>", "</think>", state)) for text in texts] == want


@pytest.mark.parametrize("family", ["hermes", "hunyuan"])
def test_a_schema_that_cannot_be_enforced_is_named(family, tmp_path):
    listed = [tool("fine"), tool("odd", {"a": {"not": {"type": "string"}}})]
    with pytest.raises(InvalidArgumentError, match="schema for odd that has not at"):
        Writer(family, True, tmp_path).start(Tools.parse(listed, "required", None))


@pytest.mark.parametrize(
    ("tools", "choice", "words"),
    [
        ({}, None, "tools is"),
        ([{"type": "web_search"}], None, "tools[0] is"),
        ([tool('a"b')], None, "The name in tools[0]"),
        ([tool("a"), tool("a")], None, "two functions of one name"),
        ([], "required", "there are no tools"),
        ([tool("a")], "any", "tool_choice is"),
        ([tool("a")], {"type": "function", "function": {"name": "b"}}, "names 'b'"),
    ],
)
def test_bad_tools_are_refused(tools, choice, words):
    with pytest.raises(InvalidArgumentError, match=re.escape(words)):
        Tools.parse(tools, choice, None)
