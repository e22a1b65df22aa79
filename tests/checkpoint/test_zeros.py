"""Zeros where a file was never written, and zeros that real checkpoints have."""

import numpy as np
import pytest
import safetensors.torch
import transformers

import jaxserve
from jaxserve.checkpoint.io.safetensors import read_header
from tests.fixtures import oracle_logits, randomize
from tests.models.variants import save_mixture

IDS = [3, 1, 4, 1, 5]


def zero(folder, *endings, rows=slice(None)):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for ending in endings:
        for name in [name for name in tensors if name.endswith(ending)] or pytest.fail(ending):
            tensors[name] = tensors[name].clone()
            tensors[name][rows] *= 0
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def blank(file, start, stop=None):
    data = np.fromfile(file, np.uint8)
    data[start:stop] = 0
    data.tofile(file)


def assert_as_transformers(folder, **options):
    want = oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), IDS)
    got = jaxserve.forward(jaxserve.load_model(folder, device="cpu", **options), [IDS])[0]
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"tp_size": 2}, {"quantization": "int8"}], ids=str)
def test_a_file_whose_last_quarter_was_never_written(tiny_copy, options):
    file = tiny_copy / "model.safetensors"
    blank(file, file.stat().st_size * 3 // 4)
    with pytest.raises(jaxserve.CheckpointError, match=r"model\.layers\.1\..*weight in .*safetensors holds only zeros"):
        jaxserve.load_model(tiny_copy, device="cpu", **options)


@pytest.mark.parametrize("name", ["0.self_attn.k_proj.weight", "1.mlp.down_proj.weight", "lm_head.weight"])
def test_one_matrix_of_zeros(tiny_copy, name):
    zero(tiny_copy, name)
    with pytest.raises(jaxserve.CheckpointError, match=f"{name} in .* holds only zeros"):
        jaxserve.load_model(tiny_copy, device="cpu")


def test_zeros_that_reach_only_the_last_norm(tiny_copy):
    blank(tiny_copy / "model.safetensors", -1000)
    with pytest.raises(jaxserve.CheckpointError, match=r"model\.norm\.weight in .* holds only zeros"):
        jaxserve.load_model(tiny_copy, device="cpu")


def test_an_inserted_layer_and_a_share_of_padding_load(tiny_copy):
    zero(tiny_copy, "1.self_attn.o_proj.weight", "1.mlp.down_proj.weight")
    zero(tiny_copy, "lm_head.weight", rows=slice(80, None))
    assert_as_transformers(tiny_copy, tp_size=2)


def test_a_padded_expert_loads_and_a_hole_among_the_experts_does_not(tmp_path):
    save_mixture(tmp_path, "DeepseekV3")
    zero(tmp_path, *(f"experts.3.{part}_proj.weight" for part in ("gate", "up", "down")))
    assert_as_transformers(tmp_path)
    zero(tmp_path, "mlp.gate.weight")
    assert not np.asarray(jaxserve.load_model(tmp_path, device="cpu").layers[1].mlp.router.weight[...]).any()
    expert = read_header(file := tmp_path / "model.safetensors")["model.layers.1.mlp.experts.1.gate_proj.weight"]
    blank(file, expert.offset - 500, expert.offset + expert.nbytes + 500)
    with pytest.raises(jaxserve.CheckpointError, match=r"experts\.1\.gate_proj\.weight in .* holds only zeros"):
        jaxserve.load_model(tmp_path, device="cpu")


def test_token_types_and_biases_may_be_zero(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    randomize(transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2))).save_pretrained(tmp_path)
    zero(tmp_path, "token_type_embeddings.weight", "bias")
    assert not np.asarray(jaxserve.load_model(tmp_path, device="cpu").types.weight[...]).any()
