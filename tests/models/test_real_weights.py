"""Published models that are too large or too slow for every run, against transformers and sentence-transformers."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.cbook
import numpy as np
import PIL.Image
import pytest
import sentence_transformers
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import jaxserve
from tests.fixtures import ALL_LOGPROBS, CRAMPED, assert_follows_oracle, greedy, logprobs_of
from tests.models.towers import SMOLVLM
from tests.serve.harness import Server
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


def test_smolvlm_describes_a_photograph_in_python_by_the_command_and_over_http(tmp_path):
    name, question = SMOLVLM, "Describe this picture."
    photo = Path(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(name), tokenizer, 64)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[PIL.Image.open(photo)], return_tensors="pt")
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    made = oracle.generate(
        **inputs, do_sample=False, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
    )
    ids = made.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    print(want := tokenizer.decode(ids, skip_special_tokens=True))

    sizes = {"max_total_tokens": 2048, "chunked_prefill_size": 512, "page_size": 16, "dtype": "float32"}
    sizes["device"] = jax.default_backend()
    with jaxserve.Engine(name, **sizes) as engine:
        result = engine.chat(chat, greedy(24), image_data=photo, return_logprob=True)
    assert (result["output_ids"], result["meta_info"]["prompt_tokens"]) == (ids, inputs["input_ids"].shape[1])
    np.testing.assert_allclose(logprobs_of(result), torch.cat(made.logits).log_softmax(1).amax(1), atol=1e-4, rtol=0)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in sizes.items()]
    command = [sys.executable, "-m", "jaxserve.generate", f"--model={name}", f"--image={photo}", f"--prompt={question}"]
    printed = subprocess.check_output([*command, *flags, "--max-new-tokens=24", "--json"], stdin=subprocess.DEVNULL)
    assert json.loads(printed)["output_ids"] == ids

    url = "data:image/jpeg;base64," + base64.b64encode(photo.read_bytes()).decode()
    chat[0]["content"][0] = {"type": "image_url", "image_url": {"url": url}}
    with Server(name, tmp_path, *flags, "--context-length=2048") as server:
        reply = server.ready().sdk.chat.completions.create(model=name, messages=chat, temperature=0, max_tokens=24)
    assert reply.choices[0].message.content.strip() == want.strip()
