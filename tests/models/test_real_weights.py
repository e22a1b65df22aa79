"""Published models of a gigabyte or more, against transformers and sentence-transformers."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import jaxserve
from tests.fixtures import ALL_LOGPROBS, CRAMPED, assert_follows_oracle, greedy
from tests.text.formats import tool

pytestmark = pytest.mark.large
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize("layout", [{}, {"tp_size": 4, "ep_size": 4}], ids=str)
def test_granites_mixture_answers_a_chat(layout):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    with jaxserve.Engine(GRANITE, device="cpu", dtype="float32", **CRAMPED, **layout) as engine:
        result = engine.chat(chat, greedy(8), **ALL_LOGPROBS)
    prompt = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(chat, add_generation_prompt=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    assert_follows_oracle(oracle, prompt["input_ids"], result)
    assert "Paris" in result["content"]


def test_granite_calls_a_tool_and_reads_its_result():
    tools, chat = [tool("get_weather", {"city": {"type": "string"}})], [{"role": "user", "content": "Weather in Oslo?"}]
    with jaxserve.Engine(GRANITE, device="cpu", dtype="bfloat16", max_total_tokens=1024) as engine:
        [call] = engine.chat(chat, greedy(40) | {"ignore_eos": False}, tools=tools)["tool_calls"]
        chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Snow"}]
        answer = engine.chat(chat, greedy(30) | {"ignore_eos": False}, tools=tools)["content"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Oslo"}'} and "snow" in answer.lower()


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_encoders_embed(name):
    texts = ["The sky is blue.", "Der Himmel ist blau, 天是蓝的。", "A <pad> in a text", "word " * 600]
    with jaxserve.Engine(name, device="cpu") as engine:
        got = [result["embedding"] for result in engine.encode(texts)]
    want = sentence_transformers.SentenceTransformer(name, device="cpu").encode(texts)
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)
