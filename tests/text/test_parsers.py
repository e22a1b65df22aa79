"""Reasoning and tool calls are read out of a text, however it is cut."""

import itertools
import json
import re
import time

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.api.options import TOOL_CALL_PARSERS
from jaxserve.text.parsers.answer import AnswerParser
from jaxserve.text.parsers.formats import call_formats
from jaxserve.text.parsers.markup import Markup
from jaxserve.text.parsers.reasoning import Reasoning
from jaxserve.text.tools import Tools
from tests.text.formats import SUFFIX, WRITERS, byte_tokenizer, listed, template_for, tool

FORMATS = call_formats(SUFFIX)
PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "more": {"type": ["array", "null"]}}
FUNCTIONS = Tools.parse([tool("get", PROPERTIES), tool("get_all", PROPERTIES)], None, None).functions
SEEDED = settings(deadline=None, derandomize=True, max_examples=60)
WORDS = st.text('ab <>/\n"\\é', max_size=10)
CUTS = st.lists(st.integers(0, 400), max_size=30) | st.just(range(2000))


def parse(text, cuts=(), family=None, state=None, functions=FUNCTIONS):
    return parse_with(state and Reasoning("<think>", "</think>", state), family, text, cuts, functions)


def parse_with(reasoning, family, text, cuts=(), functions=FUNCTIONS):
    parser, edges = AnswerParser(reasoning, FORMATS.get(family), functions), [0, *sorted(cuts), 10**9]
    parts = [parser.feed(text[start:end], last=end == 10**9) for start, end in itertools.pairwise(edges)]
    calls = [call["function"] for part in parts for call in part.calls]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
    )


def test_every_name_has_a_format_and_every_format_is_tested():
    assert set(TOOL_CALL_PARSERS.values()) == set(FORMATS) == {*WRITERS, "gpt-oss"}


@pytest.mark.parametrize("family", WRITERS)
@SEEDED
@given(data=st.data(), thought=WORDS, said=WORDS, cuts=CUTS, state=st.sampled_from(["open", "optional"]))
def test_what_a_model_writes_is_read_back_without_its_marks(family, data, thought, said, cuts, state):
    # An argument may spell the mark that ends its call.
    text = st.lists(WORDS | st.sampled_from([FORMATS[family].end, "}", "12", "null"]), max_size=3).map("".join)
    values = {"text": text, "count": st.integers(), "more": st.none() | st.lists(st.integers() | WORDS, max_size=2)}
    call = st.tuples(st.sampled_from(list(FUNCTIONS)), st.fixed_dictionaries({}, optional=values))
    calls = data.draw(st.lists(call, min_size=1, max_size=3))
    lead = "<|python_tag|>" if family == "llama3" and (said.strip() or data.draw(st.booleans())) else ""
    output = f"{'<think>' * (state == 'optional')}{thought}</think>\n\n{said}\n{lead}{WRITERS[family](calls)}\n"
    assert parse(output, cuts, family, state) == (thought.strip(), said.strip(), calls)


@pytest.mark.parametrize("family", WRITERS)
@SEEDED
@given(data=st.data(), cuts=CUTS, state=st.sampled_from([None, "open", "optional", "closed"]))
def test_any_text_gives_the_same_however_it_is_cut(family, data, cuts, state):
    whole = WRITERS[family]([("get", {"text": "a"})])
    marks = [*FORMATS[family].marks, "<think>", "</think>", whole, "{", "}", ";"]
    pieces = st.sampled_from(marks) | WORDS | st.integers(0, len(whole)).map(lambda size: whole[:size])
    text = "".join(data.draw(st.lists(pieces, max_size=8)))
    reasoning, content, calls = parse(text, cuts, family, state)
    assert (reasoning, content, calls) == parse(text, (), family, state)
    if not calls and state in (None, "closed"):
        assert content == text


@pytest.mark.parametrize("family", WRITERS)
def test_a_call_that_does_not_parse_is_content(family):
    good, unknown = (WRITERS[family]([(name, {"text": "VALUE"})]) for name in ("get", "put"))
    damaged = re.sub("arg_key|parameter", "key", good.replace("{text:", "{text").replace('"text"', "text"))
    for text in (unknown, good.partition("VALUE")[0], damaged):
        assert parse(text, (), family) == ("", text, [])


@pytest.mark.parametrize("family", ["hermes", "llama3"])
def test_arguments_under_another_name_make_no_call_without_them(family):
    for rest, is_call in ((', "args": {"count": 1}', False), (', "count": 1', False), (', "arguments": null', True)):
        body = f'{{"name": "get"{rest}}}'
        text = f"<tool_call>{body}</tool_call>" if family == "hermes" else body
        assert parse(text, (), family) == (("", "", [("get", {})]) if is_call else ("", text, []))


