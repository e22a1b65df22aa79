"""Sizes that are refused, the memory plan, and what loading reads."""

import json
import re

import jax
import pytest

import jaxserve
from benchmarks.common.shapes import SHAPES
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine import startup
from jaxserve.sharding.devices import DeviceMemory
from jaxserve.sharding.mesh import Layout, Sizes
from tests.fixtures import cpu_engine
from tests.sharding.layouts import WIDE, keywords

H100 = 85.0e9


@pytest.fixture
def folder_of(tmp_path):
    def write(shape, **changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ("llama-3.1-8b", (3,), "32 attention heads into 3 equal parts. tp_size may be 1, 2, 4, 8, 16, 32."),
        ("llama-3.1-8b", (6, 1, 2), "dp_size, tp_size may be 2, 4, 8, 16, 32, 64."),
        ("deepseek-v2-lite", (3, 3), "does not divide the 64 experts. These do: 1, 2, 4, 8, 16, 32, 64."),
        ("hy3", (6, 3), "64 attention heads into 6 equal parts. With this ep_size and dp_size, no tp_size does"),
        ("deepseek-v2-lite", (6, 2, 3), "experts' width of 1408 into 3 equal parts"),
        ("hy3", (8, 3), "ep_size=3 does not divide tp_size=8, which is the number of devices"),
        ("llama-3.1-8b", (2, 2), "needs a model with experts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_sizes_that_do_not_divide(folder_of, shape, sizes, message):
    with pytest.raises(jaxserve.InvalidArgumentError, match=re.escape(message)):
        jaxserve.plan_memory(folder_of(shape, num_hidden_layers=2), H100, **keywords(*sizes))


@pytest.mark.slow
def test_a_model_that_cannot_fit_is_refused_with_a_layout_that_does(folder_of, monkeypatch):
    folder = folder_of("deepseek-v3")
    monkeypatch.setattr(startup, "memory_of", lambda _: DeviceMemory(H100, 0.93 * H100))
    with pytest.raises(jaxserve.CheckpointError, match=r"needs 170 GB on each device .* with tp_size=32, ep_size=32;"):
        cpu_engine(folder, dtype="bfloat16", tp_size=8)
    assert jaxserve.plan_memory(folder, H100, **keywords(32, 32))["context_length"] == 163_840
    with pytest.raises(jaxserve.CheckpointError, match="It fits 32 such devices"):
        jaxserve.plan_memory(folder, H100, **keywords(16, 16))
    with pytest.raises(jaxserve.CheckpointError, match="It fits with dtype='bfloat16'"):
        jaxserve.plan_memory(folder_of("llama-3.1-8b"), 24e9, dtype="float32")


@pytest.mark.slow
def test_the_cache_follows_the_heads_and_the_groups(folder_of):
    def bytes_a_token(shape, *sizes):
        plan = jaxserve.plan_memory(folder_of(shape), H100, **keywords(*sizes))
        assert plan["tokens_in_all_groups"] == plan["max_total_tokens"] * sizes[2]
        return plan["cache_bytes"] / (plan["max_total_tokens"] + 64)

    assert [bytes_a_token("llama-3.1-8b", n, 1, 1) for n in (1, 8, 16)] == [131_072, 16_384, 16_384]
    assert [bytes_a_token("deepseek-v3", 32, 32, n) for n in (1, 8)] == [61 * 576 * 2] * 2


@pytest.mark.parametrize(("family", "sizes"), [("llama", (8, 1, 2)), ("deepseek v3", (8, 4, 2))], ids=str)
def test_the_plan_is_what_the_devices_then_hold(family, sizes, tmp_path):
    WIDE[family](tmp_path)
    options = {"dtype": "float32", "page_size": 4, "max_total_tokens": 64, **keywords(*sizes)}
    plan = jaxserve.plan_memory(tmp_path, H100, **options)
    with cpu_engine(tmp_path, **options) as engine:
        for name, arrays in (("weight_bytes", engine.model), ("cache_bytes", engine._served.worker.runner.state.pools)):
            held = [sum(a.addressable_shards[n].data.nbytes for a in jax.tree.leaves(arrays)) for n in range(8)]
            assert held == [plan[name]] * 8


@pytest.mark.parametrize("sizes", [(8, 8, 1), (8, 1, 1)], ids=str)
def test_a_host_reads_only_its_own_devices_slices(sizes, tmp_path, monkeypatch):
    WIDE["deepseek v3"](tmp_path)
    checkpoint, layout = Checkpoint(tmp_path), Layout.of(Sizes(*sizes), jax.devices("cpu"))
    model = checkpoint.splitter("float32", True).build(Sizes(*sizes))
    own, sizes_read, read = jax.devices("cpu")[2], [], StoredTensor._read
    monkeypatch.setattr(StoredTensor, "_read", lambda *a: sizes_read.append(a[1].nbytes) or read(*a))
    # As a host that has one of the eight devices.
    monkeypatch.setattr(
        jax.sharding.NamedSharding,
        "addressable_devices_indices_map",
        lambda sharding, shape: {own: sharding.devices_indices_map(shape)[own]},
    )
    monkeypatch.setattr(jax, "make_array_from_single_device_arrays", lambda shape, sharding, shards: shards[0])
    checkpoint.load(model, layout)
    plan = jaxserve.plan_memory(tmp_path, H100, dtype="float32", **keywords(*sizes))
    assert sum(sizes_read) == plan["weight_bytes"] < (tmp_path / "model.safetensors").stat().st_size / 5


def test_windows_leave_room_for_one_whole_context(folder_of):
    plans = [jaxserve.plan_memory(folder_of("gemma-3-4b"), size) for size in (24e9, H100)]
    assert [plan["context_length"] for plan in plans] == [131_072] * 2


@pytest.mark.parametrize(
    ("shape", "size", "options", "devices"),
    [("llama-3.1-8b", 16e9, {"max_total_tokens": 2000}, 2), ("deepseek-v3", H100, {"mem_fraction_static": 0.9}, 32)],
)
@pytest.mark.quick_for(shape=["llama-3.1-8b"])
def test_a_layout_is_named_whatever_the_cache_options(folder_of, shape, size, options, devices):
    with pytest.raises(jaxserve.CheckpointError, match=f"It fits {devices} such devices"):
        jaxserve.plan_memory(folder_of(shape), size, **options)
