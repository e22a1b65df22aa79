"""From a set of features to checkpoints, and the keywords of an engine that has them."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import gguf
import jax
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

import jaxserve
from benchmarks.common import formats
from benchmarks.common.gguf_writer import write_gguf
from jaxserve import convert
from tests.combinations import plan
from tests.fixtures import TINY, cpu_engine, edit_json, save_llama
from tests.models import derived, towers
from tests.models.gemma import COUNT, END, PLACEHOLDER, START, processor, save_gemma, save_gemma_text
from tests.models.variants import DEEPSEEK, replace_weights, save_internlm2, save_mixture, save_phi3
from tests.sharding.layouts import keywords

END_TOKEN, LENGTH, ROPE_SWITCH = 157, 64, 30
CHARACTERS = [chr(code) for code in range(33, 127)]
"""The first tokens."""

_WIDTHS = {"hidden_size": 64, "intermediate_size": 128}
_EXPERTS = _WIDTHS | {"moe_intermediate_size": 64, "num_hidden_layers": 2}
_DEEPSEEK = _EXPERTS | {"kv_lora_rank": 64, "n_routed_experts": 8, "rms_norm_eps": 1e-6}
_DEEPSEEK |= {"rope_parameters": DEEPSEEK["rope_parameters"] | {"mscale": 0.8}}
_LATENT = _EXPERTS | {"kv_lora_rank": 64, "q_lora_rank": 64}
_DELTA = {"linear_value_head_dim": 8}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 64}
_GEMMA = _WIDTHS | {"query_pre_attn_scalar": 16}
_SAVE = {
    "Llama": [partial(save_llama, **_WIDTHS, attention_bias=True)],
    "DeepSeek": [
        partial(save_mixture, family="DeepseekV2", q_lora_rank=None, **_DEEPSEEK),
        partial(save_mixture, family="DeepseekV3", q_lora_rank=64, **_DEEPSEEK),
    ],
    "Hunyuan": [partial(save_mixture, family="HYV3", num_experts=8, **_EXPERTS)],
    "Gemma 3": [partial(save_gemma_text, **_GEMMA)],
    "Phi-3": [partial(save_phi3, **_WIDTHS, original_max_position_embeddings=ROPE_SWITCH, sliding_window=33)],
    "InternLM2": [partial(save_internlm2, **_WIDTHS)],
    "Qwen3.5 MoE": [partial(towers.save_qwen, "Qwen3_5Moe", **_DELTA_EXPERTS)],
    "Gemma 4": [partial(derived.save, "Gemma4", **derived.GEMMA4_SMALL, **_WIDTHS, moe_intermediate_size=64)],
}
_SAVE["Qwen3-VL"] = [partial(towers.save_qwen, "Qwen3VL", **_WIDTHS)]
_SAVE["Qwen3-VL MoE"] = [partial(towers.save_qwen, "Qwen3VLMoe", **_EXPERTS)]
_SAVE["SmolVLM"] = [partial(towers.save_smolvlm, **_WIDTHS)]
_SAVE |= {
    name: [partial(derived.save, family, **_WIDTHS | changes)]
    for name, family, changes in (
        ("Qwen2", "Qwen2", {}),
        ("Qwen3", "Qwen3", {}),
        ("Qwen3 MoE", "Qwen3Moe", _EXPERTS),
        ("Qwen3.5", "Qwen3_5", _DELTA),
        ("Qwen3-Next", "Qwen3Next", _DELTA_EXPERTS),
        ("Mistral", "Mistral", {}),
        ("Ministral", "Ministral", {}),
        ("Ministral 3", "Ministral3", {}),
        ("Mixtral", "Mixtral", {}),
        ("MiniMax M2", "MiniMaxM2", {}),
        ("Granite", "Granite", {}),
        ("Granite MoE", "GraniteMoe", {}),
        ("GLM-4 MoE", "Glm4Moe", _EXPERTS),
        ("GLM-4 MoE Lite", "Glm4MoeLite", _LATENT),
        ("DeepSeek V3.2", "DeepseekV32", _LATENT),
        ("GLM-5", "GlmMoeDsa", _LATENT | {"num_hidden_layers": 3}),
        ("gpt-oss", "GptOss", {}),
    )
}
_SAVE_WITH_TOWER = {
    "Gemma 3": [partial(save_gemma, **_GEMMA)],
    "Qwen3.5": [partial(towers.save_qwen, "Qwen3_5", **_WIDTHS, **_DELTA)],
    "Gemma 4": [
        partial(towers.save_gemma4, derived.SETTINGS["Gemma4"] | _EXPERTS | changes, {})
        for changes in (derived.GEMMA4_SMALL, {"use_bidirectional_attention": "vision"})
    ],
}
_FORMATS = {
    "Floats": ["safetensors", "orbax"],
    "8 bits": ["fp8", "int8", "FP8 by block", "FP8 by tensor", "int8 by block"],
    "4 bits": ["AWQ", "GPTQ with desc_act", "compressed-tensors 4-bit", "NVFP4", "NF4"],
    "GGUF": ["Q8_0", "Q4_0"],
}
_PACKED = re.compile(r"(?!.*vis).*\.layers\.\d+\..*(_proj|_with_mqa|wqkv|wo|w[123]|in_proj_(qkvz?|z)|wq_b)\.weight")
"""Under any family's prefix, but not in a tower."""
_DEVICES = {
    "One device": [(1,)],
    "tp_size": [(2,), (4,)],
    "ep_size": [(2, 2), (4, 2), (4, 4, 2)],
    "dp_size": [(2, 1, 2), (4, 1, 2)],
    "nnodes": [(2,), (4, 1, 2)],
}


