"""One set of limits, whichever way a request comes in."""

import base64
import io
import json

import pytest
from PIL import Image

from jaxserve import InvalidArgumentError, client
from jaxserve.api.admission import EngineCall, RequestLimits, admit
from jaxserve.openai.requests import COMPLETIONS, Translator
from jaxserve.serve import sglang
from jaxserve.sidecar import requests

LIMITS = RequestLimits(text_chars=20, n=3, stops=2, stop_chars=4, images=2, image_pixels=50, schema_bytes=6)


def png(side):
    Image.new("RGB", (side, side)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def as_a_body(prompt, params, images):
    return (
        Translator("m", (), None, LIMITS)
        .translate(COMPLETIONS, {"prompt": prompt, "image_data": images, **params})
        .call
    )


def as_a_message(prompt, params, images):
    return requests.generation(client.request(prompt, params, image_data=images), LIMITS)


@pytest.mark.parametrize("way", [as_a_body, as_a_message])
@pytest.mark.parametrize(
    ("at_limit", "past_it", "words"),
    [
        ({"prompt": "a" * 20}, {"prompt": "a" * 21}, "21 characters"),
        ({"prompt": [1] * 20}, {"prompt": [1] * 21}, "21 .*ids"),
        ({"n": 3}, {"n": 4}, "4 samples"),
        ({"stop": ["a", "b"]}, {"stop": ["a", "b"], "stop_regex": "c"}, "3 stop strings"),
        ({"stop": "abcd"}, {"stop": "abcde"}, "5 characters in a stop"),
        ({"regex": "éé"}, {"regex": "éééé"}, "8 bytes of regex"),
        ({"images": [png(1)] * 2}, {"images": [png(1)] * 3}, "3 images"),
        ({"images": [png(5)] * 2}, {"images": [png(5), png(6)]}, "61 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_holds_at_its_edge(way, at_limit, past_it, words):
    def admitted(prompt="a", images=None, **params):
        return admit(way(prompt, params, images), LIMITS, trusted=False)

    assert admitted(**at_limit).requests == at_limit.get("n", 1)
    with pytest.raises(InvalidArgumentError, match=words):
        admitted(**past_it)


@pytest.mark.parametrize("key", ["rid", "lora_path", "cache_salt", "token_ids_logprob"])
def test_a_limit_holds_for_each_prompts_own_value(key):
    def admitted(prompts, size):
        values = [[0] * size if key == "token_ids_logprob" else "a" * size] * prompts
        call = sglang.translate({"text": ["a"] * prompts, key: values}).call
        return admit(call, RequestLimits(name_chars=4, logprob_token_ids=4), trusted=False)

    assert admitted(5, 4).requests == 5
    with pytest.raises(InvalidArgumentError, match=r"has 5 .* limit is 4"):
        admitted(2, 5)


def test_only_a_trusted_caller_names_a_file(tmp_path):
    Image.new("RGB", (1, 1)).save(path := str(tmp_path / "a.png"))
    call = as_a_body("a", {}, [path])
    assert admit(call, LIMITS, trusted=True).images == [path]
    with pytest.raises(InvalidArgumentError, match="only a local caller"):
        admit(call, LIMITS, trusted=False)


def test_an_image_left_in_a_message_needs_trust():
    for part in ({"type": "image", "path": "a.png"}, {"type": "image_url", "image_url": "a.png"}):
        call = EngineCall("chat", {"messages": [{"role": "user", "content": [part]}]})
        assert admit(call, RequestLimits(), trusted=True) == call
        with pytest.raises(InvalidArgumentError, match="Only a local caller"):
            admit(call, RequestLimits(), trusted=False)


def test_a_schema_counts_in_the_bytes_of_its_shortest_form():
    params = {"json_schema": {"enum": ["é", "ü"]}}
    call = as_a_body("a", params, None)
    assert admit(call, RequestLimits(schema_bytes=len('{"enum":["é","ü"]}'.encode())), trusted=False) == call
    with pytest.raises(InvalidArgumentError, match="20 bytes"):
        admit(call, RequestLimits(schema_bytes=19), trusted=False)


def test_deep_nesting_is_refused_by_name():
    call = EngineCall("chat", {"messages": [], "tools": json.loads("[" * 1200 + "]" * 1200)})
    with pytest.raises(InvalidArgumentError, match="nested too deeply"):
        admit(call, RequestLimits(), trusted=False)
