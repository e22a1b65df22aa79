import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxserve
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.kernels.ops import Ops
from tests.encoders import TINY_BERT, WORDS, open_encoder, randomize, save_bert
from tests.fixtures import edit_json

IDS, TYPES = (np.random.default_rng(0).integers(1, count, (3, 9)) for count in (len(WORDS), 3))
MASK = (np.arange(9) < np.array([[9], [4], [1]])).astype(int)
TENSORS = {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(MASK), "token_type_ids": torch.tensor(TYPES)}


def forward(model, ids, mask=None, types=None):
    return jaxserve.forward(model, ids, attention_mask=mask, token_type_ids=types)


def load(folder):
    return open_encoder(folder, skip_tokenizer_init=True).model


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    oracle = save_bert(folder, transformers.BertForSequenceClassification, num_labels=3)
    return load(folder), oracle


def test_logits_and_every_gradient_match_transformers(classifier):
    model, oracle = classifier
    want = oracle(**TENSORS).logits
    want.sin().sum().backward()

    def loss(model):
        logits = forward(model, IDS, MASK, TYPES)
        return jax.numpy.sin(logits).sum(), logits

    gradients, logits = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, want.detach(), atol=1e-4, rtol=0)
    wanted = {name.removeprefix("bert."): tensor.grad for name, tensor in oracle.named_parameters()}
    for path, gradient in nnx.to_flat_state(gradients):
        [piece] = pieces_of(model, path, gradient.shape)
        np.testing.assert_allclose(gradient[...], wanted.pop(piece.name), atol=1e-4, rtol=0, err_msg=piece.name)
    assert not wanted


def test_padding_may_be_on_the_left(classifier):
    model, oracle = classifier
    shifted = (
        np.stack([np.roll(row, 9 - n) for row, n in zip(a, MASK.sum(1), strict=True)]) for a in (IDS, MASK, TYPES)
    )
    np.testing.assert_allclose(forward(model, *shifted), oracle(**TENSORS).logits.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "activation"), [("BertModel", "gelu"), ("Contriever", "gelu_new"), ("BertModel", "relu")]
)
def test_hidden_states_match_transformers_from_old_spellings(tmp_path, architecture, activation):
    oracle = save_bert(tmp_path, transformers.BertForPreTraining, hidden_act=activation).bert
    edit_json(tmp_path / "config.json", architectures=[architecture])
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    assert {"bert.embeddings.LayerNorm.gamma", "cls.predictions.bias"} <= tensors.keys()
    save_file(tensors | {"bert.embeddings.position_ids": np.arange(32)[None]}, tmp_path / "model.safetensors")
    got, want = forward(load(tmp_path), IDS, MASK, TYPES), oracle(**TENSORS).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(got[MASK == 1], want[MASK == 1], atol=1e-4, rtol=0)


def test_the_packed_form_matches_transformers_on_the_tuned_kernel(classifier, kernel_dtype, tuning):
    model, oracle = classifier
    model = jax.tree.map(np.asarray, model)  # Off its device, so that it runs where the kernel does.
    ids, types = (np.pad(array[MASK == 1], (0, 18)) for array in (IDS, TYPES))
    ops = Ops(("packed_attention",), tuning)
    got = jax.jit(lambda model, *arrays: model.packed(*arrays, ops))(model, ids, types, np.array([9, 4, 1, 0]))
    want = oracle.bert(**TENSORS).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(got[:14], want[MASK == 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 99]],), "input_ids holds 99"),
        (([[1] * 33],), "input_ids has 33 tokens a row, but the model has 32"),
        (([[1, 2]], [[1]]), "attention_mask has shape"),
        (([[1, 2]], None, [[0, 3]]), "token_type_ids holds 3"),
        (([[1, 2]], None, [[0]]), "token_type_ids has shape"),
    ],
)
def test_bad_arguments_are_named(classifier, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        forward(classifier[0], *arguments)


@pytest.mark.parametrize(
    "change", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}, {"hidden_act": "mish"}]
)
def test_variants_that_are_not_built_are_refused(tmp_path, change):
    save_bert(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        load(tmp_path)


@pytest.mark.parametrize("name", ["RobertaForMaskedLM", "XLMRobertaModel", "XLMRobertaForSequenceClassification"])
def test_roberta_matches_transformers_padded_and_packed(name, tmp_path):
    kind = getattr(transformers, name)
    oracle = randomize(kind(kind.config_class(**TINY_BERT | {"type_vocab_size": 1, "max_position_embeddings": 11})))
    oracle.save_pretrained(tmp_path)
    model, ids = load(tmp_path), np.where(MASK, IDS, 1)
    ids[1, 1] = 1  # The padding token, within a text.
    given = torch.tensor(ids), torch.tensor(MASK)
    want = oracle.base_model(*given).last_hidden_state.detach().numpy()[MASK == 1]
    packed = np.pad(ids[MASK == 1], (0, 2))
    got = model.packed(packed, packed * 0, np.array([9, 4, 1, 0]), Ops())
    np.testing.assert_allclose(got[:14], want, atol=1e-4, rtol=0)
    if name.endswith("Classification"):
        np.testing.assert_allclose(forward(model, ids, MASK), oracle(*given).logits.detach(), atol=1e-4, rtol=0)
    else:
        np.testing.assert_allclose(forward(model, ids, MASK)[MASK == 1], want, atol=1e-4, rtol=0)
    with pytest.raises(InvalidArgumentError, match="the model has 9 positions"):
        forward(model, [[2] * 10])