@pytest.mark.parametrize("before", ["I will use a <tool_call> tag.", '<tool_call>\n{"name": "get}\n</tool_call>'])
def test_a_broken_call_does_not_swallow_the_next(before):
    calls = [("get", {"text": "ok"})]
    assert parse(f"{before}\n{WRITERS['hermes'](calls)}", (), "hermes") == ("", before, calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("mistral", "[TOOL_CALLS] " + listed([("get", {"count": 1})] * 2)),
        ("mistral", '[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"count": 1}[TOOL_CALLS]get{"count": 1}'),
        ("mistral", '[TOOL_CALLS][{"name": "get", "arguments": {"count": 1}, "id": "a1b2c3d4e"}]' * 2),
        ("granite", "<tool_call>" + listed([("get", {"count": 1})] * 2)),
        ("gemma4", '<|tool_call>call:get{ count: 1 }<tool_call|><|tool_call>call:get{"count":1}<tool_call|>'),
    ],
)
def test_other_spellings_of_a_call(family, text):
    assert parse(text, range(len(text)), family) == ("", "", [("get", {"count": 1})] * 2)


def test_deepseeks_flag_and_not_the_schema_gives_a_value_its_type():
    text = WRITERS["deepseekv32"](calls := [("get", {"text": 7, "count": "7"}), ("get_all", {})])
    assert parse(text.replace('"get_all">', '"get_all">\n'), (), "deepseekv32") == ("", "", calls)
    for damaged in (text.replace('"false">7', '"false">seven'), text.replace('"true"', '"yes"')):
        assert parse(damaged, (), "deepseekv32")[2] == calls[1:]


def test_gemmas_values_nest():
    arguments = {"more": [{"a key": [None, True, -1.5e-07], "b": {}}, 'x, y: {"z"}\n']}
    text = WRITERS["gemma4"]([("get", arguments)])
    assert parse(text, (), "gemma4") == parse(text.replace("null", "None"), (), "gemma4")
    assert parse(text, (), "gemma4") == ("", "", [("get", arguments)])


@pytest.mark.parametrize(("begin", "end"), [("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]")])
def test_reasoning_between_a_familys_own_marks(tmp_path, begin, end):
    tokenizer = byte_tokenizer(tmp_path, template=f"{{{{ messages[0].content.split('{end}')[-1] }}}}")
    for prompt, output in (("a", f"{begin}so{end}Yes"), (f"a{begin}", f"so{end}Yes")):
        reasoning = Markup(tokenizer, "auto", "auto").reasoning_after(tokenizer.encode(prompt), "", chat=True)
        assert parse_with(reasoning, None, output, range(len(output))) == ("so", "Yes", [])


def test_reasoning_follows_the_prompt():
    assert parse("a</think> b", state="open")[:2] == ("a", "b")
    assert parse("\n<think>\na\n</think>\n\nb\n", state="open")[:2] == ("a", "b\n")
    assert parse(" <think>cut", state="optional")[:2] == ("cut", "")
    assert parse(" b <think>", state="optional")[:2] == ("", " b <think>")
    assert parse("<think>a", state="closed")[:2] == ("", "<think>a")


def test_arguments_are_not_rounded_and_may_come_as_a_string():
    parser = AnswerParser(None, FORMATS["hermes"], FUNCTIONS)
    bodies = ['{"count": 0.10000000000000000001}', json.dumps('{"count": 1e999}')]
    text = "".join(f'<tool_call>{{"arguments": {body}, "name": "get"}}</tool_call>' for body in bodies)
    got = [call["function"]["arguments"] for call in parser.feed(text, last=True).calls]
    assert got == [bodies[0], '{"count": 1e999}']


