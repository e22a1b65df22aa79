"""The variants of compressed-tensors, against transformers running the weights that the library decodes."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors import IntQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

import jaxserve
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.sharding.mesh import Layout, Sizes
from tests.checkpoint.test_eight_bit import IDS, PROJECTION, change_tensors, compressed, kinds, logits_of, oracle_of
from tests.fixtures import edit_json, oracle_logits
from tests.models.gemma import save_gemma

ACTORDER = Path(__file__).parent / "stored" / "actorder.safetensors"
DOWN = "model.layers.1.mlp.down_proj"
DENSE = {"format": "dense", "sparsity_structure": "2:4", "global_sparsity": 0.5, "targets": ["Linear"]}


def compress(folder, oracle, layout="pack-quantized", **weights):
    """Rewrites the projections, in `oracle` too. Returns the settings."""
    args = QuantizationArgs(num_bits=8, **weights)
    scheme, stored = QuantizationScheme(targets=["Linear"], weights=args), {}
    compressor = PackedQuantizationCompressor if layout == "pack-quantized" else IntQuantizationCompressor
    floats = safetensors.torch.load_file(folder / "model.safetensors")
    for name, matrix in floats.items():
        if PROJECTION.fullmatch(name.removeprefix("language_model.")):
            groups = matrix.unflatten(1, (-1, args.group_size or matrix.shape[1]))
            scale, zero = calculate_qparams(*groups.aminmax(dim=-1), args)
            packed = compressor.compress({"weight": matrix, "weight_scale": scale, "weight_zero_point": zero}, scheme)
            stored |= {name: None} | {name.removesuffix("weight") + leaf: part for leaf, part in packed.items()}
            layer = oracle.get_decoder().get_parameter(name[name.index("layers.") :])
            layer.data = compressor.decompress(packed, scheme)["weight"]
    change_tensors(folder, **stored)
    groups = {"group_0": scheme.model_dump(mode="json", exclude={"format"})}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def assert_follows(folder, oracle, **options):
    model = jaxserve.load_model(folder, device="cpu", **options)
    np.testing.assert_allclose(logits_of(model), oracle_logits(oracle, IDS), atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize(
    ("layout", "weights", "key", "more", "tp_size"),
    [
        ("pack-quantized", {"strategy": "channel"}, "quantization_config", {"sparsity_config": DENSE}, 1),
        ("pack-quantized", {"group_size": 16}, "compression_config", {}, 2),
        ("pack-quantized", {"group_size": 16, "symmetric": False}, "quantization_config", {}, 1),
        ("int-quantized", {"strategy": "channel", "symmetric": False}, "compression_config", {"quant_method": None}, 1),
    ],
    ids=str,
)
def test_eight_bits(tiny_copy, layout, weights, key, more, tp_size):
    oracle = oracle_of(tiny_copy)
    edit_json(tiny_copy / "config.json", **{key: compress(tiny_copy, oracle, layout, **weights) | more})
    model = assert_follows(tiny_copy, oracle, tp_size=tp_size)
    assert set(kinds(model).values()) == {"int8" if weights.get("symmetric", True) else None}


def test_settings_inside_text_config(tmp_path):
    oracle = save_gemma(tmp_path)
    settings, config = (
        compress(tmp_path, oracle, strategy="channel"),
        json.loads((tmp_path / "config.json").read_text()),
    )
    edit_json(tmp_path / "config.json", text_config=config["text_config"] | {"quantization_config": settings})
    assert set(kinds(assert_follows(tmp_path, oracle)).values()) == {"int8"}


def test_a_model_that_is_only_sparse(tiny, tiny_copy):
    settings = {"quant_method": "compressed-tensors", "sparsity_config": DENSE}
    edit_json(tiny_copy / "config.json", compression_config=settings)
    assert_follows(tiny_copy, tiny[1])
    edit_json(tiny_copy / "config.json", compression_config={"sparsity_config": {"format": "sparse-24-bitmask"}})
    with pytest.raises(jaxserve.CheckpointError, match=r"compression_config\.sparsity_config\.format is 'sparse-24"):
        jaxserve.load_model(tiny_copy)


@pytest.mark.parametrize(
    ("bits", "symmetric", "actorder", "tp_size"), [(4, True, "group", 2), (4, False, True, 1), (8, True, "dynamic", 1)]
)
def test_columns_that_are_grouped_by_activation(tiny_copy, bits, symmetric, actorder, tp_size):
    stored, oracle = safetensors.torch.load_file(ACTORDER), oracle_of(tiny_copy)
    own = {name.partition(".")[2]: part for name, part in stored.items() if name.startswith(f"{bits}, {symmetric}.")}
    oracle.get_submodule(DOWN).weight.data = own.pop("expected")
    change_tensors(tiny_copy, **{f"{DOWN}.weight": None} | {f"{DOWN}.{leaf}": part for leaf, part in own.items()})

    def describe(actorder):
        settings = compressed("int", "group", num_bits=bits, group_size=16, symmetric=symmetric, actorder=actorder)
        edit_json(tiny_copy / "config.json", quantization_config=settings | {"format": "pack-quantized"})

    describe(actorder)
    assert kinds(assert_follows(tiny_copy, oracle, tp_size=tp_size))["down"] == ("uint4" if bits == 4 else None)
    describe("weight")
    with pytest.raises(jaxserve.CheckpointError, match=re.escape(f"{DOWN}.weight_g_idx does not name 5 groups")):
        jaxserve.load_model(tiny_copy, device="cpu")


@pytest.mark.parametrize(
    "names",
    [
        ("k_cache.scale", "v_cache.scale", "q.scale"),
        ("k_proj.output_scale", "v_proj.output_scale", "q_proj.output_scale", "prob_output_scale"),
        ("attn.k_scale", "qkv_proj.v_scale"),
    ],
)
def test_each_spelling_of_the_caches_scales(tiny_copy, names):
    scales = {f"model.layers.1.self_attn.{name}": torch.tensor([0.25 * (1 + n)]) for n, name in enumerate(names)}
    change_tensors(tiny_copy, **scales)
    assert jaxserve.load_model(tiny_copy, device="cpu").layers[1].attention.cache_scales is None
    checkpoint = Checkpoint(tiny_copy)
    model = checkpoint.splitter("float32", on_cpu=True, fp8_cache=True).build(Sizes())
    checkpoint.load(model, Layout.of(Sizes(), jax.devices("cpu")[:1]))
    assert [layer.attention.cache_scales[...].tolist() for layer in model.layers] == [[1, 1], [0.25, 0.5]]
