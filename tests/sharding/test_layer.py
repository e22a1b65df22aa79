import re
from collections import Counter

import jax
import numpy as np
import pytest

from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.limits import Limits
from jaxserve.engine.pages import PoolKind
from jaxserve.engine.programs import Programs
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.params import parameters
from jaxserve.sharding.mesh import Layout
from tests.fixtures import oracle_logits, random_prompts, save_llama
from tests.models.variants import VARIANTS


def sharded(folder, **changes):
    oracle = save_llama(
        folder, num_attention_heads=8, num_key_value_heads=4, attention_bias=True, mlp_bias=True, **changes
    )
    layout, checkpoint = Layout.over(jax.devices("cpu")[:4]), Checkpoint(folder)
    model = checkpoint.build("float32", layout.devices[0])
    checkpoint.load(model, layout)
    return oracle, model, layout


def collectives(compiled):
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    return Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def context(layout, length):
    return Context(np.arange(length)[None], np.full((1, length), length), np.ones((1, length), bool), layout=layout)


@jax.jit
def run_model(model, ctx, ids):
    return model.unembed(model(model.embed(ids[None]), ctx)[0], norm=False)[0]


def test_four_devices_hold_a_quarter_each_and_give_the_same_logits(tmp_path):
    oracle, model, layout = sharded(tmp_path)
    for path, param in parameters(model):
        assert len(param.logical_axes) == len(param.shape)
        assert param.ndim == 1 or param[...].addressable_shards[0].data.size * 4 == param.size, path
    [ids] = random_prompts([20])
    np.testing.assert_allclose(
        run_model(model, context(layout, 20), np.array(ids)), oracle_logits(oracle, ids), atol=1e-4
    )


def test_a_layer_has_two_all_reduces_and_no_other_collective(tmp_path):
    _, model, layout = sharded(tmp_path)
    run = jax.jit(lambda layer, x, ctx: layer(x, ctx)[0])
    assert collectives(run.lower(model.layers[0], np.ones((1, 8, 48), np.float32), context(layout, 8)).compile()) == {
        "all-reduce": 2
    }


@pytest.mark.parametrize("layers", [1, 3])
def test_so_has_each_layer_of_a_served_step(tmp_path, layers):
    _, model, layout = sharded(tmp_path, num_hidden_layers=layers)
    trunk = Programs(model, Ops(), layout, Limits(4, (PoolKind(16),), 64, 64, 4, 8))["trunk", 8]
    assert collectives(trunk) == {"all-reduce": 2 * layers + 1}  # The embedding takes one.


def test_mla_and_experts_keep_to_two_all_reduces_a_layer(tmp_path):
    oracle, layout = VARIANTS["deepseek v3"](tmp_path), Layout.over(jax.devices("cpu")[:4])
    checkpoint = Checkpoint(tmp_path)
    checkpoint.load(model := checkpoint.build("float32", layout.devices[0]), layout)
    np.testing.assert_allclose(
        run_model(model, context(layout, 20), np.arange(20)), oracle_logits(oracle, range(20)), atol=1e-4
    )
    programs = Programs(model, Ops(), layout, Limits(4, (PoolKind(32),), 128, 128, 4, 96))
    assert [collectives(programs["trunk", tokens]) for tokens in (1, 96)] == [{"all-reduce": 7}] * 2
