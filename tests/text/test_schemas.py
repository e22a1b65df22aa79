"""Grammars without a model: the limits on compiling one, and Pydantic's schemas against Pydantic."""

import enum
import itertools
import json
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

import jaxserve
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.open import open_source
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.text.grammars import Grammars

END = 2


@pytest.fixture(scope="module")
def grammars(smol_folder):
    return Grammars(Tokenizer(open_source(smol_folder)), 49_152, frozenset([END]))


def start(grammars, **grammar):
    return grammars.start(SamplingParams(**grammar).grammar).matcher


def allows(grammars, text, **grammar):
    matcher = start(grammars, **grammar)
    return matcher.consume_tokens(grammars.vocabulary.tokenize_str(text)) and matcher.is_accepting()


def chain(length, wrap=lambda reference: reference):
    definitions = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def rules(length, name, body, first="start:", mark=":"):
    lines = [f"{name}{n} {mark} {body.replace('@', f'{name}{n + 1}')}" for n in range(length)]
    return "\n".join([f"{first} {name}0", *lines, f'{name}{length} {mark} "a"?'])


HARMFUL = [
    ("json_schema", chain(4000), "too long a chain"),
    ("json_schema", chain(3000, lambda reference: {"allOf": [reference, {"minimum": 0}]}), "too long a chain"),
    ("json_schema", chain(4000, lambda reference: {"type": "array", "items": reference}), "too long a chain"),
    ("ebnf", rules(8000, "r", '"a" @'), "too long a chain"),
    ("ebnf", rules(8000, "R", '"a" @'), "too long a chain"),
    ("ebnf", rules(8000, "r", '"a" @', "root ::=", "::="), "2 seconds"),
    ("ebnf", "root ::= " + "(" * 9000 + '"a"' + ")" * 9000, "nested too deeply"),
    ("ebnf", "start: %json " + json.dumps(chain(4000)), "too long a chain"),
    ("regex", "(" * 9000 + "a" + ")" * 9000, "does not compile"),
    ("regex", r"\w" * 120_000, "512 MiB|2 seconds"),
    ("regex", "a?" * 30_000, "30,000 optional parts"),
    # These cost nothing until the output has begun.
    ("regex", "[bc]" + "(a|)" * 30_000, "30,000 optional parts"),
    ("json_schema", {"type": "string", "pattern": "^" + "a{0,2}" * 30_000}, "30,000 optional parts"),
    ("ebnf", rules(15, "R", "@ @", "start: A\nA: /[bc]/"), "32,768 optional parts"),
]
REFUSER = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from jaxserve.text.grammar_trial import trials
for kind, text in json.load(sys.stdin):
    try:
        print(json.dumps(trials.source(kind, text) and "accepted"))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


def test_a_harmful_grammar_is_refused_and_the_next_one_compiles():
    asked = [*(SamplingParams(**{kind: value}).grammar for kind, value, _ in HARMFUL), ("regex", "a+")]
    done = subprocess.run(
        [sys.executable, "-c", REFUSER], input=json.dumps(asked), capture_output=True, text=True, timeout=60, check=True
    )
    *refusals, last = map(json.loads, done.stdout.splitlines())
    for message, (kind, _, causes) in zip(refusals, HARMFUL, strict=True):
        assert message.startswith(kind) and any(cause in message for cause in causes.split("|")), message
    assert last == "accepted"


def test_grammars_at_the_stated_limits_compile(grammars):
    nested = chain(100, lambda reference: {"type": "object", "properties": {"a": reference}})
    assert allows(grammars, '{"a": ' * 100 + "1" + "}" * 100, json_schema=nested)
    assert allows(grammars, "a" * 100, ebnf=rules(100, "r", '"a" @'))
    assert allows(grammars, "a" * 100, ebnf=rules(100, "r", '"a" @', "root ::=", "::="))
    assert allows(grammars, "b", regex="b" + "(c|d?e)" * 4096 + "|b")
    assert allows(grammars, "word 9999", regex="|".join(f"word {n}" for n in range(10_000)))
    assert not start(grammars, ebnf='start: <|im_start|> "a"').is_error()


