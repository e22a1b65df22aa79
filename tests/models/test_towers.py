"""The families that read images of any size, against transformers and its image processors."""

import functools

import jax
import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.models.config import PixelSettings
from jaxserve.models.layers.params import parameters
from tests.fixtures import CRAMPED, cpu_engine, greedy, random_prompts
from tests.models.gemma import picture
from tests.models.towers import END, MARK, READERS, START, Idefics3ImageProcessorPil, save_tokenizer
from tests.models.variants import replace_weights
from tests.sharding.layouts import keywords
from tests.values import examples

A, B, WIDE = picture(0, 21, 13), picture(1, 9, 30), picture(2, 70, 6)
TEXT = random_prompts([60], vocab_size=START)[0]
FRAMED = [START, MARK, END]
PROMPTS = [
    ([*TEXT[:3], *FRAMED, *TEXT[3:17]], [A]),
    (TEXT[20:35], []),
    ([*TEXT[50:56], *FRAMED], [B]),
    ([*FRAMED, *FRAMED, *TEXT[40:42]], [WIDE, B]),
]
EVERY = {"token_ids_logprob": list(range(160)), "return_logprob": True}
NO_MARKS = {"logit_bias": {MARK: -100, START: -100}}
"""transformers would take a generated one for an image."""
MAIN = [
    "Qwen3-VL",
    "Qwen3.5-MoE with a tower",
    "Gemma 4, large, with a tower",
    "Gemma 4, small, with a tower",
    "Idefics3",
]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    def save(name):
        folder = tmp_path_factory.mktemp("reader")
        return folder, READERS[name](folder)

    return functools.cache(save)


