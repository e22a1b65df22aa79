"""Each endpoint's body against the engine's own call and the `openai` package's types, and rows that fail."""

import base64
import io
import json
import threading

import numpy as np
import pytest
import transformers
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion
from safetensors.numpy import load_file, save_file

import jaxserve
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.images import fetch as image_fetch
from jaxserve.jobs.runner import RequestLimits
from tests.encoders import save_bert
from tests.fixtures import cpu_engine, greedy
from tests.jobs.files import SMALL, bodies, id_rows, read, request, run
from tests.models.gemma import picture, save_gemma
from tests.text.test_schemas import chain

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    save_gemma(folder := tmp_path_factory.mktemp("gemma"))
    with jaxserve.Engine(folder, device="cpu", **SMALL | {"context_length": 48}) as engine:
        yield engine


def with_image(source):
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "?"}]
    return [{"role": "user", "content": parts}]


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def test_chat_and_completions(gemma, tmp_path):
    sampling = {"seed": 3, "n": 2, "top_k": 20}
    summary, rows = run(
        gemma,
        tmp_path,
        [
            request("a", "chat/completions", messages=HELLO, max_tokens=5, logprobs=True, top_logprobs=2, **sampling),
            request("b", prompt=["ab", "cde"], max_tokens=5, logprobs=2, stream=False, user="me\u2028", **sampling),
            {"messages": HELLO, "temperature": 0, "model": "gpt-4o", "stop": None},
            {"prompt": "abc", "max_tokens": 0.0, "echo": True, "logprobs": 0},
        ],
    )
    chat, completion, bare, echoed = bodies(rows)
    scored = {"sampling_params": {"max_new_tokens": 5, **sampling}, "return_logprob": True, "top_logprobs_num": 2}

    chat = ChatCompletion.model_validate(chat, strict=True)
    for choice, want in zip(chat.choices, gemma.chat(HELLO, **scored), strict=True):
        assert (choice.message.content, choice.finish_reason) == (want["text"], "length")
        got = [[entry.logprob, *(top.logprob for top in entry.top_logprobs)] for entry in choice.logprobs.content]
        meta = want["meta_info"]
        pairs = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        np.testing.assert_allclose(got, [[own[0], top[0][0], top[1][0]] for own, top in pairs], atol=1e-4)

    completion = Completion.model_validate(completion, strict=True)
    assert [c.text for c in completion.choices] == [r["text"] for r in gemma.generate(["ab", "cde"], **scored)]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (5, 20)
    assert completion.user == "me\u2028"

    assert ChatCompletion.model_validate(bare).usage.total_tokens == 48
    assert echoed["choices"][0]["text"] == "abc"
    assert [value is None for value in echoed["choices"][0]["logprobs"]["token_logprobs"]] == [True, False, False]
    assert [row["custom_id"] for row in rows] == ["a", "b", "3", "4"]
    assert (summary.done, summary.cut, summary.completion_tokens) == (4, 4, 30 + bare["usage"]["completion_tokens"])


@pytest.mark.parametrize("local", [True, False])
def test_images_and_who_may_name_a_file(gemma, tmp_path, monkeypatch, local):
    picture(0).save(path := tmp_path / "a.png")
    fetched = []
    monkeypatch.setattr(image_fetch, "fetch", lambda url, _: fetched.append(url) or path.read_bytes())
    sources = [data_url(picture(0)), str(path), path.as_uri(), "http://127.0.0.1/a.png"]
    rows = [{"messages": with_image(source), **greedy(4)} for source in sources]
    rows.append({"prompt": "user:<start_of_image>?\n", "image_data": str(path), **greedy(4)})
    _, rows = run(gemma, tmp_path, rows, local=local)
    want = gemma.chat(with_image(picture(0)), greedy(4))["text"]
    assert want != gemma.chat(with_image(picture(1)), greedy(4))["text"]
    for body in bodies(rows[: 4 if local else 1]):
        assert ChatCompletion.model_validate(body).choices[0].message.content == want
    assert [row["error"] and "only a local caller" in row["error"]["message"] for row in rows[1:]] == [
        None if local else True
    ] * 4
    assert len(fetched) == local


