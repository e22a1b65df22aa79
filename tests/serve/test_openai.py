"""The openai package against a server process. Its types are the oracle for every body."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.fixtures import greedy
from tests.serve.harness import ANSWER, GREETING, HELLO, THOUGHT, WEATHER

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The package says so of /v1/completions.

TOOLS = [{"type": "function", "function": WEATHER}]
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
PLAIN = {"model": "any", "temperature": 0}


class Visit(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    rainy: bool


def checked(kind, result):
    return kind.model_validate(result.model_dump(exclude_unset=True), strict=True)


def test_a_chat(web, caller):
    result = checked(ChatCompletion, web.sdk.chat.completions.create(**PLAIN, messages=HELLO, n=2, logprobs=True))
    want = caller.chat(HELLO, greedy(9), return_logprob=True)["meta_info"]
    assert [(c.message.content, c.finish_reason) for c in result.choices] == [(GREETING, "stop")] * 2
    assert (result.model, result.usage.prompt_tokens, result.usage.completion_tokens) == (
        "tiny",
        want["prompt_tokens"],
        6,
    )
    got = [entry.logprob for entry in result.choices[1].logprobs.content]
    np.testing.assert_allclose(got, [entry[0] for entry in want["output_token_logprobs"]], atol=1e-5)
    assert [model.id for model in web.sdk.models.list()] == [web.sdk.models.retrieve("tiny").id] == ["tiny"]


def test_a_stream_adds_up_to_the_whole_chat(web):
    asked = {"model": "", "messages": HELLO, "seed": 3, "temperature": 30, "n": 2, "max_tokens": 20}
    asked |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True, "skip_special_tokens": False}}
    whole = web.sdk.chat.completions.create(**asked)
    *chunks, last = web.sdk.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for want in whole.choices:
        own = [c for chunk in chunks for c in checked(ChatCompletionChunk, chunk).choices if c.index == want.index]
        assert "".join(choice.delta.content or "" for choice in own) == want.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"] and own[
            0
        ].delta.role == "assistant"
        entries = [entry for choice in own for entry in choice.logprobs.content]
        assert [(e.token, e.bytes, len(e.top_logprobs)) for e in entries] == [
            (e.token, e.bytes, 2) for e in want.logprobs.content
        ]


def test_completions_whole_and_streamed(web):
    asked = PLAIN | {"prompt": ["a<|greet|>", "b<|answer|>"], "echo": True, "logprobs": 1, "stop": "sunny"}
    whole, chunks = web.sdk.completions.create(**asked), list(web.sdk.completions.create(**asked, stream=True))
    assert [choice.text for choice in whole.choices] == [f"a<|greet|>{GREETING}", "b<|answer|>It is "]
    for want in whole.choices:
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == want.index]
        assert "".join(choice.text for choice in own) == want.text
        for name in ("tokens", "text_offset"):
            assert [item for choice in own for item in getattr(choice.logprobs, name)] == getattr(want.logprobs, name)
    checked(Completion, web.sdk.completions.create(**PLAIN, prompt=[5, 6], max_tokens=2))


def test_a_tool_loop(web):
    [choice] = checked(ChatCompletion, web.sdk.chat.completions.create(**PLAIN, messages=HELLO, tools=TOOLS)).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        THOUGHT,
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
    assert web.sdk.chat.completions.create(**PLAIN, messages=messages, tools=TOOLS).choices[0].message.content == ANSWER
    declined = web.sdk.chat.completions.create(**PLAIN, messages=HELLO, tools=TOOLS, tool_choice="none").choices[0]
    assert (declined.message.content, declined.message.tool_calls) == (GREETING, None)


def test_the_sdk_puts_a_streamed_call_together(web):
    with web.sdk.chat.completions.stream(**PLAIN, messages=HELLO, tools=STRICT) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        THOUGHT,
    )
    assert [call.function.parsed_arguments for call in choice.message.tool_calls] in (
        [{"city": "Oslo"}],
        [{"city": "Rome"}],
    )


def test_parse_and_forced_calls(web):
    parsed = web.sdk.chat.completions.parse(model="", messages=HELLO, response_format=Visit, n=3)
    assert all(isinstance(choice.message.parsed, Visit) for choice in parsed.choices)
    tools = [*STRICT, openai.pydantic_function_tool(Visit)]
    named = {"type": "function", "function": {"name": "Visit"}}
    for choice in web.sdk.chat.completions.parse(model="", messages=HELLO, tools=tools, tool_choice=named, n=3).choices:
        [call] = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Visit) and choice.message.reasoning_content == THOUGHT
    answered = [*HELLO, {"role": "tool", "content": "Sun"}]  # Left to itself, the model would now answer.
    forced = web.sdk.chat.completions.create(**PLAIN, messages=answered, tools=TOOLS, tool_choice="required")
    assert forced.choices[0].message.tool_calls[0].function.name == "weather"


def test_responses_with_a_tool_loop(web):
    asked = PLAIN | {"tools": [{"type": "function", **WEATHER, "strict": False}], "instructions": "Be brief."}
    first = checked(Response, web.sdk.responses.create(**asked, input="Hi", reasoning={"effort": "low"}))
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", {"city": "Oslo"})
    assert first.usage.output_tokens_details.reasoning_tokens == 1 and first.status == "completed"
    history = [*HELLO, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}]
    second = web.sdk.responses.create(**asked, input=history)
    as_chat = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "tool_calls": []}]
    as_chat[-1]["tool_calls"] = [{"id": "a", "function": {"name": call.name, "arguments": call.arguments}}]
    want = web.sdk.chat.completions.create(
        **PLAIN, tools=TOOLS, messages=[*as_chat, {"role": "tool", "content": "Sun"}]
    )
    assert (second.output_text, second.usage.input_tokens) == (ANSWER, want.usage.prompt_tokens)

    assert isinstance(web.sdk.responses.parse(model="", input="Hi", text_format=Visit).output_parsed, Visit)
    cut = web.sdk.responses.create(**PLAIN, input="Hi", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Hello")
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        web.sdk.responses.create(**PLAIN, input="Hi", previous_response_id=first.id)


@pytest.mark.parametrize("tools", [[], [{"type": "function", **WEATHER, "strict": False}]], ids=["text", "call"])
def test_responses_stream(web, tools):
    events = list(web.sdk.responses.create(**PLAIN, input="Hi", tools=tools, stream=True))
    for number, event in enumerate(events):
        assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    said = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert said == (THOUGHT + '{"city": "Oslo"}' if tools else GREETING)
    with web.sdk.responses.stream(**PLAIN, input="Hi", tools=tools) as stream:
        kinds = [item.type for item in stream.get_final_response().output]
    assert kinds == (["reasoning", "function_call"] if tools else ["message"])


def test_embeddings_and_scores(web, caller):
    result = checked(CreateEmbeddingResponse, web.sdk.embeddings.create(model="", input=["a b", "c"], dimensions=8))
    want = [each["embedding"] for each in caller.encode(["a b", "c"], dimensions=8)]
    np.testing.assert_allclose([item.embedding for item in result.data], want, atol=1e-5)
    body = {"query": "a", "items": ["b", "cd"], "label_token_ids": [3, 4]}
    np.testing.assert_allclose(web.http.post("/v1/score", json=body).json()["scores"], caller.score(**body), rtol=1e-3)


def test_prefixes_are_shared_only_under_one_salt(web):
    def cached(**salt):
        result = web.sdk.completions.create(**PLAIN, prompt="salted " * 10, max_tokens=1, extra_body=salt)
        return result.usage.prompt_tokens_details.cached_tokens

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in salts * 2] == [0, 0, 0, 64, 64, 64]


def test_an_abort_in_a_stream_is_an_error(web):
    slow = {"stop_regex": r"(.|.|.|.)*\1\1\d", "logit_bias": {ord("a") - ord("!"): 100}}
    with pytest.raises(openai.APIError, match="stop_regex took over"):
        list(web.sdk.completions.create(model="", prompt="a", stream=True, extra_body=slow))
    with pytest.raises(openai.BadRequestError, match="stop_regex took over"):
        web.sdk.completions.create(model="", prompt="a", extra_body=slow)


def test_sglangs_generate(web, caller):
    params = {"seed": 1, "max_new_tokens": 600, "ignore_eos": True}
    body = {"input_ids": [5, 6], "sampling_params": params, "return_logprob": True, "lora_path": None}
    whole, want = web.http.post("/generate", json=body).json(), caller.generate(None, params, [5, 6])
    assert (whole["text"], whole["output_ids"]) == (want["text"], want["output_ids"])
    *events, done = web.http.post("/generate", json=body | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert done == "data: [DONE]" and all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert chunks[-1]["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]
    several = web.http.post("/generate", json={"text": ["<|greet|>", "<|answer|>"], "sampling_params": greedy(9)})
    assert [result["text"] for result in several.json()] == [GREETING, ANSWER]
    assert web.http.get("/get_model_info").json()["parsers"] == {"tool_calls": "hermes", "reasoning": "<think>"}