class Strict(BaseModel, extra="forbid"):
    pass


class Cat(Strict):
    kind: Literal["cat"] = "cat"
    coat: Literal["long"] = "long"


class Sphynx(Strict):
    kind: Literal["cat"] = "cat"
    coat: Literal["none"] = "none"


class Dog(Strict):
    kind: Literal["dog", "pup"] = "dog"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Keywords(Strict):
    format: Path
    uniqueItems: set[Colour] = Field(min_length=1)


TWELVE = tuple("abcdefghijkl")
TYPES = {
    "tags with defaults": Annotated[Cat | Dog, Field(discriminator="kind")],
    "nested tags": Annotated[Annotated[Cat | Sphynx, Field(discriminator="coat")] | Dog, Field(discriminator="kind")],
    "set": set[Literal["a", "b", "c"]],
    "large set": set[Literal[TWELVE]],
    "mixed set": frozenset[Level | None],
    "enum keys": dict[Colour, bool],
    "number keys": dict[Level, Colour],
    "uuid keys": Annotated[dict[uuid.UUID, bool], Field(min_length=1)],
    "short keys": dict[Annotated[str, Field(max_length=2)], bool],
    "path": Path,
    "uuid4": pydantic.UUID4,
    "uuid1": pydantic.UUID1,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "fields named as keywords": Keywords,
}


@pytest.mark.parametrize("name", TYPES)
def test_any_output_is_valid_for_pydantic(grammars, name):
    adapter, random, texts = TypeAdapter(TYPES[name]), np.random.default_rng(0), set()
    schema = adapter.json_schema()
    for _ in range(12):
        matcher, ids = start(grammars, json_schema=schema), []
        closers = [grammars.vocabulary.tokenize_str(mark)[0] for mark in '"]}']
        while not matcher.is_stopped():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            closing = [token for token in closers if allowed[token]]
            ids.append(int(random.choice(closing if closing and random.random() < 0.3 else np.flatnonzero(allowed))))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        texts.add(text := grammars.vocabulary.decode_str([token for token in ids if token != END]))
        adapter.validate_json(text)
        if name != "number keys":  # Its schema asks for keys that are numbers, which JSON does not have.
            jsonschema.validate(json.loads(text), schema)
    assert len(texts) > 1


def test_a_set_may_have_any_members_but_none_twice(grammars):
    small, large = (TypeAdapter(TYPES[name]).json_schema() for name in ("set", "large set"))
    for size in range(5):
        for members in itertools.product("abc", repeat=size):
            assert allows(grammars, json.dumps(members), json_schema=small) == (len(set(members)) == size)
    for chosen in np.random.default_rng(0).random((40, 12)) < np.linspace(0, 1, 40)[:, None]:
        members = list(itertools.compress(TWELVE, chosen))
        assert allows(grammars, json.dumps(members), json_schema=large)
        assert not allows(grammars, json.dumps([*members, "l", "l"]), json_schema=large)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (TypeAdapter(list[set[str]]).json_schema(), "uniqueItems at #/items, which cannot be enforced.*Use a list"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf at #, which cannot be enforced.*use anyOf"),
        ({"oneOf": [Cat.model_json_schema()] * 2}, "oneOf at #"),
        ({"properties": {"a": {"not": {"const": 1}}}}, "not at #/properties/a, which cannot be enforced"),
        ({"propertyNames": {"format": "email"}}, "propertyNames at #"),
        ({"propertyNames": {"$ref": "#/$defs/none"}, "$defs": {"none": False}}, "propertyNames at #"),
        (TypeAdapter(set[Literal[(*TWELVE, "m")]]).json_schema(), "uniqueItems at #.*up to 12 values"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_place(grammars, schema, message):
    with pytest.raises(jaxserve.InvalidArgumentError, match=message):
        start(grammars, json_schema=schema)