class Setup(NamedTuple):
    options: dict
    model: object
    """The same weights on one device."""
    adapters: dict
    place_image: Callable
    """From an image to its ids and `forward`'s arrays."""
    description: str


def set_up(features, folder, chance):
    family, weights, devices, draft, *switches = features
    save = chance.choice((_SAVE | _SAVE_WITH_TOWER if "Images" in switches and weights != "GGUF" else _SAVE)[family])
    changes = {}
    if (family, weights) == ("Gemma 3", "GGUF"):  # The format has only the published pattern of windows.
        changes = {"num_hidden_layers": 6, "layer_types": None}
    floats = folder / "floats"
    oracle, form = save(floats, **changes), chance.choice(_FORMATS[weights])
    if isinstance(oracle, towers.Reader):  # Past the vocabulary none is drawn, which `forward` would take for an image.
        edit_json(floats / "config.json", image_token_id=PLACEHOLDER)
    place_image = partial(_placed, oracle)
    length = LENGTH + 72 * (family == "Gemma 4" and "Images" in switches)  # Its smallest images have 70 tokens.
    loading = _store(form, family, oracle, floats, folder / "stored")

    sizes = chance.choice(_DEVICES[devices])
    if devices != "dp_size" and {"Replicas", "hicache_size"} & {*switches}:  # Neither goes with groups.
        sizes = _DEVICES[devices][0]
    groups = sizes[2] if len(sizes) > 2 else 1
    limits = {"page_size": chance.choice([1, 2, 4, 8]), "chunked_prefill_size": chance.choice([5, 8, 13]) * groups}
    options = loading | keywords(*sizes) | limits | {"max_running_requests": 4 * groups, "max_total_tokens": length}
    options |= {"tokenizer_path": _save_tokenizer(folder / "tokenizer"), "dtype": "float32"}
    options |= {"nnodes": 2} if devices == "nnodes" else {}
    options |= {"kv_cache_dtype": "fp8_e4m3"} if "FP8 cache" in switches else {}
    options |= {"moe_a2a_backend": "ragged"} if "Ragged exchange" in switches else {}
    options |= {"hicache_size": 0.01} if "hicache_size" in switches else {}
    options |= {"enable_deterministic_inference": True} if "Deterministic" in switches else {}
    if "Replicas" in switches:
        options |= {"dp_size": 2}
    if draft != "No draft":
        options |= {"speculative_algorithm": draft, "speculative_num_steps": chance.randint(1, 3)}
        options |= {"speculative_max_batch_size": chance.choice([1, 4])}
        if draft != "NGRAM":
            options["speculative_draft_model_path"] = _save_draft(draft, family, floats, folder / "draft")
    description = f"{form}, {sizes}, {limits}"
    if weights == "GGUF" and family in ("Hunyuan", "InternLM2"):
        return Setup(options, None, {}, place_image, description)

    plain = {"kv_cache_dtype": options.get("kv_cache_dtype"), "enable_lora": True, "max_total_tokens": LENGTH}
    with cpu_engine(loading.pop("model_path"), **loading, **plain) as engine:
        model = engine.model
    assert (weights == "Floats") == all(leaf.dtype != np.uint8 for leaf in jax.tree.leaves(model.layers)), form
    adapters = {}
    if "Adapters" in switches:
        adapters = {f"rank {rank}": _random_adapter(model, rank) for rank in (2, 3, 8)}
        for name, adapter in adapters.items():
            jaxserve.save_lora(adapter, folder / name)
        options |= {"lora_paths": {name: str(folder / name) for name in adapters}, "max_loras_per_batch": 2}
    return Setup(options, model, adapters, place_image, description)