def run(engine, reader, prompts, tokens=4, **options):
    """Holds each prompt's result to the oracle, and returns its cached tokens."""
    ids, images = map(list, zip(*prompts, strict=True))
    results = engine.generate(None, greedy(tokens, **NO_MARKS), ids, images, **EVERY, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(reader, *reader.prepare(*prompt), result)
    return [result["meta_info"]["cached_tokens"] for result in results]


def assert_matches(reader, ids, arrays, result):
    meta = result["meta_info"]
    rows = [row for row in meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"] if row]
    want = reader.logits(ids + result["output_ids"][:-1], arrays)[0].log_softmax(-1).detach()
    assert meta["prompt_tokens"] == len(ids)
    np.testing.assert_allclose([[entry[0] for entry in row] for row in rows], want[-len(rows) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.quick_for(name=["Qwen3-VL", "Gemma 4, large, with a tower"])
@pytest.mark.ci_for(name=["Qwen3-VL", "Gemma 4, large, with a tower", "Qwen3.5 with a tower", "SmolVLM2"])
def test_logits_and_gradients_of_a_padded_batch(name, tmp_path):
    reader = READERS[name](tmp_path / "weights")
    model, (ids, arrays) = jaxserve.load_model(tmp_path / "weights", device="cpu"), reader.prepare(*PROMPTS[3])
    weights = np.random.default_rng(0).normal(size=(len(ids), 160)).astype(np.float32) / len(ids) / 16
    batch = np.array([[0, 0, 0, *ids], [5] * (3 + len(ids))])
    mask = np.arange(batch.shape[1]) >= np.array([[3], [0]])

    def loss(model, arrays):
        logits = jaxserve.forward(model, batch, attention_mask=mask, **arrays)[0, 3:]
        return (logits * weights).sum(), logits

    gradients, got = nnx.jit(nnx.grad(loss, has_aux=True))(model, arrays)
    want = reader.logits(ids, arrays)[0]
    np.testing.assert_allclose(got, want.detach(), atol=1e-4, rtol=0)
    (want * torch.tensor(weights)).sum().backward()
    for tensor in reader.oracle.parameters():
        tensor.data = 1e-30 + (tensor.data * 0 if tensor.grad is None else tensor.grad)
    reader.oracle.save_pretrained(tmp_path / "gradients")
    wanted = dict(parameters(jaxserve.load_model(tmp_path / "gradients", device="cpu")))
    for path, gradient in nnx.to_flat_state(gradients):
        np.testing.assert_allclose(gradient[...], wanted[path][...], atol=2e-5, rtol=1e-3, err_msg=str(path))
    assert all(np.abs(leaf).max() > 1e-4 for leaf in jax.tree.leaves(gradients["vision"]) if leaf.ndim > 1)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.slow
def test_generation_with_chunks_preemption_and_hits_inside_an_image(name, readers):
    folder, reader = readers(name)
    room = 184 if "Gemma" in name else 72
    layout = {"Qwen3.5-MoE with a tower": (4, 2, 2), "Idefics3": (2,)}.get(name, (1,))
    with cpu_engine(folder, **CRAMPED | {"max_total_tokens": room}, **keywords(*layout)) as engine:
        run(engine, reader, PROMPTS * (2 if len(layout) > 1 else 1), 24, logprob_start_len=0)
        assert engine.get_server_info()["preemptions"] > 0
        engine.flush_cache()
        ids, images = PROMPTS[0]
        length = len(reader.prepare(ids, images)[0])
        # The positions after an image have to be right even if none of it is computed.
        assert run(engine, reader, [PROMPTS[0]]) == [0]
        assert run(engine, reader, [(ids + TEXT[:5], images)])[0] >= length - 4
        assert run(engine, reader, [(ids, [A.transpose(PIL.Image.Transpose.ROTATE_90)])])[0] <= 4
        if "3.5" not in name:
            end = length - 15  # Of the image's tokens.
            inside = run(engine, reader, [(ids[:5], images), (ids[:5], images)])[1]
            assert inside == (4 if "large" in name else (end - 1) // 4 * 4)


@pytest.mark.slow
@pytest.mark.every_bucket
def test_no_size_compiles_after_a_warm_up_and_a_small_bank_is_shared_in_turn(readers, compilations, monkeypatch):
    monkeypatch.setattr("jaxserve.engine.limits.IMAGES_KEPT", 0)
    folder, reader = readers("Qwen3-VL")
    options = CRAMPED | {"max_total_tokens": 256, "context_length": 32}
    random = np.random.default_rng(0)
    images = [picture(seed, *random.integers(3, 90, 2)) for seed in range(8)]
    with cpu_engine(folder, **options) as engine:
        engine.warmup()
        engine.generate(None, greedy(1, **NO_MARKS), [5], **EVERY)
        compilations.clear()
        for _ in range(2):  # The second time, every request begins in the last page of its own image.
            hits = run(engine, reader, [([START, MARK], [image]) for image in images], 1)
        assert not compilations and min(hits) > 0
        assert engine.get_server_info()["images_encoded"] > len(images)


@pytest.mark.parametrize("name", ["Qwen3-VL", "Gemma 4, small, with a tower"])
def test_any_size_is_resized_as_transformers_does(name, readers):
    folder, reader = readers(name)
    vision = jaxserve.load_model(folder, device="cpu").vision
    processor = vision.processor(PixelSettings(Checkpoint(folder).preprocessor_config()))

    @examples(25)
    @given(st.integers(1, 150), st.integers(1, 150))
    def holds(width, height):
        ids, arrays = reader.prepare([MARK], [image := picture(0, width, height)])
        with jax.disable_jit():
            want, grids = vision.from_processor(*arrays.values())
        got, [span] = processor.prompts(None).build([MARK], [image], None, None)
        assert got == ids and span.grid == tuple(grids[0])
        np.testing.assert_allclose(span.pixels * processor.scale + processor.offset, want[: len(ids)], atol=1e-5)

    holds()


@pytest.mark.parametrize("longest", [30, 12, 5000, None])
def test_tiles_are_cut_as_transformers_does(longest, readers):
    sizes = {"size": {"longest_edge": longest or 1}, "max_image_size": {"longest_edge": 12}, "do_resize": bool(longest)}
    processor = jaxserve.load_model(readers("Idefics3")[0], device="cpu").vision.processor(PixelSettings(sizes))
    for size in [(4000, 3)] if longest == 5000 else [(12, 12), (5, 3), (13, 12), (31, 50), (100, 4), (7, 60), (64, 64)]:
        want = Idefics3ImageProcessorPil(**sizes)([image := picture(0, *size)], return_tensors="np")["pixel_values"][0]
        got = np.concatenate([view.pixels for view in processor.frame(image).views])
        np.testing.assert_allclose(got * processor.scale + processor.offset, want.transpose(0, 2, 3, 1), atol=1e-5)


def test_text_and_chats_place_images_and_a_bad_request_fails_alone(readers):
    folder, reader = readers("Qwen3-VL")
    save_tokenizer(folder)
    larger = {"mm_process_config": '{"image": {"max_pixels": 1000000}}'}
    with cpu_engine(folder, **CRAMPED | {"max_total_tokens": 72}, skip_tokenizer_init=False, **larger) as engine:
        refused = {
            "1 images, but the prompt has 0 of <mark>": {"prompt": "x", "image_data": A},
            "0 images, but the prompt has 1 of <mark>": {"prompt": "<mark>"},
            "They need 1, or else all their 15 tokens": {"input_ids": [MARK] * 3, "image_data": A},
            "from 0 on must be 15 in a row": {"input_ids": [MARK, 5, *[MARK] * 14], "image_data": A},
            "no side may be over 200 times": {"prompt": "<mark>", "image_data": picture(0, 402, 2)},
            "22,500 tokens, but the limit is 16,384": {"prompt": "<mark>", "image_data": picture(0, 600, 600)},
            "has 100 tokens": {"prompt": "<mark>", "image_data": picture(0, 40, 40)},
            "pan_and_scan is for Gemma 3": {"prompt": "<mark>", "image_data": A, "pan_and_scan": True},
        }
        for message, call in refused.items():
            with pytest.raises(jaxserve.InvalidArgumentError, match=message):
                engine.generate(**call)
        spell, params = engine.tokenizer.convert_tokens_to_ids, greedy(2, **NO_MARKS)
        parts = [{"type": "text", "text": "<mark>"}, {"type": "image", "image": A}]
        whole = reader.prepare([*spell(list("<mark>")), MARK], [A])
        assert_matches(reader, *whole, engine.chat([{"role": "user", "content": parts}], params, **EVERY))
        assert_matches(reader, *whole, engine.generate(None, params, whole[0], A, **EVERY))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": {"max_pixel": 9}}, "sets max_pixel, which has no effect"),
        ({"video": {}}, "must be a JSON object such"),
    ],
    ids=str,
)
def test_processor_settings_are_honoured_or_refused(settings, message, readers):
    with pytest.raises(jaxserve.InvalidArgumentError, match=message):
        cpu_engine(readers("Qwen3-VL")[0], mm_process_config=settings, **CRAMPED)


def test_forward_names_a_layout_that_is_missing_or_wrong(readers):
    folder, reader = readers("Qwen3-VL")
    model, (ids, arrays) = jaxserve.load_model(folder, device="cpu"), reader.prepare(*PROMPTS[0])
    changes = {
        "image_grid_thw is missing": {"image_grid_thw": None},
        "image_position_ids is given, but this model has no use": {"image_position_ids": [0]},
        "15 image placeholders, but the 1 images need 20": {"image_grid_thw": [[1, 8, 10]]},
        "image_grid_thw needs pixel_values": {"pixel_values": None},
    }
    for message, change in changes.items():
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            jaxserve.forward(model, [ids], **arrays | change)


def test_experts_that_are_stacked_either_way_round(tmp_path):
    READERS["Qwen3-VL-MoE"](tmp_path)
    want, weights = (
        jaxserve.load_model(tmp_path, device="cpu"),
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
    )
    turned = {name: weight.mT.contiguous() for name, weight in weights.items() if ".experts." in name}
    assert {weight.ndim for weight in turned.values()} == {3}
    replace_weights(tmp_path, weights | turned)
    jax.tree.map(np.testing.assert_array_equal, jaxserve.load_model(tmp_path, device="cpu"), want)


@pytest.mark.slow
def test_a_checkpoint_without_its_tower_serves_text(tmp_path, caplog):
    reader = READERS["Qwen3.5 with a tower"](tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    replace_weights(tmp_path, {name: weight for name, weight in weights.items() if "visual" not in name})
    with cpu_engine(tmp_path, **CRAMPED) as engine:
        run(engine, reader, [PROMPTS[1]])
        assert "only text is read" in caplog.text and not engine.capabilities.reads_images
    replace_weights(tmp_path, {name: weight for name, weight in weights.items() if "blocks.1." not in name})
    with pytest.raises(jaxserve.CheckpointError, match=r"lacks model\.visual\.blocks\.1"):
        jaxserve.load_model(tmp_path, device="cpu")
