"""Training a model whose KV heads are copied, since it has fewer of them than devices. Against PyTorch."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxserve
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.models.layers.params import parameters
from tests.fixtures import random_prompts, save_llama

IDS = np.array(random_prompts([9, 9]))


def loss(model, _, ids):
    return -jaxserve.token_logprobs(model, ids).mean()


def backward(oracle):
    oracle.zero_grad()
    oracle(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()


def assert_every_copy(model, values, wanted):
    """Returns the most copies that any tensor has."""
    seen = {}
    for path, param in parameters(model):
        array = np.asarray(values[path][...])
        for piece in pieces_of(model, path, param.shape):
            seen.setdefault(piece.name, []).append(got := piece.view(array).reshape(piece.shape))
            np.testing.assert_allclose(got, wanted[piece.name], atol=2e-5, rtol=1e-3, err_msg=piece.name)
            np.testing.assert_array_equal(got, seen[piece.name][0])
    return max(map(len, seen.values()))


def test_each_copy_gets_the_whole_gradient(tmp_path):
    backward(oracle := save_llama(tmp_path, attention_bias=True))
    model = jaxserve.load_model(tmp_path, device="cpu", tp_size=4)

    def by_forward(model):
        logprobs = jax.nn.log_softmax(jaxserve.forward(model, IDS)[:, :-1])
        return -jax.numpy.take_along_axis(logprobs, IDS[:, 1:, None], -1).mean()

    gradients = dict(nnx.to_flat_state(nnx.jit(nnx.grad(by_forward))(model)))
    assert assert_every_copy(model, gradients, {name: p.grad for name, p in oracle.named_parameters()}) == 2


@pytest.mark.slow
def test_copies_stay_equal_in_training_and_the_run_resumes(tmp_path):
    oracle = save_llama(tmp_path / "model", num_attention_heads=6, num_key_value_heads=2, intermediate_size=81)
    theirs, ours = torch.optim.SGD(oracle.parameters(), 0.05, momentum=0.9), optax.sgd(0.05, momentum=0.9)
    for _ in range(3):
        backward(oracle)
        theirs.step()
    for steps in (2, 3):
        model = jaxserve.load_model(tmp_path / "model", device="cpu", tp_size=3)
        trained, _ = jaxserve.train(loss, model, ours, [IDS] * steps, checkpoint_dir=tmp_path / "state")
    assert assert_every_copy(trained, dict(parameters(trained)), oracle.state_dict()) == 3
