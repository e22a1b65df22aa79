"""gpt-oss's messages: how they are read, what a grammar lets the model write, and where the engine stops."""

import json
import random

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jaxserve import InvalidArgumentError
from jaxserve.api.sampling_params import Grammar
from jaxserve.text.parsers.answer import AnswerParser
from jaxserve.text.parsers.formats import answer_grammar
from jaxserve.text.parsers.harmony import ANALYSIS, MARKS, STOPS
from jaxserve.text.parsers.markup import Markup
from jaxserve.text.tools import Tools
from tests.fixtures import TINY, cpu_engine, greedy, randomized
from tests.text.formats import byte_tokenizer, harmony_call, tool
from tests.text.test_call_grammars import SCHEMAS, TOOLS, Writer
from tests.text.test_parsers import CUTS, SEEDED, WORDS, parse_with

THEN = "<|end|><|start|>assistant"
THINKS, ANSWERS, REMARKS = (f"<|channel|>{channel}<|message|>" for channel in ("analysis", "final", "commentary"))
TEMPLATE = (
    "{{ reasoning_effort }}{{ tools | map(attribute='function.name') | join if tools }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)


def parse(text, cuts=(), reasoning=ANALYSIS):
    return parse_with(reasoning, "gpt-oss", text, cuts)


@SEEDED
@given(thought=WORDS, said=WORDS.filter(str.strip), value=WORDS | st.sampled_from(MARKS), cuts=CUTS)
def test_each_channel_has_its_part(thought, said, value, cuts):
    lead, call = THINKS + thought + THEN, ("get", {"text": value})
    assert parse(lead + ANSWERS + said, cuts) == (thought.strip(), said, [])
    assert parse(lead + harmony_call(*call), cuts) == (thought.strip(), "", [call])
    reasoning, content, calls = parse(lead + REMARKS + said + THEN + harmony_call(*call), cuts)
    assert (reasoning, content.strip(), calls) == (thought.strip(), said.strip(), [call])


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.get_all<|channel|>commentary json",
        "<|channel|>commentary to=functions.get_all json",
        "<|channel|>commentary to=functions.get_all<|channel|>commentary",
        "<|channel|>analysis to=functions.get_all code",
        "<|channel|>commentary to=get_all<|constrain|>json",
    ],
)
def test_a_call_is_read_under_the_headers_that_the_model_writes(header):
    assert parse(f'{header}<|message|>{{"count": 1}}') == ("", "", [("get_all", {"count": 1})])


@pytest.mark.parametrize(
    ("text", "thought", "said"),
    [
        ("No header.", "", "No header."),
        (f"{THINKS}cut", "cut", ""),
        (f"{THINKS}so{ANSWERS}No end.", "so", "No end."),
        ("<|channel|>final Two words", "", "Two words"),
        ("<|channel|>final?<|message|>Yes", "", "Yes"),
        (f"{ANSWERS}Set to=functions.get", "", "Set to=functions.get"),
        (f"{THINKS}a{THEN}{THINKS}b{THEN}{REMARKS}c{THEN}{ANSWERS}d", "a\n\nb", "c\n\nd"),
        (harmony_call("put", {}), "", harmony_call("put", {})),
        (harmony_call("get", {})[:-1], "", harmony_call("get", {})[:-1]),
    ],
)
def test_no_words_are_lost_where_the_format_is_broken(text, thought, said):
    assert parse(text) == (thought, said, [])


@SEEDED
@given(data=st.data(), cuts=CUTS, state=st.sampled_from(["open", "optional", "closed"]))
def test_any_text_gives_the_same_however_it_is_cut(data, cuts, state):
    pieces = [*MARKS, *STOPS, THEN, THINKS, ANSWERS, " to=functions.get", "{}", harmony_call("get", {"text": "a"})]
    text, reasoning = "".join(data.draw(st.lists(st.sampled_from(pieces) | WORDS))), ANALYSIS._replace(state=state)
    assert parse(text, cuts, reasoning) == parse(text, (), reasoning)


