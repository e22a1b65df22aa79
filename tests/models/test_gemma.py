"""Gemma 3 with images. Its text-only variants are in `variants.py`."""

import io
import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxserve
from benchmarks.common.shapes import SHAPES
from jaxserve.models.config import Settings
from jaxserve.models.registry import build_model
from tests.fixtures import CRAMPED, cpu_engine, greedy
from tests.models.gemma import COUNT, PLACEHOLDER, START, oracle_with_images, picture, processor, save_gemma

A, B, WIDE = picture(0), picture(1), picture(2, 70, 20)
MARK = "<start_of_image>"
PROMPTS = [
    ("no image here, and longer than the window", []),
    (f"one\n{MARK} then a tail beyond the window", [A]),
    (f"{MARK}{MARK} two in a row", [A, B]),
    (f"abc {MARK} and later on {MARK}", [B, A]),
]
EVERY = {"token_ids_logprob": list(range(160)), "return_logprob": True}
OPTIONS = {**CRAMPED, "chunked_prefill_size": 11, "max_running_requests": 4, "skip_tokenizer_init": False}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_gemma(folder)


@pytest.fixture
def engine(gemma):
    with cpu_engine(gemma[0], **OPTIONS) as engine:
        yield engine


def inputs_for(text, images, **options):
    crops = {"pan_and_scan_min_crop_size": 16} if options else {}
    return processor()(text=text, images=images or None, **options, **crops)


