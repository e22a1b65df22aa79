import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from jaxserve.checkpoint.load import Checkpoint
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.config import Settings
from jaxserve.models.layers.params import parameters
from jaxserve.models.vision.siglip import SiglipTower
from jaxserve.sharding.mesh import Layout, Sizes
from tests.encoders import randomize
from tests.fixtures import download


def load_tower(folder):
    checkpoint = Checkpoint(folder)
    tower = SiglipTower.from_config(Settings(checkpoint.config.get("vision_config", checkpoint.config)), jnp.float32)
    checkpoint.load(tower, Layout.of(Sizes(), jax.devices()[:1]))
    return tower


@pytest.fixture(scope="module")
def tiny_tower(tmp_path_factory):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, image_size=30, patch_size=7)  # Two pixels are left over.
    oracle, folder = randomize(transformers.SiglipVisionModel(config)), tmp_path_factory.mktemp("siglip")
    oracle.save_pretrained(folder)
    return load_tower(folder), oracle


def test_values_and_gradients_match_transformers(tiny_tower):
    tower, oracle = tiny_tower
    random = np.random.default_rng(0)
    pixels, weights = (random.normal(size=shape).astype(np.float32) for shape in ((3, 30, 30, 3), (3, 16, 48)))
    tensor = torch.tensor(pixels, requires_grad=True)
    want = oracle(tensor.permute(0, 3, 1, 2)).last_hidden_state
    want.backward(torch.tensor(weights))
    got, pull_back = jax.vjp(jax.jit(lambda pixels: tower(pixels)), pixels)
    np.testing.assert_allclose(got, want.detach(), atol=1e-4, rtol=0)
    np.testing.assert_allclose(pull_back(weights)[0], tensor.grad, atol=1e-4, rtol=0)


def test_no_parameter_is_split(tiny_tower):
    assert {axis for _, param in parameters(tiny_tower[0]) for axis in param.logical_axes} == {None}


def test_another_image_size_is_refused(tiny_tower):
    with pytest.raises(InvalidArgumentError, match=r"pixels has shape \(1, 3, 30, 30\).*30, 30, 3"):
        tiny_tower[0](np.zeros((1, 3, 30, 30), np.float32))


@pytest.mark.optimized
@pytest.mark.slow
def test_real_weights_match_transformers_on_a_photograph():
    folder = download("google/siglip-base-patch16-224")
    photo = Image.fromarray(load_sample_image("china.jpg")).resize((224, 224), Image.Resampling.BICUBIC)
    pixels = np.asarray(photo, np.float32)[None] / 127.5 - 1
    with torch.no_grad():  # In float64: on this picture, transformers' own float32 run is off by more than ours.
        oracle = transformers.SiglipVisionModel.from_pretrained(folder).double()
        want = oracle(torch.tensor(pixels).double().permute(0, 3, 1, 2)).last_hidden_state
    np.testing.assert_allclose(load_tower(folder)(pixels), want, atol=1e-3, rtol=0)