def _placed(saved, image):
    if isinstance(saved, towers.Reader):
        marks, arrays = saved.prepare([towers.MARK], [image])
        return [START, *[PLACEHOLDER] * len(marks), END], arrays
    pixels = np.array(processor().image_processor([image])["pixel_values"])
    return [START, *[PLACEHOLDER] * COUNT, END], {"pixel_values": pixels}


def _store(form, family, oracle, floats, path):
    if form in ("safetensors", "fp8", "int8"):
        return {"model_path": str(floats), "quantization": None if form == "safetensors" else form}
    if form == "orbax":
        assert convert.main(["--model", str(floats), "--output", str(path)]) == 0
    elif form in formats.FORMATS:
        settings, pack = formats.FORMATS[form]
        with mock.patch.object(formats, "PROJECTION", _PACKED):
            formats.write_quantized(floats, path, settings, lambda _, matrix: pack(matrix))
        for file in floats.glob("*processor_config.json"):
            (path / file.name).write_bytes(file.read_bytes())
    elif family in ("Hunyuan", "InternLM2"):
        writer = gguf.GGUFWriter(path := path.with_suffix(".gguf"), family.lower())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    else:
        write_gguf(path := path.with_suffix(".gguf"), oracle, lambda name: "F32" if "attn_k_b" in name else form)
    return {"model_path": str(path)}


def _save_tokenizer(folder):
    pieces = [*CHARACTERS, *sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - set(CHARACTERS))][:END_TOKEN]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<image>", "</image>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    return str(folder)


def _save_draft(algorithm, family, floats, folder):
    """For a family that has no such draft, that of another."""
    wanted = ("DeepSeek", "Hunyuan", *plan.LATER_WITH_NEXTN) if algorithm == "NEXTN" else ("Llama",)
    if algorithm in ("NEXTN", "EAGLE") and family not in wanted:
        _SAVE[wanted[0]][0](floats := folder.with_name("other"), num_hidden_layers=4)
    if algorithm == "EAGLE":
        save_llama(folder, **_WIDTHS, num_hidden_layers=1)
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        layers = {name: weight for name, weight in stored.items() if re.match(r"model\.layers(?!.*input_layer)", name)}
        replace_weights(folder, layers | {"fc.weight": torch.randn(64, 128) / 128})
    elif algorithm == "DFLASH":
        own = {"architectures": ["DFlashDraftModel"], "block_size": 4, "mask_token_id": 1, "target_layer_ids": [0, 1]}
        derived.save("Qwen3", folder, **_WIDTHS, edits=own)
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        layers = {name: weight for name, weight in stored.items() if re.match(r"model\.(layers|norm)", name)}
        replace_weights(folder, layers | {"fc.weight": torch.randn(64, 128) / 11, "hidden_norm.weight": torch.rand(64)})
    else:
        target = jaxserve.load_model(floats, "float32", device="cpu")
        reduced = {"captures": [1], "draft_vocab": np.arange(8, TINY["vocab_size"])}
        jaxserve.save_draft(
            jaxserve.init_draft(target, algorithm, **reduced if algorithm == "EAGLE3" else {}), target, folder
        )
    return str(folder)


def _random_adapter(model, rank):
    random = np.random.default_rng(rank)
    return jax.tree.map(lambda a: 0.1 * random.standard_normal(a.shape, np.float32), jaxserve.init_lora(model, rank))
