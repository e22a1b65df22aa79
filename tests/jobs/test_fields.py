"""Every field of the `openai` package's requests, which model a row names, and tokens' bytes and offsets."""

import re

import pytest
import tokenizers
import transformers
from openai.types import CompletionCreateParams, EmbeddingCreateParams, chat
from transformers.convert_slow_tokenizer import bytes_to_unicode

from jaxserve import InvalidArgumentError, SamplingParams
from jaxserve.api.admission import RequestLimits
from jaxserve.openai.requests import CHAT, COMPLETIONS, EMBEDDINGS, Translator
from jaxserve.openai.responses import Responses
from jaxserve.openai.spelling import Spelling
from tests.fixtures import greedy
from tests.jobs.files import bodies, request, run

HELLO = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
BASES = {
    CHAT: (chat.CompletionCreateParams.__args__, {"messages": HELLO, "tools": [TOOL], "logprobs": True}),
    COMPLETIONS: (CompletionCreateParams.__args__, {"prompt": "a"}),
    EMBEDDINGS: ([EmbeddingCreateParams], {"input": "a"}),
}
HONOURED = {
    **{"messages": HELLO * 2, "prompt": "b", "input": "b", "tools": [TOOL] * 2, "tool_choice": "none", "echo": True},
    **{"frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {"1": 1}, "temperature": 0, "top_p": 0, "n": 2},
    **{"max_tokens": 3, "max_completion_tokens": 3, "seed": 1, "stop": "x", "logprobs": False, "top_logprobs": 1},
    **{"reasoning_effort": "low", "response_format": {"type": "json_object"}, "dimensions": 8},
    **{"parallel_tool_calls": False, "encoding_format": "base64", "user": "me", "metadata": {"a": "b"}},
}
HARMLESS = {
    **{"model": "ft:gpt-4o-mini:acme::x1", "service_tier": "flex", "store": True, "safety_identifier": "me"},
    **{"prompt_cache_key": "a", "prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h"},
    **{"prediction": {"type": "content", "content": "a"}, "stream_options": {"include_usage": True}, "stream": False},
    **{"modalities": ["text"], "verbosity": "medium", "best_of": 1, "suffix": ""},
}
REFUSED = {
    **{"audio": {"voice": "ash"}, "modalities": ["text", "audio"], "moderation": {}, "web_search_options": {}},
    **{"functions": [TOOL["function"]], "function_call": "auto", "verbosity": "low"},
    **{"stream": True, "best_of": 3, "suffix": "a"},
}


def translate(url, body, adapters=()):
    return Translator("served", adapters, None, RequestLimits()).translate(url, body)


@pytest.mark.parametrize("url", BASES)
def test_each_field_is_honoured_harmless_or_refused_by_name(url):
    def effect(**more):
        work = translate(url, base | more)
        return work.call.arguments, work.respond.keywords, work.labels

    types, base = BASES[url]
    for name in {name for each in types for name in each.__annotations__}:
        assert name in HONOURED | HARMLESS | REFUSED
        if name in HONOURED:
            assert effect(**{name: 2 if (url, name) == (COMPLETIONS, "logprobs") else HONOURED[name]}) != effect()
        if name in HARMLESS:
            assert effect(**{name: HARMLESS[name]}) == effect()
        if name in REFUSED:
            with pytest.raises(InvalidArgumentError, match=f"^{name} is"):
                effect(**{name: REFUSED[name]})


def test_rows_as_other_services_take_them(smol, tmp_path):
    plain = {"messages": HELLO, "max_tokens": 4}
    habits = HARMLESS | {"model": "llama3.2:3b", "parallel_tool_calls": False, "reasoning_effort": "low"}
    asked = [
        request("habits", "chat/completions", **plain, **habits, top_p=0, top_k=0, stop=""),
        request("azure", **plain, temperature=0, tools=[TOOL], tool_choice="none") | {"url": "/chat/completions"},
        request("bare", "chat/completions", **plain, add_generation_prompt=False, stop=["", "x"]),
    ]
    *same, bare = bodies(run(smol, tmp_path, asked)[1])
    want = smol.chat(HELLO, greedy(4))["text"]
    assert [body["choices"][0]["message"]["content"] for body in same] == [want, want]
    assert {body["model"] for body in same} == {smol.get_server_info()["model_path"]}
    assert bare["usage"]["prompt_tokens"] == len(smol.tokenizer.apply_chat_template(HELLO)["input_ids"])
    assert SamplingParams(top_k=0) == SamplingParams()


def test_which_model_a_row_names():
    def ran(**names):
        work = translate(COMPLETIONS, {"prompt": "a", **names}, adapters=["sql-lora", "a:b"])
        [name] = {work.respond([result([], [], "")])["model"], work.call.arguments.get("lora_path", "served")}
        return None if name == "served" else name

    assert [ran(), ran(model="served"), ran(model="a:b"), ran(model="served:a:b")] == [None, None, "a:b", "a:b"]
    assert ran(model="served:sql-lora") == ran(model="served", lora_path="sql-lora") == "sql-lora"
    for name in ("sql-lroa", "served:sql-lroa", "other:sql-lora", "gpt-4o"):
        with pytest.raises(InvalidArgumentError, match=f"model is '{name}', but must be one of served, sql-lora"):
            ran(model=name)


@pytest.fixture
def sentencepiece():
    """As Llama 2's: a start token, a mark before the first word, and bytes for other characters."""
    words = ["▁the", "▁red", "▁boat", "▁hello", "▁a", "▁", "é"]
    pieces = [(piece, -1.0) for piece in ["<unk>", "<s>", "</s>", *words, *(f"<0x{n:02X}>" for n in range(256))]]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0, byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def byte_level(smol_folder):
    return transformers.AutoTokenizer.from_pretrained(smol_folder)


def result(prompt, ids, text):
    meta = {"id": "a", "finish_reason": {"type": "stop"}, "prompt_tokens": 1, "completion_tokens": 1}
    meta["cached_tokens"] = 0
    for side, tokens in (("input", prompt), ("output", ids)):
        meta[f"{side}_token_logprobs"] = [(-1.0, token, None) for token in tokens]
        meta[f"{side}_top_logprobs"] = [[(-1.0, token, None)] for token in tokens]
    return {
        "text": text,
        "content": text,
        "reasoning_content": None,
        "tool_calls": [],
        "output_ids": ids,
        "meta_info": meta,
    }


def test_every_token_has_its_raw_bytes(byte_level, sentencepiece):
    spelling, table = Spelling(byte_level), {mark: byte for byte, mark in bytes_to_unicode().items()}
    for piece, token in byte_level.get_vocab().items():
        if token < 500 or not piece.lstrip("Ġ").isascii():
            assert spelling.raw(token) == bytes(map(table.get, piece))
    spelling = Spelling(sentencepiece)
    assert b"".join(map(spelling.raw, range(10, 266))) == bytes(range(256))


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("text", ["🦩", "hello 你好 é"])
def test_the_bytes_of_a_chat_spell_its_content(request, kind, text):
    tokenizer = request.getfixturevalue(kind)
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    body = Responses("m", Spelling(tokenizer)).chat([result([], ids, text)], with_ids=False)
    entries = chat.ChatCompletion.model_validate(body, strict=True).choices[0].logprobs.content
    assert len(entries) == len(ids) and bytes(byte for entry in entries for byte in entry.bytes).decode() == text
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries[:-1])


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("form", ["text", "ids"])
@pytest.mark.parametrize("prompt", ["the red boat", "the 🦩 e\u0301 \ufb01 red boat"])
def test_offsets_index_the_text(request, kind, form, prompt):
    tokenizer, output = request.getfixturevalue(kind), " red 你 boat"
    read = tokenizer.encode(prompt)
    written = tokenizer.encode(f"the{output}", add_special_tokens=False)[1:]
    written = [*written[:1], tokenizer.bos_token_id, *written[1:], tokenizer.eos_token_id]
    asked = {"echoes": [prompt if form == "text" else read], "with_ids": False}
    [choice] = Responses("m", Spelling(tokenizer)).completion([result(read, written, output)], **asked)["choices"]
    text, pairs = choice["text"], list(zip(*map(choice["logprobs"].get, ("tokens", "text_offset")), strict=True))
    for word in (" red", " boat"):
        assert [at for token, at in pairs if token == word] == [match.start() for match in re.finditer(word, text)]
    assert text.startswith(*next(pair for pair in pairs if pair[0].strip() == "the"))
    assert [at for _, at in pairs] == sorted(at for _, at in pairs) and pairs[-1][1] == len(text)