class HarmonyWriter(Writer):
    def start(self, tools, schema=None, reasoning=ANALYSIS):
        if tools is None:
            return self.grammars.start(Grammar("json_schema", json.dumps(schema)), reasoning)
        tokens = self.grammars.special_tokens(self.form.marks)
        return self.grammars.start(answer_grammar(self.form, tools, tokens, schema, reasoning), reasoning)


@pytest.fixture(scope="module", params=[True, False], ids=["special", "plain"])
def writer(request, tmp_path_factory):
    return HarmonyWriter("gpt-oss", request.param, tmp_path_factory.mktemp("tokenizer"))


def test_a_required_call_follows_its_schema(writer):
    tools, chance = Tools.parse(TOOLS, "required", True), random.Random(0)
    for _ in range(8):
        parts = AnswerParser(ANALYSIS, writer.form, tools.functions).feed(writer.at_random(tools, chance), last=True)
        [function] = [call["function"] for call in parts.calls]
        jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])


@pytest.mark.parametrize("lead", ["", f"{THINKS}so{THEN}"], ids=["at once", "after reasoning"])
def test_each_option_allows_what_it_says(writer, lead):
    def allowed(tools, schema=None):
        return {name for name, text in answers.items() if writer.allows(lead + text, tools, schema)}

    listed, array = [tool("f", {"a": {"type": "integer"}}, True, required=["a"])], {"type": "array"}
    answers = {"text": f"{ANSWERS}So.", "json": f"{ANSWERS}[1]", "no header": "[1]"}
    answers |= {"call": harmony_call("f", {"a": 1}), "ill-typed": harmony_call("f", {"a": "x"})}
    assert allowed(Tools.parse(listed, "required", None)) == {"call"}
    assert allowed(Tools.parse(listed, None, None)) == {"text", "json", "call"}
    assert allowed(Tools.parse(listed, None, None), array) == {"json", "call"}
    assert allowed(None, array) == {"json"}


def test_the_template_chooses_both_parsers_and_the_efforts(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, template=TEMPLATE)
    markup = Markup(tokenizer, "auto", "auto")
    assert markup.names == {"tool_calls": "gpt-oss", "reasoning": THINKS}
    efforts = [markup.effort_variables(level)["reasoning_effort"] for level in ("minimal", "medium", "xhigh")]
    assert efforts == ["low", "medium", "high"]
    with pytest.raises(InvalidArgumentError, match="cannot turn reasoning off"):
        markup.effort_variables("none")
    with pytest.raises(InvalidArgumentError, match="goes with no other"):
        Markup(tokenizer, "auto", "hermes")


def test_a_chat_runs_past_the_end_of_a_message_and_stops_at_a_call(tmp_path):
    """The checkpoint names only the wrong end token. The biases make a random model reason, and then stop."""
    tokenizer = byte_tokenizer(tmp_path, special=[*MARKS, *STOPS], template=TEMPLATE).pretrained
    ids = tokenizer.get_vocab()
    sizes = {"vocab_size": len(ids), "num_hidden_layers": 1, "eos_token_id": ids["<|end|>"]}
    randomized(transformers.LlamaConfig(**TINY | sizes)).save_pretrained(tmp_path)
    biases = {ids[token]: bias for token, bias in (("<|channel|>", 99), ("<|end|>", 80), ("a", 60), ("<|call|>", 40))}
    tools, question = [tool("f", additionalProperties=False)], [{"role": "user", "content": "?"}]
    with cpu_engine(tmp_path, skip_tokenizer_init=False) as engine:
        called = engine.chat(question, greedy(99, logit_bias=biases), tools=tools, tool_choice="required")
        answered = engine.chat(question, greedy(99, logit_bias=biases, regex="yes"))
    assert ids["<|end|>"] in called["output_ids"] and called["output_ids"][-1] == ids["<|call|>"]
    assert [call["function"]["name"] for call in called["tool_calls"]] == ["f"] and not called["content"]
    assert (answered["reasoning_content"], answered["content"]) == ("", "yes")