BAD = [
    (b'{"custom_id": "cut", "url": ', "not JSON"),
    (b"[1]", "a JSON object"),
    (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    (b'{"prompt": "a", "temperature": NaN}', "temperature"),
    (b'{"prompt": "a", "stop": ' + b"[" * 1200 + b"]" * 1200 + b"}", "nested too deeply"),
    (request("good", prompt="again"), "already used on line 1"),
    (request("surrogate", prompt="a\ud800"), "surrogate"),
    (request("\ud800", prompt="a"), "custom_id"),
    ({"prompt": "a", "\ud800": 1}, "Unknown key"),
    (request("url", "images", prompt="a"), "url is"),
    (request("method", prompt="a") | {"method": "GET"}, "POST"),
    ({"text": "a"}, "needs a url and a body"),
    (request("long", prompt="a" * 100), "100 tokens"),
    (request("10 MB", prompt="a" * 10_000_000), "10,000,000 characters"),
    (request("huge", prompt="a" * 12_000_000), "limit is 11,000,000"),
    ({"prompt": "a", "max_token": 3}, "Did you mean 'max_tokens'"),
    ({"prompt": "a", "max_tokens": 3, "max_new_tokens": 4}, "contradicts"),
    ({"prompt": "a", "stream": True}, "stream"),
    ({"prompt": "<start_of_image>", "image_data": "file://~a%00"}, "cannot be read"),
    ({"prompt": "<start_of_image>", "image_data": "~a\0"}, "neither a file"),
    ({"prompt": "a", "lora_path": "x"}, "adapter"),
    ({"prompt": "a", "guided_json": {}}, "Use 'json_schema'"),
    ({"prompt": "a", "stop_regex": "(a"}, "stop_regex does not compile"),
    ({"prompt": [[1], [9999]]}, "input_ids"),
    ({"prompt": [[[1], [2]]]}, "prompt[0][0] is [1]"),
    ({"messages": HELLO, "tools": True}, "tools is True"),
    ({"prompt": ["a", "b"], "n": 3}, "6 samples"),
    ({"prompt": "a", "stop": list("abc")}, "3 stop strings"),
    ({"prompt": "a", "regex": "a" * 300}, "300 bytes of regex"),
    ({"prompt": "a", "json_schema": {"type": "nonsense"}}, "json_schema"),
    ({"messages": with_image("x") * 2}, "2 images"),
    ({"messages": HELLO, "top_logprobs": 2}, "logprobs: true"),
    (request("score", "score", query=[1] * 3000, items=[[1]] * 2000, label_token_ids=[1]), "6,000,000 characters"),
    (request("rerank", "rerank", query="a", documents=["b"]), "cross-encoder"),
]


def test_each_bad_row_is_an_error_row_and_the_rest_completes(gemma, tmp_path):
    limits = RequestLimits(line_bytes=11_000_000, n=4, stops=2, images=1, schema_bytes=200)
    good = [request(name, prompt="a", max_tokens=2) for name in ("good", "last")]
    summary, rows = run(gemma, tmp_path, [good[0], *(row for row, _ in BAD), good[1]], limits=limits)
    assert (summary.done, summary.failed, summary.finished) == (len(BAD) + 2, len(BAD), True)
    assert len(bodies([rows[0], rows[-1]])) == 2
    for line, (row, (_, cause)) in enumerate(zip(rows[1:-1], BAD, strict=True), 2):
        assert row["response"]["body"] == {"error": row["error"]}
        assert cause in ErrorObject.model_validate(row["error"]).message
        assert (row["error"]["line"], row["response"]["status_code"]) == (line, 400)
    ids = [row["custom_id"] for row in rows if row["custom_id"]]
    assert {"cut", "surrogate", "huge"} <= set(ids) and len(set(ids)) == len(ids)


def test_a_grammar_that_would_end_the_process_is_an_error_row(smol, tmp_path):
    rows = [{"prompt": "a", "json_schema": chain(4000)}, {"prompt": "a", "regex": "a?" * 30_000}]
    *bad, good = run(smol, tmp_path, [*rows, {"prompt": "a", "regex": "bc"}])[1]
    assert "too long a chain" in bad[0]["error"]["message"] and "limit is 4,096" in bad[1]["error"]["message"]
    assert bodies([good])[0]["choices"][0]["text"] == "bc"


def test_size_is_checked_before_tokenizing_which_never_holds_up_a_step(gemma, tmp_path, monkeypatch):
    seen, encode = [], Tokenizer.encode

    def watched(self, text, **options):
        seen.append((text, threading.current_thread()))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    large = [{"prompt": "a" * 101}, {"messages": [{"role": "user", "content": "a" * 101}]}]
    _, rows = run(gemma, tmp_path, [*large, {"prompt": "b", "max_tokens": 1}], limits=RequestLimits(text_chars=100))
    assert [row["error"] and "limit is 100" in row["error"]["message"] for row in rows] == [True, True, None]
    [(text, thread)] = seen
    assert text == "b" and thread is not gemma._served.worker.run(threading.current_thread)


def test_ids_without_a_tokenizer_and_an_impossible_token(ids_engine, tmp_path):
    asked = {"top_k": 2, "seed": 5, "ignore_eos": True, "logprobs_mode": "sampled", "max_new_tokens": 3}
    [body] = bodies(run(ids_engine, tmp_path, [{"prompt": [1, 2], "logprobs": 3, **asked}])[1])
    want = ids_engine.generate(None, asked, [1, 2], return_logprob=True, top_logprobs_num=3)
    assert want["meta_info"]["output_top_logprobs"][0][2][0] == -np.inf
    [choice] = Completion.model_validate(body, strict=True).choices
    assert choice.token_ids == want["output_ids"]
    assert min(choice.logprobs.top_logprobs[0].values()) == -9999


def test_ids_as_a_data_frame_writes_them(ids_engine, tmp_path):
    want = ids_engine.generate(None, greedy(2), [1, 2])["output_ids"]
    rows = [{"prompt": ids, **greedy(5.0, stop_token_ids=[float(want[1])])} for ids in ([1.0, 2.0], [[1.0, 2]], [1.5])]
    *good, bad = run(ids_engine, tmp_path, rows)[1]
    assert [body["choices"][0]["token_ids"] for body in bodies(good)] == [want, want]
    assert "prompt is [1.5]" in bad["error"]["message"]


def test_the_seed_follows_the_id_and_not_the_place(ids_engine, tmp_path):
    def sampled(name, ids):
        (folder := tmp_path / name).mkdir()
        _, rows = run(ids_engine, folder, [request(id_, prompt=[1], max_tokens=8) for id_ in ids])
        return [body["choices"][0]["token_ids"] for body in bodies(rows)]

    first = sampled("one", ["a", "b", 7])
    assert first == sampled("two", ["7", "b", "a"])[::-1]
    assert len(set(map(tuple, first))) == 3


def test_scores(ids_engine, tmp_path):
    asked = {"query": [1, 2], "items": [[3], [4, 5]], "label_token_ids": [7, 8], "apply_softmax": True}
    _, rows = run(ids_engine, tmp_path, [request(1, "score", **asked), request(2, "score", query=[1], items=[[2]])])
    np.testing.assert_allclose(bodies(rows[:1])[0]["scores"], ids_engine.score(**asked), atol=1e-5)
    assert "no label_token_ids" in rows[1]["error"]["message"]


def test_a_schema_holds_in_a_chat_row(smol, tmp_path):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    rows = [{"messages": HELLO, "response_format": asked, "max_tokens": 24}] * 2
    for body in bodies(run(smol, tmp_path, rows)[1]):
        [choice] = ChatCompletion.model_validate(body, strict=True).choices
        assert choice.finish_reason == "stop" and json.loads(choice.message.content) in ({"ok": True}, {"ok": False})


def test_logits_that_are_not_finite_fail_their_rows_and_not_the_job(tiny_copy, tmp_path):
    weights = load_file(tiny_copy / "model.safetensors")
    weights["model.norm.weight"] = np.full_like(weights["model.norm.weight"], np.nan)
    save_file(weights, tiny_copy / "model.safetensors")
    with cpu_engine(tiny_copy, **SMALL) as engine:
        score = request("score", "score", query=[1], items=[[2]], label_token_ids=[3])
        for row in run(engine, tmp_path, [*id_rows(1), score])[1]:
            assert row["response"]["status_code"] == 500 and "not finite" in row["error"]["message"]


def test_embedding_rows_share_steps_and_a_bad_one_fails_alone(tmp_path):
    save_bert(tmp_path / "model")
    texts = [[f"a {letter}", "b " * 40] for letter in "cdefghijklmnopqrstuvwxyz"]
    rows = [request(n, "embeddings", input=pair) for n, pair in enumerate(texts)]
    rows += [
        request("packed", "embeddings", input="a c", encoding_format="base64", dimensions=32),
        request("narrow", "embeddings", input="a c", dimensions=8),
        request("ids", "embeddings", input=[2, 5, 7, 3]),
        request("bad", "embeddings", input=["a", "\ud800"]),
        request("wide", "embeddings", input="a", dimensions=33),
        request("whole", "embeddings", input="b " * 40, truncate=False),
        *id_rows(1),
    ]
    with jaxserve.Engine(tmp_path / "model", device="cpu") as engine:
        summary, rows = run(engine, tmp_path, rows)
        assert engine.get_server_info()["steps"] < 10
        want = np.reshape([r["embedding"] for r in engine.encode([t for pair in texts for t in pair])], (24, 2, -1))
        cut = engine.encode("a c", dimensions=8)["embedding"]
    *plain, packed, narrow, ids = bodies(rows[:-4])
    np.testing.assert_allclose(narrow["data"][0]["embedding"], cut, atol=1e-5)
    got = [[item.embedding for item in CreateEmbeddingResponse.model_validate(body).data] for body in plain]
    np.testing.assert_allclose(got, want, atol=1e-5)
    unpacked = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose([unpacked, ids["data"][0]["embedding"]], [want[0, 0]] * 2, atol=1e-5)
    for row, cause in zip(rows[-4:], ["surrogate", "dimensions", "42 tokens", "encoder"], strict=True):
        assert cause in row["error"]["message"]
    assert (summary.failed, summary.cut) == (4, 24)


def test_rerank(tmp_path):
    save_bert(tmp_path / "model", transformers.BertForSequenceClassification, num_labels=1)
    documents = ["b", "c d", "e f g"]
    with jaxserve.Engine(tmp_path / "model", device="cpu") as engine:
        rows = [request(query, "rerank", query=query, documents=documents, top_n=2) for query in "az"]
        run(engine, tmp_path, rows)
        for query, body in zip("az", bodies(read(tmp_path / "out.jsonl")), strict=True):
            scores = np.array([result["score"] for result in engine.rerank([[query, text] for text in documents])])
            best = np.argsort(-scores)[:2]
            assert [(r["index"], r["document"]["text"]) for r in body["results"]] == [(n, documents[n]) for n in best]
            np.testing.assert_allclose([r["relevance_score"] for r in body["results"]], scores[best], atol=1e-5)
