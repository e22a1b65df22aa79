"""The kernels of `forward` and their gradients. PyTorch's autograd is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jaxserve
from jaxserve.kernels.experts import Biases
from jaxserve.kernels.ops import FOR_GRADIENTS, Ops
from jaxserve.kernels.tuning import Tuning
from jaxserve.training import forward
from tests.kernels.harness import relative_error
from tests.models.variants import VARIANTS

SMALL_TILES = {
    "sequence_attention": {"long": 32, "short": 16, "warps": 4, "stages": 2},
    "sequence_experts": {"block_m": 16, "block_n": 64, "block_k": 32, "block_weights": 32, "warps": 4, "stages": 2},
}


def on_small_tiles(tuning):
    return Ops(FOR_GRADIENTS, functools.reduce(lambda t, op: t.with_tile(op, **SMALL_TILES[op]), SMALL_TILES, tuning))


def assert_agree(ours, theirs, shapes, dtype, tolerance):
    """In their results, and in the gradients of a random sum of those."""
    random = np.random.default_rng(0)
    arrays = [(random.normal(size=shape) * scale).astype(dtype) for shape, scale in shapes]
    tensors = [torch.tensor(array.astype(np.float64), requires_grad=True) for array in arrays]
    want = theirs(*tensors)
    given = random.normal(size=want.shape).astype(dtype)
    want.backward(torch.tensor(given.astype(np.float64)))

    def both(*arrays):
        result, back = jax.vjp(jax.checkpoint(ours), *arrays)
        return result, *back(given)

    for got, tensor in zip(jax.jit(both)(*arrays), (want.detach(), *(each.grad for each in tensors)), strict=True):
        assert relative_error(got[None], tensor[None]) < tolerance


@pytest.mark.parametrize(("window", "has_sinks", "dims"), [(None, False, (24, 16)), (21, True, (32, 32))], ids=str)
@pytest.mark.slow
def test_attention(window, has_sinks, dims, kernel_dtype, tuning):
    present = np.stack((np.arange(70) % 9 > 1, np.arange(70) < 33))
    positions = np.cumsum(present, 1) - 1
    distance = positions[:, :, None] - positions[:, None]
    visible = torch.tensor(present[:, None] & (distance >= 0) & (distance < (window or 70)))
    op, kept = on_small_tiles(tuning)["sequence_attention"], present[:, :, None, None, None]

    def ours(q, k, v, sinks=None):
        k = jnp.where(present[:, :, None, None], k, jnp.nan)
        return jnp.where(kept, op(q, k, v, positions, present, scale=0.3, window=window, sinks=sinks), 0)

    def theirs(q, k, v, sinks=None):
        scores = (torch.einsum("bqhgd,bkhd->bhgqk", q, k) * 0.3).masked_fill(~visible[:, None, None], -1e30)
        if has_sinks:
            scores = torch.cat((scores, sinks[:, :, None, None].expand(*scores.shape[:-1], 1)), -1)
        return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1)[..., :70], v) * torch.tensor(kept)

    shapes = [(2, 70, 2, 2, dims[0]), *((2, 70, 2, dim) for dim in dims), *[(2, 2)] * has_sinks]
    assert_agree(ours, theirs, [(shape, 1) for shape in shapes], *kernel_dtype)


def test_experts(kernel_dtype, tuning):
    """The first has two tiles, the third has no token, and some tokens are padding."""
    chosen = np.array([(0, 1 + 2 * (token % 3 == 0)) if token % 7 else (-1, -1) for token in range(24)], np.int32)
    op = on_small_tiles(tuning)["sequence_experts"]

    def ours(x, gate_up, down, shares, *biases):
        return op(x, gate_up, down, chosen, shares, biases=Biases(*biases))

    def theirs(x, gate_up, down, shares, up_bias, down_bias):
        gate, up = (torch.einsum("ti,tchoi->tcho", x, gate_up[chosen]) + up_bias[chosen]).unbind(2)
        each = torch.einsum("tco,tcio->tci", torch.nn.functional.silu(gate) * up, down[chosen]) + down_bias[chosen]
        return (each * (shares * torch.tensor(chosen >= 0))[..., None]).sum(1)

    shapes = [((24, 40), 1), ((4, 2, 24, 40), 0.2), ((4, 40, 24), 0.2), ((24, 2), 1), ((4, 2, 24), 1), ((4, 40), 1)]
    assert_agree(ours, theirs, shapes, *kernel_dtype)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["GptOss", "deepseek v3"])
@pytest.mark.ci_for(family=["deepseek v3"])
def test_a_models_gradient_goes_through_them(family, kernel_dtype, tuning, tmp_path, monkeypatch):
    """With one routing, since rounding could change a token's experts."""
    (dtype, tolerance), ids = kernel_dtype, np.random.default_rng(0).integers(0, 100, (1, 40))
    VARIANTS[family](tmp_path)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=getattr(torch, dtype.__name__))
    embeds = oracle.float().get_input_embeddings()(torch.tensor(ids)).detach().requires_grad_()
    oracle(inputs_embeds=embeds).logits.logsumexp(-1).sum().backward()
    model, x = jaxserve.load_model(tmp_path, dtype), embeds.detach().numpy()
    exact = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
    routing = jaxserve.forward(exact, ids, return_routed_experts=True).routed_experts
    monkeypatch.setattr(forward, "ops_for_gradients", lambda _: on_small_tiles(tuning))

    def gradient(backend):
        run = functools.partial(jaxserve.forward, model, routed_experts=routing, kernel_backend=backend)
        return jax.jit(jax.grad(lambda x: jax.nn.logsumexp(run(input_embeds=x), -1).sum()))(x)

    fused, plain = (relative_error(gradient(backend), embeds.grad) for backend in ("auto", "xla"))
    assert fused != plain and fused < max(1.5 * plain, tolerance)


