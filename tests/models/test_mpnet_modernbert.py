"""The encoders whose attention depends on the offset from a query to a key, against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import jaxserve
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.kernels.ops import Ops
from tests.encoders import TINY_BERT, WORDS, open_encoder, randomize, save_letters
from tests.fixtures import edit_json

LENGTHS = [140, 9, 1]  # The first is longer than MPNet's farthest bucket, a block of keys, and any window here.
MASK = (np.arange(140) < np.array(LENGTHS)[:, None]).astype(int)
IDS = np.where(MASK, np.random.default_rng(0).integers(2, len(WORDS), MASK.shape), 1)
REAL = MASK == 1
SHARED = TINY_BERT | {"max_position_embeddings": 160, "pad_token_id": 1, "attn_implementation": "eager"}
MODERN = {"num_hidden_layers": 3, "local_attention": 11, "global_attn_every_n_layers": 2, "norm_eps": 0.01}
MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
OLD_THETAS = {"global_rope_theta": 900.0, "local_rope_theta": 30.0}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
CASES = {
    "MPNetForMaskedLM": {},
    "MPNetForSequenceClassification": {"num_labels": 3},
    "ModernBertForMaskedLM": MODERN | OLD_THETAS,
    "ModernBertForSequenceClassification": MODERN | OLD_THETAS | BIASED | {"classifier_pooling": "mean"},
}


def save(folder, name):
    kind = getattr(transformers, name)
    oracle = randomize(kind(kind.config_class(**SHARED | CASES[name])))
    oracle.save_pretrained(folder)
    save_letters(folder)
    if name == "ModernBertForMaskedLM":  # As transformers 4 wrote it.
        edit_json(folder / "config.json", remove=["layer_types", "rope_parameters"], **CASES[name])
    return oracle


def run(oracle, **more):
    return oracle(input_ids=torch.tensor(IDS), attention_mask=torch.tensor(MASK), **more)


def assert_close(got, want, **more):
    np.testing.assert_allclose(got, want.detach(), atol=1e-4, rtol=0, **more)


@pytest.mark.parametrize("name", ["MPNetForMaskedLM", "ModernBertForMaskedLM"])
def test_states_and_attention_match_padded_and_on_the_tuned_kernel(name, tmp_path, kernel_dtype, tuning):
    want = run(save(tmp_path, name).base_model, output_hidden_states=True, output_attentions=True)
    model, asked = (
        jaxserve.load_model(tmp_path, device="cpu"),
        {"return_hidden_states": True, "return_attentions": True},
    )
    got = jax.jit(lambda model: jaxserve.forward(model, IDS, attention_mask=MASK, **asked))(model)
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(np.array(ours)[REAL], theirs[REAL])
    for ours, theirs in zip(got.attentions, want.attentions, strict=True):
        assert_close(np.array(ours).swapaxes(1, 2)[REAL], theirs.swapaxes(1, 2)[REAL])

    ids, ops = np.pad(IDS[REAL], (0, 10)), Ops(("packed_attention",), tuning)
    packed = jax.jit(lambda model, *arrays: model.packed(*arrays, ops))
    got = packed(jax.tree.map(np.asarray, model), ids, ids * 0, np.array([*LENGTHS, 0]))
    assert_close(np.array(got)[:150], want.last_hidden_state[REAL])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MPNetForSequenceClassification", "ModernBertForSequenceClassification"])
def test_classifiers_match_in_the_engine_and_in_every_gradient(name, tmp_path):
    oracle, encoder = save(tmp_path, name), open_encoder(tmp_path, chunked_prefill_size=160)
    want = run(oracle).logits
    results = encoder.rerank(input_ids=[row[:length] for row, length in zip(IDS, LENGTHS, strict=True)])
    assert_close([result["score"] for result in results], want)
    # The tokenizer gives the second text type 1, which these models do not have.
    assert_close(encoder.rerank(["a", "b c"])["score"], oracle(torch.tensor([[2, 5, 3, 6, 7, 3]])).logits[0])

    def loss(model):
        logits = jaxserve.forward(model, IDS, attention_mask=MASK)
        return jax.numpy.sin(logits).sum(), logits

    want.sin().sum().backward()
    gradients, logits = nnx.jit(nnx.grad(loss, has_aux=True))(model := encoder.model)
    assert_close(logits, want)
    wanted = {model.respelled(key): tensor.grad for key, tensor in oracle.named_parameters()}
    for path, gradient in nnx.to_flat_state(gradients):
        [piece] = pieces_of(model, path, gradient.shape)
        assert_close(np.reshape(np.array(gradient[...]), piece.shape), wanted.pop(piece.name), err_msg=piece.name)
    assert not wanted


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("MPNetModel", "relative_attention_num_buckets", 64, "relative_attention_num_buckets"),
        ("ModernBertModel", "rope_scaling", {"rope_type": "linear", "factor": 2}, "rope_scaling"),
        ("ModernBertModel", "rope_parameters", {"rope_theta": 50}, "rope_parameters.full_attention"),
        ("ModernBertModel", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}, "full_attention.rope_type"),
        ("ModernBertForSequenceClassification", "classifier_pooling", "max", "classifier_pooling"),
    ],
)
def test_variants_that_are_not_built_are_refused(tmp_path, name, key, value, named):
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", architectures=[name], **TINY_BERT, **{key: value})
    with pytest.raises(jaxserve.CheckpointError, match=named):
        jaxserve.load_model(tmp_path, device="cpu")
