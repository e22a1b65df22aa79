"""Products with quantized weights, and attention over an FP8 cache. PyTorch decodes the bytes for the oracle."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels.experts import Biases, Gate
from jaxserve.kernels.mosaic.grouped_matmul import panels_share_scales
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.quantized import Quantized
from jaxserve.kernels.triton import conversions
from jaxserve.kernels.tuning import Tuning
from jaxserve.kernels.weight_formats import FORMATS
from tests.kernels.batches import abstract_batch, paged_batch
from tests.kernels.harness import lower_for_hopper, relative_error

OPS = ("quantized_dense", "experts", "paged_attention", "absorbed_attention")
MOSAIC = {"kernel": "mosaic", "programs": 3}
TYPES = {"fp8": torch.float8_e4m3fn, "fp8_fnuz": torch.float8_e4m3fnuz, "int8": torch.int8}


def numbers(bits, kind="fp8"):
    return torch.tensor(bits).view(TYPES[kind]).double().numpy()


def random_weight(random, kind, group, *shape):
    """Every byte that is a number occurs."""
    if (
        FORMATS[kind].bits == 4
    ):  # The reference decodes these. It is compared with each format's library where they are read.
        grid = (*shape[:-1], shape[-1] // group)
        bits, scales = (
            random.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8),
            random.uniform(0.02, 0.05, grid),
        )
        small, runs = random.integers(0, 64, (2, *grid), np.uint8), shape[-1] // math.gcd(shape[-1], 256)
        factors = random.uniform(1e-4, 4e-4, (math.prod(shape[:-1]), runs)).astype(np.float16)
        format = FORMATS[kind]
        pairs = np.hstack((factors, factors[::-1])).reshape(*shape[:-1], -1)
        parts = {
            "uint4": (scales.astype(np.float16), format, random.integers(0, 17, grid, np.uint8)),
            "q4_k": (*small[:1], format, small[1], pairs),
            "uint5": (scales.astype(np.float16), format, bits[..., ::-4]),
            "q5_k": (small[0] | small[1].astype(np.uint16) << 8, format, bits[..., ::-4], pairs),
            "mxfp4": (small[0] % 4 + 121, format),
            "q6_k": (small[0].view(np.int8) - 32, format, bits[..., ::-2], factors.reshape(*shape[:-1], -1)),
            "nf4": (scales.astype(np.float32) * 5, format),
            "fp4": (random.integers(40, 70, grid, np.uint8), format, None, scales[..., :1].astype(np.float32)),
        }
        weight = jax.tree.map(jnp.asarray, Quantized(bits, *parts[kind]))
        return weight, np.asarray(weight.expand(jnp.float32), np.float64)
    bits = random.choice(np.flatnonzero(np.isfinite(numbers(np.arange(256, dtype=np.uint8), kind))), shape).astype(
        np.uint8
    )
    scales = (random.uniform(0.5, 2, (*shape[:-1], shape[-1] // group)) / 70 / shape[-1] ** 0.5).astype(np.float32)
    return Quantized(bits, scales, FORMATS[kind]), numbers(bits, kind) * scales.repeat(group, -1)


def near_fp8_values(random, shape, group):
    """Activations, and what they round to. None lies near a tie, which the last bit of a division would decide."""
    grid = torch.tensor(random.normal(0, 100, shape)).clamp(-400, 400).to(TYPES["fp8"]).double().numpy()
    noise = random.uniform(0.98, 1.02, shape)
    grid[:, ::group], noise[:, ::group] = 448, 1
    scales = 2.0 ** random.integers(-9, -5, (shape[0], shape[1] // group)).repeat(group, 1)
    return grid * noise * scales, grid * scales


DENSE = [  # kind, tokens, outputs, inputs, group
    ("fp8", 1, 96, 256, 128),
    ("fp8", 37, 40, 192, 64),
    ("fp8_fnuz", 3, 33, 200, 200),
    ("int8", 16, 70, 96, 32),
    ("uint4", 1, 40, 256, 128),
    ("uint4", 70, 40, 72, 72),
    ("nf4", 5, 33, 128, 64),
    ("fp4", 19, 33, 96, 16),
    ("fp4", 1, 33, 96, 16),
    ("nf4", 1, 9, 192, 64),
    ("int8", 1, 9, 96, 32),
    ("q4_k", 1, 9, 768, 32),
    ("q4_k", 12, 40, 512, 32),
    ("uint5", 1, 9, 96, 32),
    ("q5_k", 12, 40, 512, 32),
    ("mxfp4", 1, 9, 160, 32),
    ("q6_k", 1, 9, 384, 16),
    ("q6_k", 40, 40, 512, 16),
    ("uint4", 200, 40, 256, 128),
    ("int8", 1100, 130, 48, 48),
]


def check_dense(op, kind, tokens, outputs, inputs, group, dtype, tolerance, rounds=False):
    random = np.random.default_rng(0)
    weight, floats = random_weight(random, kind, group, 2, outputs, inputs)
    x = random.normal(size=(tokens, inputs)).astype(dtype)
    x, seen = near_fp8_values(random, x.shape, group) if rounds else (x, x)
    x, want = x.astype(dtype), np.einsum("ti,hoi->tho", seen.astype(np.float64), floats)
    assert relative_error(jax.jit(op)(x.reshape(1, tokens, 4, -1), weight)[0], want) < tolerance


@pytest.mark.parametrize("case", DENSE, ids=str)
def test_dense_reference(case):
    check_dense(Ops()["quantized_dense"], *case, jnp.float32, 1e-5)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("case", DENSE, ids=str)
@pytest.mark.quick_for(architecture=["sm_90"])
def test_dense_kernel(case, architecture, kernel_dtype):
    check_dense(Ops(OPS, Tuning.for_architecture(architecture))["quantized_dense"], *case, *kernel_dtype)


@pytest.mark.parametrize("case", [case for case in DENSE if case[1] > 1], ids=str)
@pytest.mark.slow
def test_the_expanding_kernel(case, kernel_dtype):
    (kind, _, outputs, inputs, group), (dtype, tolerance) = case, kernel_dtype
    weight, floats = random_weight(np.random.default_rng(0), kind, group, 2, outputs, inputs)
    got = conversions.expand(weight, dtype, tile={"block_n": 32, "block_k": 128, "warps": 4})
    assert relative_error(got.reshape(-1, inputs), floats.reshape(-1, inputs)) < tolerance


def test_the_quantizing_kernel_rounds_as_pytorch_does_and_keeps_nan(kernel_dtype):
    x, seen = near_fp8_values(np.random.default_rng(0), (21, 256), 128)
    x[3], seen[3], x[20, 130] = 0, 0, np.nan
    got = conversions.quantize_rows(x.astype(kernel_dtype[0]), 128)
    floats = numbers(np.asarray(got.values)) * np.repeat(got.scales, 128, 1)
    np.testing.assert_allclose(floats[:20], seen[:20], rtol=1e-6)
    assert np.isnan(floats[20, 130])


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "group"),
    [(150, 72, 256, 256), (1100, 64, 256, 128), (150, 192, 640, 128), (150, 192, 640, 640)],
    ids=["cublas", "two bands", "by block", "by row"],
)
@pytest.mark.quick_for(outputs=[72])
def test_many_rows_go_through_the_fp8_tensor_cores(tokens, outputs, inputs, group, kernel_dtype):
    tuning = Tuning.for_architecture("sm_90")
    tuning = tuning if outputs == 72 else tuning.with_tile("quantized_dense", **MOSAIC)
    check_dense(Ops(OPS, tuning)["quantized_dense"], "fp8", tokens, outputs, inputs, group, *kernel_dtype, rounds=True)


@pytest.mark.slow
@pytest.mark.parametrize("odd_one", [False, True], ids=["whole blocks", "one scale differs"])
def test_the_fp8_tensor_cores_take_blocks_and_the_activation(odd_one, kernel_dtype):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    (weight, _), (x, seen) = (
        random_weight(random, "fp8", 128, 2, 128, 256),
        near_fp8_values(random, (130, 256), 128),
    )
    weight.scales[:] = weight.scales[:, :1]
    weight.scales[1, 127, 1] *= 1 + 7 * odd_one
    assert panels_share_scales(weight) != odd_one
    floats = numbers(weight.values) * weight.scales.repeat(128, -1)
    op = Ops(OPS, Tuning.for_architecture("sm_90").with_tile("quantized_dense", **MOSAIC))["quantized_dense"]
    gate, up = torch.tensor(seen @ floats.mT)
    got = jax.jit(functools.partial(op, gate=Gate()))(x.astype(dtype)[None], weight)[0]
    assert relative_error(got, torch.nn.functional.silu(gate) * up) < tolerance


@pytest.mark.slow
def test_the_fp8_tensor_cores_scale_whole_rows_before_the_activation(kernel_dtype):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    weight, floats = random_weight(random, "fp8", 384, 2, 192, 384)
    x, seen = near_fp8_values(random, (130, 384), 384)
    op = Ops(OPS, Tuning.for_architecture("sm_90").with_tile("quantized_dense", **MOSAIC))["quantized_dense"]
    gate, up = torch.tensor(seen @ floats.mT)
    got = jax.jit(functools.partial(op, gate=Gate()))(x.astype(dtype)[None], weight)[0]
    assert relative_error(got, torch.nn.functional.silu(gate) * up) < tolerance


def check_experts(op, kind, tokens, dtype, tolerance, float_down=False, sizes=(64, 96, 32)):
    random, (hidden, width, group) = np.random.default_rng(0), sizes
    shapes = ((2, width, hidden), (hidden, width))
    (gate_up, both), (down, out) = (random_weight(random, kind, group, 4, *shape) for shape in shapes)
    x, shares = (
        random.normal(size=(tokens, hidden)).astype(dtype),
        random.uniform(0.1, 2, (tokens, 2)).astype(np.float32),
    )
    chosen = np.array([random.permutation([0, 2, 3])[:2] for _ in range(tokens)], np.int32)
    gate, up = np.einsum("ti,tchoi->htco", x.astype(np.float64), both[chosen])
    want = np.einsum("tco,tcio,tc->ti", gate / (1 + np.exp(-gate)) * up, out[chosen], shares)
    assert (
        relative_error(jax.jit(op)(x, gate_up, out.astype(dtype) if float_down else down, chosen, shares), want)
        < tolerance
    )


@pytest.mark.parametrize("kind", TYPES)
def test_experts_reference(kind):
    check_experts(Ops()["experts"], kind, 21, jnp.float32, 1e-5)


@pytest.mark.parametrize(
    ("kind", "tokens", "float_down"),
    [("fp8", 1, False), ("fp8", 70, True), ("int8", 150, False), ("uint4", 9, False), ("fp4", 40, False)],
)
def test_experts_kernel(kind, tokens, float_down, kernel_dtype, tuning):
    check_experts(Ops(OPS, tuning)["experts"], kind, tokens, *kernel_dtype, float_down)


@pytest.mark.slow
def test_experts_on_the_fp8_tensor_cores(kernel_dtype):
    """Both products round their inputs to three bits, each by up to 1/16."""
    op = Ops(OPS, Tuning.for_architecture("sm_90").with_tile("experts.quantized", **MOSAIC))["experts"]
    check_experts(op, "fp8", 150, kernel_dtype[0], 2 / 16, sizes=(256, 128, 128))


@pytest.mark.parametrize("tuned", [(), OPS], ids=["reference", "kernel"])
@pytest.mark.parametrize("name", ["uneven decodes", "mixed"])
@pytest.mark.slow
def test_an_fp8_cache_gives_what_its_values_would(name, tuned, kernel_dtype, tuning):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    for op, entry, queries in (
        ("paged_attention", (2, 2, 64), [(2, 3, 64)]),
        ("absorbed_attention", (96,), [(4, 64), (4, 32)]),
    ):
        pool, batch, _ = paged_batch(random, name, 16, entry, jnp.float32)
        bits = torch.tensor(np.asarray(pool)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        q = [random.normal(size=(len(batch.addresses), *shape)).astype(dtype) for shape in queries]
        got = jax.jit(functools.partial(Ops(tuned, tuning)[op], scale=0.1))(*q, bits, batch)
        want = jax.jit(functools.partial(Ops()[op], scale=0.1))(
            *(a.astype(np.float32) for a in (*q, numbers(bits))), batch
        )
        assert relative_error(jax.tree.leaves(got)[0], jax.tree.leaves(want)[0]) < tolerance


def types(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def abstract_weight(kind, *shape):
    if FORMATS[kind].bits == 4:
        group = {"uint4": 128, "nf4": 64, "fp4": 16, "q6_k": 16}.get(kind, 32)
        one_row = random_weight(np.random.default_rng(0), kind, group, shape[-1])[0]
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct((*shape[:-1], *array.shape), array.dtype), one_row)
    return Quantized(
        *types(shape, dtype=jnp.uint8), *types((*shape[:-1], shape[-1] // 128), dtype=jnp.float32), FORMATS[kind]
    )


def products(ops, kind, tokens):
    """A dense product and a layer of experts, each with the types of its arguments."""
    weights = (abstract_weight(kind, 66, 2, 1408, 2048), abstract_weight(kind, 66, 2048, 1408))
    choices = (*types((tokens, 8), dtype=jnp.int32), *types((tokens, 8), dtype=jnp.float32))
    return [
        (ops["quantized_dense"], *types((1, tokens, 4096)), abstract_weight(kind, 6144, 4096)),
        (ops["experts"], *types((tokens, 2048)), *weights, *choices),
    ]


@pytest.mark.parametrize(
    ("capability", "kind", "tokens"),
    [
        (90, "fp8", 8),
        (90, "fp8", 128),
        (90, "int8", 128),
        (90, "uint4", 1),
        (90, "fp4", 64),
        (90, "q4_k", 16),
        (90, "q5_k", 1),
        (80, "uint5", 16),
        (80, "fp8", 128),
        (80, "nf4", 1),
        (80, "q6_k", 64),
    ],
)
@pytest.mark.slow
def test_the_kernel_compiles(compile_for, capability, kind, tokens):
    ops = Ops(OPS, Tuning.for_architecture(f"sm_{capability}").with_tile("dense.few").with_tile("experts.few"))
    kernels = [kernel for call in products(ops, kind, tokens) for kernel in compile_for(capability, *call)]
    dense, gate_up, down = ("mma" in kernel.asm["ptx"] for kernel in kernels if "quantized_matmul" in kernel.name)
    assert dense == (tokens > 1) and gate_up == down == (tokens > 1 or capability == 80)


@pytest.mark.slow
def test_the_conversions_compile(compile_for):
    ops = Ops(OPS, Tuning.for_architecture("sm_90"))
    for kind, name in (("fp8", "quantize_kernel"), ("uint4", "expand_kernel")):
        assert name in [kernel.name for kernel in compile_for(90, *products(ops, kind, 8192)[1])]


def test_block_fp8_lowers_to_mosaic_for_many_rows(monkeypatch):
    calls = products(Ops(OPS, Tuning.for_architecture("sm_90")), "fp8", 4096)
    assert [lower_for_hopper(monkeypatch, *call).count("@mosaic_gpu") for call in calls] == [1, 2]


@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.slow
def test_attention_compiles_for_an_fp8_cache(compile_for, capability):
    ops = Ops(OPS, Tuning.for_architecture(f"sm_{capability}"))
    for op, queries, entry in (
        ("paged_attention", [(8, 8, 4, 128)], (8, 2, 128)),
        ("absorbed_attention", [(8, 16, 512), (8, 16, 64)], (576,)),
    ):
        arguments = (*types(*queries), *types((99, 64, *entry), dtype=jnp.uint8), abstract_batch(8))
        assert "mma" in compile_for(capability, functools.partial(ops[op], scale=0.1), *arguments)[0].asm["ptx"]


@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.slow
def test_gpt_oss_experts_compile(compile_for, tokens, monkeypatch):
    """No tile divides their 2,880 columns. Hopper takes Mosaic for both products, and Ampere Triton."""
    weights = (abstract_weight("mxfp4", 32, 2, 2880, 2880), abstract_weight("mxfp4", 32, 2880, 2880))
    choices = (*types((tokens, 4), dtype=jnp.int32), *types((tokens, 4), dtype=jnp.float32))
    arguments = (Biases(*types((32, 2, 2880), (32, 2880))), *types((tokens, 2880)), *weights, *choices)

    def on(architecture):
        op = Ops(OPS, Tuning.for_architecture(architecture))["experts"]
        return lambda biases, *rest: op(*rest, gate=Gate(1.702, shift=1.0, limit=7.0), biases=biases)

    kernels = compile_for(80, on("sm_80"), *arguments)
    assert ["mma" in kernel.asm["ptx"] for kernel in kernels if "quantized_matmul" in kernel.name] == [True] * 2
    assert lower_for_hopper(monkeypatch, on("sm_90"), *arguments).count("@mosaic_gpu") == 2