@pytest.mark.parametrize(
    ("length", "loading", "backend", "fused"),
    [
        (1024, {}, "auto", True),
        (1024, {}, "xla", False),
        (200, {}, "auto", False),
        (1024, {"dtype": "float32"}, "auto", False),
        (1024, {"tp_size": 2}, "auto", False),
    ],
    ids=str,
)
def test_long_16_bit_inputs_on_one_gpu_take_them(length, loading, backend, fused, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxserve.kernels.ops.device_declines", lambda _: None)
    monkeypatch.setattr(Tuning, "for_device", lambda _: Tuning.for_architecture("sm_90"))
    VARIANTS["Mixtral"](tmp_path)
    model, ids = (
        jaxserve.load_model(tmp_path, device="cpu", **{"dtype": "bfloat16"} | loading),
        np.ones((1, length), int),
    )
    traced = str(jax.make_jaxpr(lambda model: jaxserve.token_logprobs(model, ids, kernel_backend=backend))(model))
    assert [name in traced for name in ("sequence_attention_kernel", "grouped_matmul_kernel")] == [fused] * 2
    with pytest.raises(jaxserve.InvalidArgumentError, match="kernel_backend"):
        jaxserve.forward(model, ids, kernel_backend="tuned")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dims"), [(90, (128, 128)), (90, (192, 128)), (80, (256, 256))], ids=str)
def test_they_compile_at_published_widths(capability, dims, compile_for):
    ops = Ops(FOR_GRADIENTS, Tuning.for_architecture(f"sm_{capability}"))
    shapes = [(1, 2048, 8, 4, dims[0]), *((1, 2048, 8, dim) for dim in dims), (2048, 2048), (64, 2, 1408, 2048)]

    def loss(q, k, v, x, gate_up, down):
        mixed = ops["sequence_attention"](q, k, v, None, jnp.ones((1, 2048), bool), scale=0.1)
        fed = ops["sequence_experts"](x, gate_up, down, jnp.zeros((2048, 8), jnp.int32), jnp.ones((2048, 8)))
        return mixed.sum() + fed.sum()

    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (*shapes, (64, 2048, 1408)))
    built = compile_for(capability, jax.grad(loss, range(6)), *types)
    assert len({kernel.name for kernel in built}) == 5 and all("mma" in kernel.asm["ptx"] for kernel in built)
