"""Programs that people point at the server, and a fuzzer."""

import json

import hypothesis
import pytest

from jaxserve.openai.requests import CHAT, COMPLETIONS, EMBEDDINGS, KEYS, RERANK, RESPONSES, SCORE
from jaxserve.serve.sglang import _KEYS
from tests.serve.harness import ADMIN_KEY, ANSWER, HELLO, KEY, WEATHER

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("more", [{}, {"streaming": True}, {"use_responses_api": True}], ids=str)
def test_langchain_runs_a_tool_loop(web, more, monkeypatch):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def weather(city: str) -> str:
        """Today's weather."""
        return f"Sun in {city}"

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = ChatOpenAI(model="tiny", base_url=f"{web.url}/v1", api_key=KEY, temperature=0, **more).bind_tools([weather])
    history = [HumanMessage("Hi")]
    while (reply := model.invoke(history)).tool_calls and len(history) < 5:
        history += [reply, *map(weather.invoke, reply.tool_calls)]
    assert (len(history), history[-1].content, reply.text) == (3, "Sun in Oslo", ANSWER)


def test_lm_eval_scores_the_same_over_http(web, caller, caller_folder, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    from jaxserve.lm_eval import JaxserveLM

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    over_http = get_model("local-completions")(
        base_url=f"{web.url}/v1/completions", model="tiny", tokenizer=str(caller_folder), batch_size=2, max_length=65
    )
    in_process = JaxserveLM(caller, max_length=64)
    asked = {
        "loglikelihood": [("One, two,", " three"), ("a<|greet|>", "Hello there."), ("Why", " not?")],
        "loglikelihood_rolling": [("A text that is scored whole.",)],
        "generate_until": [("a<|answer|>", {"until": ["."], "max_gen_toks": 8})],
    }
    for method, arguments in asked.items():
        requests = [Instance(method, {}, each, index) for index, each in enumerate(arguments)]
        got, want = (getattr(model, method)(requests) for model in (over_http, in_process))
        assert got == [each if isinstance(each, str) else pytest.approx(each, abs=1e-3) for each in want]
    assert want == ["It is sunny"]


def described_routes():
    """An OpenAPI document in which each key has its right type, an example, or any JSON value."""
    small = {"type": "integer", "minimum": -1, "maximum": 3}
    part = {"type": {"enum": ["text", "image_url", "image", "input_text", "input_image", "refusal"]}}
    part = loosely(part | {"text": {"type": "string"}, "image_url": {}})
    message = {"role": {"enum": ["user", "assistant", "tool"]}, "content": either({"type": "array", "items": part})}
    message |= {"type": {"enum": ["message", "reasoning", "function_call"]}, "tool_calls": {}, "call_id": {}}
    messages = {"type": "array", "maxItems": 2, "items": loosely(message)}
    function = loosely({"name": {"const": "f"}, "strict": {"type": "boolean"}, "parameters": {"type": "object"}})
    tools = either({"const": [{"type": "function", "function": WEATHER}]}, {"items": loosely({"function": function})})
    typed = {"messages": messages, "input": messages, "tools": tools, "tool_choice": {"enum": ["required", "auto"]}}
    typed |= dict.fromkeys(("n", "top_k", "logprobs", "top_logprobs", "dimensions", "logprob_start_len"), small)
    bases = {
        CHAT: {"messages": HELLO, "max_tokens": 2},
        COMPLETIONS: {"prompt": "a", "max_tokens": 2},
        RESPONSES: {"input": "a", "max_output_tokens": 2},
        EMBEDDINGS: {"input": "a"},
        RERANK: {"query": "a", "documents": ["b"]},
        SCORE: {"query": "a", "items": ["b"], "label_token_ids": [1]},
        "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 2}},
        "/v1/batches": {"input_file_id": "a", "endpoint": CHAT},
        "/unload_lora_adapter": {"lora_name": "a"},
    }
    keys = KEYS | {"/generate": _KEYS, "/v1/batches": ["metadata", "completion_window"]}
    paths = {}
    for path, base in bases.items():
        names = sorted({*keys.get(path, ()), *base, "stream", "stream_options", "model", "user"})
        changes = {"type": "object", "properties": {name: either(typed.get(name, {})) for name in names}}
        schema = changes | {"additionalProperties": False, "minProperties": 1, "maxProperties": 2}
        paths[path] = {"post": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}}
    for path in ("/v1/files/{id}", "/v1/files/{id}/content", "/v1/batches/{id}", "/v1/models/{id}"):
        paths[path] = {
            "get": {"parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]}
        }
    for path in ("/v1/files", "/v1/batches"):
        query = [{"name": name, "in": "query", "schema": {"type": "string"}} for name in ("limit", "after", "order")]
        paths.setdefault(path, {})["get"] = {"parameters": query}
    form = loosely({"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch", "other"]}})
    paths["/v1/files"]["post"] = {"requestBody": {"content": {"multipart/form-data": {"schema": form}}}}
    for operation in (operation for methods in paths.values() for operation in methods.values()):
        operation["responses"] = {"default": {"description": ""}}
    return {"openapi": "3.1.0", "info": {"title": "jaxserve", "version": "1"}, "paths": paths}, bases


def loosely(properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def either(*schemas):
    return {"anyOf": [*schemas, {"type": ["string", "boolean", "integer"]}, {}]}


def test_schemathesis_finds_no_status_500(web, pytestconfig):
    """Each case changes one or two keys of a good body, so that it gets past the first check."""
    import schemathesis

    document, bases = described_routes()
    schema, statuses = schemathesis.openapi.from_dict(document), set()
    for operation in (result.ok() for result in schema.get_all_operations()):

        @hypothesis.settings(
            max_examples=(60 if operation.path in bases else 10) * pytestconfig.getoption("draws"),
            deadline=None,
            derandomize=True,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy())
        def check(case):
            if case.method == "POST" and case.path in bases:
                case.body = bases[case.path] | case.body
            response = case.call(web.url, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
            statuses.add(response.status_code)
            assert response.status_code < 500 and "server_error" not in response.text, (case.body, response.text)
            assert response.status_code == 200 or "message" in json.loads(response.text)["error"]

        check()
    assert statuses == {200, 400, 404}
    web.assert_becomes_idle()
