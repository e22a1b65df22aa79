"""Whatever a line holds, it gets one row: a result, or an error that blames the line and not the server."""

import json
import threading

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from jaxserve.jobs.rows import Input
from jaxserve.jobs.runner import RequestLimits
from jaxserve.openai import requests as bodies
from tests.encoders import save_bert
from tests.fixtures import save_llama
from tests.jobs.files import SMALL, request, run, write
from tests.models.gemma import processor
from tests.values import VALUES, examples, paths_in, with_changed_bytes, with_value

PARTS = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
ROWS = {
    "decoder": [
        request(None, "chat/completions", messages=PARTS, max_tokens=1, logprobs=True),
        request(None, prompt=["a"], max_tokens=1, logprobs=1, stop=["b"], logit_bias={"1": 1}),
        request(None, prompt=[[1]], max_tokens=1, echo=True),
        request(None, "score", query="a", items=["b"], label_token_ids=[1]),
        request(None, "embeddings", input=[1]),
    ],
    "embedder": [request(None, "embeddings", input=["a"])],
    "reranker": [request(None, "rerank", query="a", documents=["b"])],
}


def start(kind, folder):
    if kind == "decoder":
        save_llama(folder, num_hidden_layers=1)
        processor().save_pretrained(folder)
        return jaxserve.Engine(folder, device="cpu", **SMALL | {"context_length": 16, "max_running_requests": 1})
    save_bert(folder, *[transformers.BertForSequenceClassification] * (kind == "reranker"), num_labels=1)
    return jaxserve.Engine(folder, device="cpu")


def paths_of(row):
    keys = {*bodies.KEYS[row["url"]], *bodies._ONLY_VALUE, *bodies._HARMLESS, *bodies._LABELS, "model", "lora_path"}
    return sorted({*paths_in(row), *(("body", key) for key in keys)}, key=str)


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.slow
def test_a_changed_value_gives_a_result_or_a_clear_error(kind, tmp_path_factory):
    places = st.sampled_from([(row, path) for row in ROWS[kind] for path in paths_of(row)])
    changed = st.builds(lambda place, value: with_value(*place, value), places, VALUES)

    @examples(12)
    @given(st.lists(changed, min_size=60, max_size=60))
    def holds(lines):
        _, rows = run(engine, tmp_path_factory.mktemp("job"), [*ROWS[kind], *lines], limits=RequestLimits(n=4))
        assert not any(row["error"] for row in rows[: len(ROWS[kind])])
        for number, (line, row) in enumerate(zip([*ROWS[kind], *lines], rows, strict=True), 1):
            error = row["error"] and (row["response"]["status_code"], row["error"]["line"])
            assert error in (None, (400, number)), (line, row["error"])

    with start(kind, tmp_path_factory.mktemp("model")) as engine:
        holds()


LINE = json.dumps(request("an id", prompt="é", max_tokens=2), ensure_ascii=False).encode()


@examples(400)
@given(st.binary(max_size=12) | with_changed_bytes(LINE, len(LINE)))
def test_damaged_bytes_never_reach_the_rows_around_them(tmp_path, damaged):
    lines = [request("before", prompt="a"), damaged, request("after", prompt="b")]
    source = Input(write(tmp_path / "in", lines), RequestLimits(), threading.Event())
    first, *between, last = source.rows(bytearray([1]) * source.count)
    assert [(row.custom_id, row.body, row.problem) for row in (first, last)] == [
        ("before", {"prompt": "a"}, None),
        ("after", {"prompt": "b"}, None),
    ]
    for row in between:
        assert row.problem or row.body == json.loads(damaged)["body"]