def assert_matches(oracle, inputs, result, tolerance=1e-4):
    meta = result["meta_info"]
    assert meta["prompt_tokens"] == len(inputs["input_ids"][0])
    rows = [row for row in meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"] if row]
    want = oracle_with_images(oracle, inputs, result["output_ids"][:-1])[-len(rows) :]
    np.testing.assert_allclose([[entry[0] for entry in row] for row in rows], want, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_no_one_and_two_images_under_chunks_and_preemption(gemma, engine):
    texts, images = zip(*PROMPTS, strict=True)
    results = engine.generate(list(texts), greedy(30), image_data=list(images), logprob_start_len=0, **EVERY)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_matches(gemma[1], inputs_for(*prompt), result)
    info = engine.get_server_info()
    assert info["preemptions"] > 0 and info["images_encoded"] == 2
    scores = results[1]["meta_info"]["input_token_logprobs"][1:]
    assert all((logprob is None) == (token == PLACEHOLDER) for logprob, token, _ in scores)


def test_a_cached_prefix_covers_the_image_and_never_ends_inside_one(gemma, engine):
    def cached(text, image):
        result = engine.generate(text, greedy(3, repetition_penalty=1.0001), image_data=image, **EVERY)
        assert_matches(gemma[1], inputs_for(text, [image]), result)
        return result["meta_info"]["cached_tokens"]

    # The placeholders are at 8 to 16, the end token at 17, and pages hold 4.
    assert cached(f"abcdef{MARK} and some more", A) == 0
    assert cached(f"abcdef{MARK} and some less", A) == 28
    assert cached(f"abcdef{MARK} and some more", B) == 8
    assert cached(f"abcdef{MARK}", A) == 8


@pytest.mark.slow
def test_chat_ids_and_pan_and_scan(gemma, request):
    engine = cpu_engine(gemma[0], **OPTIONS | {"max_total_tokens": 256})
    request.addfinalizer(engine.shutdown)
    png = io.BytesIO()
    WIDE.save(png, "PNG")
    parts = [
        {"type": "text", "text": "see "},
        {"type": "image_url", "image_url": {"url": png.getvalue()}},
        {"type": "image"},
    ]
    text = f"user:see {MARK}{MARK}"
    for crops in ({}, {"do_pan_and_scan": True}):
        inputs = inputs_for(text, [WIDE, A], **crops)
        options = {"pan_and_scan": bool(crops), **EVERY}
        assert inputs["input_ids"][0].count(START) == (6 if crops else 2)
        assert_matches(
            gemma[1], inputs, engine.chat([{"role": "user", "content": parts}], greedy(2), image_data=A, **options)
        )
        assert_matches(gemma[1], inputs, engine.generate(None, greedy(2), inputs["input_ids"][0], [WIDE, A], **options))


@pytest.mark.slow
def test_the_bank_keeps_the_latest_images(gemma, monkeypatch, compilations):
    monkeypatch.setattr("jaxserve.engine.limits.IMAGES_KEPT", 3)
    with cpu_engine(gemma[0], **OPTIONS | {"chunked_prefill_size": 32, "disable_radix_cache": True}) as engine:
        engine.warmup()
        compilations.clear()
        for seeds, total in (([0, 1, 2], 3), ([0], 3), ([3, 4], 5), ([0, 1], 6), ([5, 6, 7, 8, 9], 11)):
            images = [picture(seed) for seed in seeds]
            result = engine.generate(MARK * len(seeds), greedy(1), image_data=images, **EVERY)
            assert_matches(gemma[1], inputs_for(MARK * len(seeds), images), result)
            assert engine.get_server_info()["images_encoded"] == total
        assert not compilations


def test_an_encoded_image_is_shared_only_under_one_salt(gemma, engine):
    """Otherwise the time to the first token would show that someone else has sent it."""
    image, encoded = picture(77), []
    for salt in ("a", "b", None) * 2:
        before = engine.get_server_info()["images_encoded"]
        text = f"{len(encoded)}{MARK}"  # No cached prefix reaches the image.
        result = engine.generate(text, greedy(1), image_data=image, cache_salt=salt, **EVERY)
        encoded.append(engine.get_server_info()["images_encoded"] - before)
        assert_matches(gemma[1], inputs_for(text, [image]), result)
    assert encoded == [1, 1, 1, 0, 0, 0]


def test_new_weights_encode_an_image_again(gemma, engine):
    right = engine.model
    for weights in (jax.tree.map(lambda weight: weight / 2, right), right):
        engine.update_weights_from_tensor(weights)
        result = engine.generate(MARK, greedy(1), image_data=A, **EVERY)
    assert_matches(gemma[1], inputs_for(MARK, [A]), result)


@pytest.mark.slow
def test_on_four_devices_in_two_groups(gemma):
    texts, images = zip(*PROMPTS, strict=True)
    with cpu_engine(gemma[0], **OPTIONS, tp_size=4, attn_dp_size=2) as engine:
        for prompt, result in zip(
            PROMPTS, engine.generate(list(texts), greedy(2), image_data=list(images), **EVERY), strict=True
        ):
            assert_matches(gemma[1], inputs_for(*prompt), result)


@pytest.mark.gpu
def test_on_the_tuned_kernels(gemma):
    texts, images = zip(*PROMPTS, strict=True)
    options = OPTIONS | {"device": "cuda", "dtype": "float32", "kernel_backend": "tuned", "chunked_prefill_size": 32}
    with cpu_engine(gemma[0], **options) as engine:
        results = engine.generate(list(texts), greedy(4), image_data=list(images), logprob_start_len=0, **EVERY)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_matches(gemma[1], inputs_for(*prompt), result)


@pytest.mark.parametrize(
    ("original_format", "tower"),
    [
        (True, "vision_tower."),
        (True, "vision_tower.vision_model."),
        (False, "vision_tower."),
        (False, "vision_tower.vision_model."),
    ],
)
def test_forward_from_each_checkpoint_layout(tmp_path, original_format, tower):
    oracle = save_gemma(tmp_path, original_format)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    renamed = {re.sub(r"vision_tower\.(vision_model\.)?", tower, name): value for name, value in weights.items()}
    assert any(name.startswith(("" if original_format else "model.") + tower) for name in renamed)
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    inputs = inputs_for(*PROMPTS[3])
    ids, pixels = np.array(inputs["input_ids"]), np.array(inputs["pixel_values"])
    logits = jax.jit(jaxserve.forward)(jaxserve.load_model(tmp_path, device="cpu"), ids, pixel_values=pixels)
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), oracle_with_images(oracle, inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompt": MARK}, "0 images, but the prompt has places for 1"),
        ({"prompt": "x", "image_data": A}, "1 images, but the prompt has places for 0"),
        ({"prompt": [MARK, MARK], "image_data": [A, b"not a picture"]}, "Item 1: "),
        ({"prompt": [MARK, MARK], "image_data": [A]}, "1 entries for 2 prompts"),
        ({"input_ids": [START, *[PLACEHOLDER] * (COUNT - 1)], "image_data": A}, "not 9 in a row"),
        ({"input_ids": [PLACEHOLDER + 1]}, "input_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_fails_alone(engine, call, message):
    with pytest.raises(jaxserve.InvalidArgumentError, match=message):
        engine.generate(**call)
    assert len(engine.generate(MARK, greedy(1), image_data=A)["output_ids"]) == 1


def test_a_text_model_refuses_images(smol):
    with pytest.raises(jaxserve.InvalidArgumentError, match="image_data is given, but this model reads only text"):
        smol.generate("x", image_data=A)
    with pytest.raises(jaxserve.InvalidArgumentError, match="is an image, but this model reads only text"):
        smol.chat([{"role": "user", "content": [{"type": "image", "image": A}]}])


@pytest.mark.slow
def test_the_command_takes_images_without_pytorch(gemma, tmp_path):
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")
    script = (
        "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('jaxserve.generate', run_name='__main__')"
    )
    flags = [
        f"--model={gemma[0]}",
        "--prompt=hi",
        "--max-new-tokens=3",
        "--json",
        "--max-total-tokens=64",
        "--device=cpu",
    ]
    images = [f"--image={tmp_path / name}" for name in ("a.png", "b.png")]
    done = subprocess.run([sys.executable, "-c", script, *flags, *images], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    ids = json.loads(done.stdout)["output_ids"]
    want = oracle_with_images(gemma[1], inputs_for(f"user:{MARK}{MARK}hi", [A, B]), ids[:-1])
    assert ids == want[-3:].argmax(-1).tolist()


def test_the_published_shape_and_its_cache():
    model = build_model(Settings(SHAPES["gemma-3-4b"]), jnp.bfloat16)
    assert f"{sum(leaf.size for leaf in jax.tree.leaves(model)) / 1e9:.3g}" == "4.3"
    assert [index for index, spec in enumerate(model.cache_specs) if spec.window is None] == [5, 11, 17, 23, 29]
    assert {spec.window for spec in model.cache_specs} == {None, 1024}


def test_overrides_reach_the_text_config(gemma):
    model = jaxserve.load_model(gemma[0], json_model_override_args={"text_config": {"sliding_window": 5}})
    assert model.cache_specs[0].window == 5 and model.config.hidden_size == 48
    with pytest.raises(jaxserve.InvalidArgumentError, match=r"text_config\.sliding_windw"):
        jaxserve.load_model(gemma[0], json_model_override_args={"text_config": {"sliding_windw": 5}})
    with pytest.raises(jaxserve.CheckpointError, match=r"text_config\.attn_logit_softcapping is 50"):
        jaxserve.load_model(gemma[0], json_model_override_args={"text_config": {"attn_logit_softcapping": 50}})


@pytest.mark.parametrize(
    "changes",
    [{"image_token_id": 5}, {"text_config": {"rope_theta": 5}}, {"text_config": {"rope_scaling": {}}}],
    ids=str,
)
def test_an_override_that_another_spelling_hides_is_refused(gemma, changes):
    with pytest.raises(jaxserve.InvalidArgumentError, match="json_model_override_args sets"):
        jaxserve.load_model(gemma[0], json_model_override_args=changes)


def test_images_whose_order_is_unclear_are_refused(engine):
    turns = [{"role": "user", "content": MARK}, {"role": "user", "content": [{"type": "image", "image": B}]}]
    with pytest.raises(jaxserve.InvalidArgumentError, match="their order"):
        engine.chat(turns, image_data=A)


def test_forward_with_no_images_or_raw_pixels(gemma):
    model, inputs = jaxserve.load_model(gemma[0], device="cpu"), inputs_for("text", [])
    logits = jax.jit(jaxserve.forward)(model, np.array(inputs["input_ids"]), pixel_values=np.zeros((0, 3, 24, 24)))
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), oracle_with_images(gemma[1], inputs), atol=1e-4)
    with pytest.raises(jaxserve.InvalidArgumentError, match="already normalised"):
        jaxserve.forward(model, [[PLACEHOLDER] * COUNT], pixel_values=np.zeros((1, 3, 24, 24), np.uint8))