@pytest.mark.parametrize(
    ("schema", "bare", "want"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "maxLength": 5}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, " 1.5 ", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/flag"}, "true", True),
        ({"anyOf": 3}, "[1]", [1]),
        ({"$ref": [1]}, "[1]", [1]),
        ({"allOf": [{"type": "string"}], "description": "A code."}, "12345", "12345"),
        ({"enum": ["1", "2", None]}, "1", "1"),
        ({"type": "string", "maxLength": 50}, '"exact phrase"', '"exact phrase"'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, bare, want):
    tools = [tool("f", {"a": schema}, **{"$defs": {"flag": {"type": "boolean"}}})]
    text = WRITERS["hunyuan"]([("f", {"a": bare})])
    assert parse(text, (), "hunyuan", functions=Tools.parse(tools, None, None).functions)[2] == [("f", {"a": want})]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "boolean"}, True),
        ({"type": "boolean"}, False),
        ({"type": ["boolean", "null"]}, None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ({"enum": ["a", None]}, None),
        ({}, False),
        ({"type": "array"}, ["it's", "é", True, None, 1.5]),
        ({"type": "object"}, {"a": [False]}),
        ({"type": "string"}, "True"),
        ({"type": "string"}, "None"),
        ({"type": "string"}, "['a']"),
        ({"enum": ["True", "False"]}, "False"),
        ({"type": "integer"}, "True"),
        ({}, "[see above]"),
        ({}, "{1, 2}"),
        ({}, "[1], [2"),
        ({"type": "array"}, "['\\ud800']"),
        ({"type": "array"}, "[" * 5000 + "'a'" + "]" * 5000),
    ],
    ids=lambda each: str(each)[:30],
)
def test_qwen_writes_a_value_as_python_prints_it(schema, value):
    """Its templates put a value through Jinja's `string`."""
    text = WRITERS["qwen3_coder"]([("f", {"a": jinja2.Template("{{ a | string }}").render(a=value)})])
    functions = Tools.parse([tool("f", {"a": schema})], None, None).functions
    [(_, arguments)] = parse(text, (), "qwen3_coder", functions=functions)[2]
    assert repr(arguments) == repr({"a": value})


@pytest.mark.parametrize("family", ["hermes", "hunyuan", "llama3", "gemma4", "mistral", "granite"])
def test_time_is_linear(family):
    def seconds(size):
        text = f"<think>{' ' * size}a</think>" + WRITERS[family]([("get", {"text": '" <' * size})]) + " " * size
        started = time.process_time()
        assert len(parse(text, range(0, len(text), 4), family, "optional")[2]) == 1
        return time.process_time() - started

    assert min(seconds(40_000) for _ in range(2)) < 30 * min(seconds(4000) for _ in range(3))


@pytest.mark.parametrize("family", WRITERS)
def test_the_template_chooses_the_format(family, tmp_path):
    tokenizer = byte_tokenizer(tmp_path, template=template_for(family))
    assert Markup(tokenizer, "auto", "auto").calls == FORMATS[family]
    assert Markup(tokenizer, "auto", "none").calls is None
    assert Markup(tokenizer, "auto", "qwen25").calls == FORMATS["hermes"]


def test_the_template_and_the_prompt_say_whether_the_model_reasons(tmp_path):
    def state(template, prompt, parser="auto", begun="", chat=True):
        tokenizer = byte_tokenizer(tmp_path, special=[f"</think{SUFFIX}>"] * ("{}" in template), template=template)
        reasoning = Markup(tokenizer, parser, "auto").reasoning_after(tokenizer.encode(prompt), begun, chat=chat)
        return reasoning and reasoning.state

    thinks = "{{ messages[0].content.split('</think>')[-1] }}"
    assert state("{{ messages }}", "<think>") is None and state(thinks, "<think>", "none") is None
    assert [state(thinks, end) for end in ("<think>\n", "<think></think>\n\n", "a")] == ["open", "closed", "optional"]
    assert [state(thinks, "a", chat=False), state(thinks, "a", "deepseek-r1")] == ["closed", "open"]
    assert [state(thinks, begun, begun=begun) for begun in ("<think>so", "<think>a</think>so")] == ["open", "closed"]
    assert state("{{ '</think{}>'.format(suffix) }}", f"<think{SUFFIX}>") == "open"


@pytest.mark.parametrize(
    ("template", "name", "want"),
    [
        ("{{ reasoning_effort }}", "reasoning_effort", ["none", "medium"]),
        ("{{ reasoning_effort or 'no_think' }}", "reasoning_effort", ["no_think", "high"]),
        ("{{ '</think>' if enable_thinking is false }}", "enable_thinking", [False, True]),
        ("{{ '</think>' if not thinking is defined }}", "thinking", [False, True]),
    ],
)
def test_efforts_are_put_in_the_templates_words(tmp_path, template, name, want):
    markup = Markup(byte_tokenizer(tmp_path, template=template), "auto", "auto")
    assert [markup.effort_variables(level)[name] for level in ("none", "medium")] == want


@pytest.mark.parametrize(("level", "cause"), [("none", "cannot turn reasoning off"), ("banana", "is 'banana'")])
def test_an_effort_that_the_template_cannot_follow_is_refused(tmp_path, level, cause):
    markup = Markup(byte_tokenizer(tmp_path, template="{{ '</think>' }}"), "auto", "auto")
    with pytest.raises(ValueError, match=cause):
        markup.effort_variables(level)
