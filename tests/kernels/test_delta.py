"""The gated delta net's reference and kernels, against transformers' token-by-token recurrence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from jaxserve.kernels import delta, tuned
from jaxserve.kernels.states import EMPTY, StateBatch
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

HEADS, GROUP, KEY, VALUE, TAPS, DRAFTS = 2, 2, 12, 20, 4, 2
MIXED = 2 * KEY + GROUP * VALUE
RANDOM = np.random.default_rng(0)
WEIGHTS = delta.DeltaWeights(
    RANDOM.normal(0, 0.7, (HEADS, MIXED, TAPS)).astype(np.float32),
    *RANDOM.normal(-1.5, 1, (2, HEADS, GROUP)).astype(np.float32),
)


def sequences(lengths, dtype=np.float32):
    random = np.random.default_rng(1)
    return [random.normal(size=(length, HEADS, MIXED + 2 * GROUP)).astype(dtype) for length in lengths]


def oracle(x, weights=WEIGHTS):
    """A whole sequence's results."""
    x, (taps, log_rates, biases) = torch.tensor(np.asarray(x, np.float32)), map(torch.tensor, weights)
    mixed = torch.conv1d(x[..., :MIXED].flatten(1).T, taps.reshape(-1, 1, TAPS), padding=TAPS - 1, groups=HEADS * MIXED)
    q, k, v = (
        torch.nn.functional.silu(mixed.T[: len(x)]).reshape(1, len(x), HEADS, -1).split([KEY, KEY, MIXED - 2 * KEY], 3)
    )
    strength, raw = x[..., MIXED:].split(GROUP, 2)
    decay = -log_rates.exp() * torch.nn.functional.softplus(raw + biases)
    q, k = q.repeat_interleave(GROUP, 2), k.repeat_interleave(GROUP, 2)
    gates = {"g": decay.flatten(1)[None], "beta": strength.sigmoid().flatten(1)[None]}
    result, _ = torch_recurrent_gated_delta_rule(
        q, k, v.reshape(*q.shape[:3], VALUE), **gates, use_qk_l2norm_in_kernel=True
    )
    return result.reshape(len(x), HEADS, GROUP, VALUE).numpy()


def run_steps(op, dtype):
    """Prompts, rounds of drafts and snapshots side by side, in pools of NaN. Returns the worst error."""
    texts, wrong = sequences([150, 9, 80], dtype), sequences([DRAFTS], dtype)[0][::-1] * 3
    want, worst = [oracle(text) for text in texts], 0.0
    pools = (
        jnp.full((8, HEADS, GROUP, KEY, VALUE), jnp.nan),
        jnp.full((8, TAPS - 1 + DRAFTS, HEADS, MIXED + 2 * GROUP), jnp.nan, dtype),
    )
    # A row is its text, start, right tokens, wrong drafts, source, replays, own stop, slot, and (stop, snapshot)s.
    steps = [
        [
            (0, 0, 140, 0, EMPTY, 0, 140, 1, (128, 4), (2, 5)),
            (1, 0, 1, 0, EMPTY, 0, 1, 2),
            (2, 0, 2, 0, EMPTY, 0, 2, 3),
        ],
        [(1, 1, 3, 0, 2, 0, 1, 2), (0, 140, 2, 1, 1, 0, 1, 1, (2, 6)), (2, 2, 78, 0, 3, 0, 78, 3)],
        [(0, 142, 1, 2, 1, 1, 1, 1), (1, 4, 1, 0, 2, 2, 1, 2, (1, 7)), (0, 128, 5, 0, 4, 0, 5, 3)],
        [(0, 143, 1, 0, 1, 0, 1, 1), (0, 2, 70, 0, 5, 0, 70, 4), (0, 142, 1, 0, 6, 0, 1, 3), (1, 5, 4, 0, 7, 0, 4, 2)],
    ]
    for rows in steps:
        x, table = np.full((160, *texts[0].shape[1:]), np.nan, dtype), np.zeros((5, 9), np.int32)
        firsts = np.cumsum([0, *(row[2] + row[3] for row in rows)])
        for index, (text, start, right, bad, source, replays, stop, slot, *saves) in enumerate(rows):
            x[firsts[index] : firsts[index + 1]] = np.concatenate((texts[text][start : start + right], wrong[:bad]))
            stops, targets = zip((stop, slot), *saves, *[(0, 0)] * (2 - len(saves)), strict=True)
            table[index] = (right + bad, source, replays, *stops, *targets)
        got, *pools = op(
            x[..., :MIXED], x[..., MIXED:], WEIGHTS, *pools, StateBatch(*table[:, :3].T, table[:, 3:6], table[:, 6:])
        )
        assert not np.asarray(got[firsts[-1] :]).any()
        for first, (text, start, right, *_) in zip(firsts, rows, strict=False):
            worst = np.maximum(worst, relative_error(got[first : first + right], want[text][start : start + right]))
    return worst


def test_the_reference():
    assert run_steps(jax.jit(delta.delta_net), np.float32) < 2e-5


@pytest.mark.slow
def test_the_kernels(kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    assert run_steps(jax.jit(functools.partial(tuned.delta_net, tuning=tuning)), dtype) < tolerance


@pytest.mark.parametrize("decay", [-30.0, 0.0, 8.0], ids=["none", "usual", "at once"])
def test_whole_sequences_with_padding_and_a_run_of_equal_tokens(decay):
    """Equal keys at full strength are the worst case for a tile's inverse, and a fast decay for its exponentials."""
    [text], weights = sequences([140]), WEIGHTS._replace(log_rates=WEIGHTS.log_rates + decay)
    text[30:130], text[30:130, :, MIXED : MIXED + GROUP] = text[30], 9
    present = np.isin(np.arange(150), [0, 1, 2, 70, *range(144, 150)], invert=True)
    x = np.full((1, 150, *text.shape[1:]), np.nan, np.float32)
    x[0, present] = text

    def total(x):
        result = delta.dense_delta(x, present[None], weights, KEY)[0, present]
        return result.sum(), result

    gradient, got = jax.jit(jax.grad(total, has_aux=True))(x)
    np.testing.assert_allclose(got, oracle(text, weights), atol=2e-5, rtol=0)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("capability", "dtype"), [(90, jnp.bfloat16), (80, jnp.bfloat16), (80, jnp.float32)])
@pytest.mark.slow
def test_the_kernels_compile_at_qwens_sizes(capability, dtype, compile_for):
    like, rows, channels = jax.ShapeDtypeStruct, 64, 2 * 128 + 3 * 128
    weights = delta.DeltaWeights(like((16, channels, 4), dtype), *[like((16, 3), jnp.float32)] * 2)
    pools = like((99, 16, 3, 128, 128), jnp.float32), like((99, 6, 16, channels + 6), dtype)
    batch = StateBatch(*[like((rows,), jnp.int32)] * 3, *[like((rows, 4), jnp.int32)] * 2)
    op = functools.partial(tuned.delta_net, tuning=Tuning.for_architecture(f"sm_{capability}"))
    inputs = (like((8192, 16, width), dtype) for width in (channels, 6))
    kernels = compile_for(capability, op, *inputs, weights, *pools, batch)
    on_tensor_cores = [kernel.name for kernel in kernels if "mma" in kernel.asm["ptx"]]
    assert on_tensor_cores == ["delta_prepare_kernel", "delta_scan_kernel"] * (dtype != jnp.float32)
