import jax
import numpy as np
import pytest
import torch

import jaxserve
from tests.fixtures import oracle_logits, random_prompts


@pytest.fixture(scope="module")
def model(tiny):
    return jaxserve.load_model(tiny[0], device="cpu")


def test_padding_on_either_side_changes_nothing(tiny, model):
    a, b = random_prompts([9, 5])
    mask = np.array([[1] * 9, [0] * 4 + [1] * 5, [1] * 5 + [0] * 4])
    logits = np.asarray(jaxserve.forward(model, [a, [0] * 4 + b, b + [0] * 4], attention_mask=mask))
    want = np.vstack([oracle_logits(tiny[1], ids) for ids in (a, b, b)])
    np.testing.assert_allclose(logits[mask == 1], want, atol=1e-4)


def test_input_embeds_and_unembed(tiny, model):
    embeds = torch.randn(1, 6, 48)
    with torch.no_grad():
        want, lens = tiny[1](inputs_embeds=embeds).logits, tiny[1].lm_head(tiny[1].model.norm(embeds))
    np.testing.assert_allclose(jaxserve.forward(model, input_embeds=embeds.numpy()), want, atol=1e-4)
    np.testing.assert_allclose(model.unembed(embeds.numpy()), lens, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1, 160]]}, "input_ids holds 160"),
        ({"input_ids": [[-1]]}, "input_ids holds -1"),
        ({"input_ids": [1, 2]}, r"\[batch, length\]"),
        ({"input_ids": [[1.0]]}, "must be integers"),
        ({"input_ids": [[1, 2], [3]]}, "different lengths"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask has shape"),
        ({"input_embeds": np.zeros((1, 2, 3))}, "input_embeds has shape"),
        ({}, "exactly one"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxserve.forward(model, **arguments)


def test_a_traced_bad_id_gives_nan_and_is_not_clamped(model):
    logits = jax.jit(jaxserve.forward)(model, np.array([[160], [-1], [5]]))
    assert np.isnan(logits).all((1, 2)).tolist() == [True, True, False]
