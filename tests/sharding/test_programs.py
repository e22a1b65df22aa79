"""What the compiled programs hold and exchange, and that they lower at the published widths."""

import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.common.shapes import SHAPES
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.limits import Limits
from jaxserve.engine.scheduling.pages import PoolKind
from jaxserve.engine.step.programs import sampling, trunk
from jaxserve.engine.step.programs.state import Shapes
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import Tuning
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.params import parameters
from jaxserve.models.splitting import Splitter
from jaxserve.sharding.mesh import Layout, Sizes
from tests.kernels.harness import leave_out_triton
from tests.sharding.layouts import WIDE

LIMITS = Limits(4, (PoolKind(64),), 256, 256, 4, 96)
_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"


def collectives(compiled):
    """The kind of each, and the shapes of its results."""
    found = re.findall(rf"= (.*?) ({_KINDS})(?:-start)?\(", compiled.as_text())
    shapes = lambda text: [[int(n) for n in dims.split(",")] for dims in re.findall(r"\w\[([\d,]+)\]", text)]  # noqa: E731
    return [(kind, shape) for text, kind in found for shape in shapes(text)]


def shapes_for(family, sizes, folder, layers=2):
    WIDE[family](folder, num_hidden_layers=layers)
    model = Checkpoint(folder).splitter("float32", True).build(Sizes(*sizes))
    layout = Layout.of(Sizes(*sizes), jax.devices("cpu")[: sizes[0]])
    return model, layout, Shapes(model, None, Ops(), layout, LIMITS)


def test_a_layer_has_two_all_reduces_and_no_other_collective(tmp_path):
    model, layout, _ = shapes_for("llama", (4, 1, 1), tmp_path)
    Checkpoint(tmp_path).load(model, layout)
    ctx = Context(np.arange(8)[None], np.full((1, 8), 8), np.ones((1, 8), bool), layout=layout)
    run = jax.jit(lambda layer, x, ctx: layer(x, ctx)[0]).lower(model.layers[0], np.ones((1, 8, 48), np.float32), ctx)
    assert [kind for kind, _ in collectives(run.compile())] == ["all-reduce"] * 2


GATHERED = {"all-gather": 2, "reduce-scatter": 1}


@pytest.mark.parametrize(
    ("family", "sizes", "tokens", "each_layer"),
    [
        ("llama", (4, 1, 1), 8, {"all-reduce": 2}),
        ("llama", (4, 1, 4), 8, {}),
        ("deepseek v3", (4, 1, 1), 96, {"all-reduce": 2}),
        ("deepseek v3", (8, 8, 1), 1, {"all-reduce": 2}),
        ("hunyuan", (8, 2, 1), 8, {"all-reduce": 2}),
        ("deepseek v3", (8, 8, 8), 8, GATHERED),
        ("deepseek v2", (8, 4, 2), 96, GATHERED | {"all-reduce": 2}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_steps_collectives_move_only_activations(family, sizes, tokens, each_layer, tmp_path):
    """The first of three layers is dense. It and the embedding need only the all-reduces within a group."""
    _, _, shapes = shapes_for(family, sizes, tmp_path, layers=3)
    found = collectives(trunk.TRUNK.sized(shapes, tokens).trace().lower().compile())
    expected = Counter({kind: 2 * count for kind, count in each_layer.items()})
    assert Counter(kind for kind, _ in found) == expected + Counter({"all-reduce": 3 * (sizes[0] > sizes[2])})
    # A hidden state for each token, or three choices with their weights: never a weight or a pool.
    for kind, shape in found:
        assert math.prod(shape) / tokens / (sizes[2] if kind == "all-gather" else 1) in (48, 6)


def test_the_head_gathers_only_logits_and_results(tmp_path):
    _, _, shapes = shapes_for("deepseek v3", (4, 4, 2), tmp_path)
    sizes = {}
    head = (sampling.LOGITS, sampling.ADJUST, sampling.TRUNCATE, sampling.DRAW, sampling.NORMALIZE)
    for program in (*head, trunk.TAKE_ROWS, trunk.ASSIGN_PAGES):
        found = collectives(program.sized(shapes, 8).trace().lower().compile())
        sizes[program.name] = [(kind, math.prod(shape)) for kind, shape in found]
    results = [("all-gather", 2 * 8)]
    assert {name: found for name, found in sizes.items() if found} == {
        "logits": [("all-gather", 8 * 160)],
        "draw": results,
        "normalize": results,
    }


@pytest.mark.parametrize("sizes", [(8, 8, 1), (8, 2, 1), (8, 4, 8), (4, 1, 2)], ids=str)
def test_each_device_holds_its_share_of_the_experts_and_of_the_cache(sizes, tmp_path):
    model, _, shapes = shapes_for("deepseek v3", sizes, tmp_path)
    (pools, *_), *_, weights = jax.tree.map(lambda array: array.sharding, trunk.TRUNK.sized(shapes, 8).arguments)
    placed = dict(parameters(shapes.structure.unflatten(weights)[0]))
    stacks = [(path, param) for path, param in parameters(model) if "experts" in param.logical_axes]
    assert len(stacks) == 2
    for path, param in stacks:
        assert math.prod(placed[path].get_value().shard_shape(param.shape)) * sizes[0] == param.size
    assert pools[0].shard_shape(shapes.state.pools[0].shape) == (65, 4, 48)  # One group's pages.


def test_each_device_runs_the_gated_kernel_on_its_share():
    model = Splitter(SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 1}, jnp.bfloat16).build(Sizes(2))
    ops, limits = (
        Ops(("dense",), Tuning.for_architecture("sm_90")),
        Limits(64, (PoolKind(8),), 512, 512, 256, 256),
    )
    traced = trunk.TRUNK.sized(Shapes(model, None, ops, Layout.of(Sizes(2)), limits), 256).trace()
    [call] = re.findall("@mosaic_gpu.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert "tensor<14336x4096xbf16>) -> tensor<256x7168xbf16>" in call


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [("deepseek-v3", (16, 16, 1)), ("deepseek-v3", (32, 32, 8)), ("hy3", (8, 8, 1)), ("hy3", (16, 16, 2))],
    ids=str,
)
@pytest.mark.slow
def test_the_step_lowers_at_full_width(shape, sizes, monkeypatch):
    """Five layers have the dense kind and the kind with experts. The rest would repeat the last."""
    model = Splitter(SHAPES[shape] | {"num_hidden_layers": 5}, jnp.bfloat16).build(Sizes(*sizes))
    ops = Ops(tuple({need.op for need in model.kernel_needs}), Tuning.for_architecture("sm_90"), ragged=sizes[0] == 32)
    limits = Limits(64, (PoolKind(1024),), 65_536, 65_536, 256, 8192 // sizes[2])
    leave_out_triton(monkeypatch)
    traced = trunk.TRUNK.sized(Shapes(model, None, ops, Layout.of(Sizes(*sizes)), limits), limits.chunk).trace()
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert f"num_partitions = {sizes[0]} " in text and "@mosaic_gpu" in text
    assert ("stablehlo.reduce_scatter" in text) == (sizes[2] > 1 and not ops.ragged)
    assert ("@ragged_all_to_all" in text) == ops.ragged
