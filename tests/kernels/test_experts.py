import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels import experts, routing
from jaxserve.kernels.mosaic import grouped_matmul as mosaic_matmul
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.routing import Routing
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import lower_for_hopper, relative_error
from tests.kernels.test_quantized import random_weight

OPS = ("experts", "route")
MOSAIC = {"kernel": "mosaic", "programs": 3}
ROUTINGS = {
    "V2-Lite": Routing(64, 6, always=2),
    "V2": Routing(160, 6, groups=8, top_groups=3, scale=16.0),
    "V3": Routing(256, 8, sigmoid=True, groups=8, top_groups=4, group_rank=2, normalize=True, scale=2.5, always=1),
    "Hy3": Routing(192, 8, sigmoid=True, normalize=True, scale=2.826, always=1),
    "odd": Routing(15, 1, sigmoid=True, groups=3, top_groups=1, group_rank=2),
}


def route_one(logits, bias, rule):
    """The routing formula for one token, written with Python's sorting."""
    p = 1 / (1 + np.exp(-logits)) if rule.sigmoid else np.exp(logits) / np.exp(logits).sum()
    groups = np.array_split(np.arange(rule.experts), rule.groups)
    groups.sort(key=lambda members: -sum(sorted((p + bias)[members])[-rule.group_rank :]))
    chosen = sorted(np.concatenate(groups[: rule.top_groups]), key=lambda expert: -(p + bias)[expert])[: rule.top_k]
    weights = p[chosen] / (p[chosen].sum() if rule.normalize else 1) * rule.scale
    return [*chosen, *range(rule.experts, rule.experts + rule.always)], [*weights, *[1] * rule.always]


def check_route(route, rule):
    random = np.random.default_rng(0)
    logits = random.normal(size=(9, rule.experts)).astype(np.float32)
    # Negative, so that masking the dropped groups with 0 would choose from them.
    bias = random.normal(-2, 0.3, rule.experts).astype(np.float32) if rule.sigmoid else None
    chosen, weights = jax.jit(lambda *arrays: route(*arrays, rule))(logits, bias, np.arange(9) < 8)
    want = [route_one(row.astype(np.float64), 0 if bias is None else bias, rule) for row in logits[:8]]
    np.testing.assert_array_equal(chosen[:8], [ids for ids, _ in want])
    np.testing.assert_allclose(weights[:8], [shares for _, shares in want], rtol=1e-5)
    assert (chosen[8] == -1).all()


@pytest.mark.parametrize("name", ROUTINGS)
def test_route_reference(name):
    check_route(routing.route, ROUTINGS[name])


@pytest.mark.parametrize("name", ROUTINGS)
def test_route_triton(name, kernel_dtype, tuning):
    check_route(Ops(OPS, tuning)["route"], ROUTINGS[name])


def choices(kind, tokens, count, random):
    chosen = np.array([random.permutation(count)[:2] for _ in range(tokens)], np.int32)
    if kind == "one expert":
        return np.full((tokens, 1), count - 2, np.int32)
    if kind == "empty and absent experts":
        return np.where(chosen % 3 == 0, -1, np.where(chosen == 1, count + 3, chosen))
    return chosen * 0 - 1 if kind == "all padding" else chosen


def check_experts(op, kind, tokens, hidden, width, dtype, tolerance, count=6):
    random = np.random.default_rng(0)
    chosen = choices(kind, tokens, count, random)
    shapes = ((tokens, hidden), (count, 2, width, hidden), (count, hidden, width))
    x, gate_up, down = ((random.normal(size=s) * (s[-1] ** -0.5 if len(s) > 2 else 1)).astype(dtype) for s in shapes)
    weights, want = random.uniform(0.1, 2, chosen.shape).astype(np.float32), np.zeros(x.shape)
    for expert in range(count):
        rows, slots = np.nonzero(chosen == expert)
        a, (gate, up), out = (
            torch.tensor(np.asarray(array, np.float64)) for array in (x[rows], gate_up[expert], down[expert])
        )
        want[rows] += weights[rows, slots, None] * ((torch.nn.functional.silu(a @ gate.T) * (a @ up.T)) @ out.T).numpy()
        if not len(rows):
            gate_up[expert] = down[expert] = np.nan  # An expert that nobody chose must not be read.
    assert relative_error(jax.jit(op)(x, gate_up, down, chosen, weights), want) < tolerance


CASES = [  # routing, tokens, hidden size, width
    ("spread", 1, 128, 64),
    ("spread", 37, 72, 40),
    ("spread", 150, 200, 136),
    ("one expert", 131, 64, 48),
    ("empty and absent experts", 45, 64, 48),
    ("all padding", 8, 64, 48),
    ("spread", 1100, 64, 32),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_experts_reference(case):
    check_experts(experts.experts, *case, jnp.float32, 1e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_experts_triton(case, kernel_dtype, tuning):
    check_experts(Ops(OPS, tuning)["experts"], *case, *kernel_dtype)


@pytest.mark.parametrize(
    "case",
    [("one expert", 131, 256, 128), ("empty and absent experts", 45, 256, 256), ("all padding", 8, 256, 128)],
    ids=str,
)
@pytest.mark.quick_for(case=[("empty and absent experts", 45, 256, 256)])
def test_experts_mosaic(case, kernel_dtype, tuning):
    check_experts(Ops(OPS, tuning.with_tile("experts", **MOSAIC))["experts"], *case, *kernel_dtype)


def clamped(gate, up):
    gate = gate.clamp(max=0.8)
    return (up.clamp(-0.8, 0.8) + 1) * gate * torch.sigmoid(1.702 * gate)


GATES = {
    "gpt-oss": (experts.Gate(1.702, shift=1.0, limit=0.8), clamped),
    "gelu": (experts.TANH_GELU, lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up),
}


@pytest.mark.parametrize(
    ("kernel", "gate", "held", "tokens"),
    [
        ("xla", "gpt-oss", "floats", 9),
        ("xla", "gpt-oss", "halves", 9),
        ("triton", "gpt-oss", "floats", 9),
        ("triton", "gpt-oss", "mxfp4", 1),
        ("triton", "gpt-oss", "mxfp4", 40),
        ("triton", "gelu", "floats", 9),
        ("mosaic", "gelu", "floats", 9),
        ("mosaic", "gpt-oss", "mxfp4", 9),
        ("streamed", "gpt-oss", "mxfp4", 5),
    ],
)
@pytest.mark.quick_for(kernel=["xla", "triton"])
def test_other_gates_and_biases(kernel, gate, held, tokens, kernel_dtype, tuning):
    (dtype, tolerance), random, (ours, theirs) = kernel_dtype, np.random.default_rng(0), GATES[gate]
    hidden, width = {"mosaic": (320, 192), "streamed": (128, 64)}.get(kernel, (96, 160))
    shapes, chosen = ((3, 2, width, hidden), (3, hidden, width)), choices("spread", tokens, 3, random)
    if held == "mxfp4":
        (gate_up, both), (down, out) = (random_weight(random, "mxfp4", 32, *shape) for shape in shapes)
    else:
        gate_up, down = both, out = [(random.normal(size=s) * s[-1] ** -0.5).astype(dtype) for s in shapes]
    if held == "halves":
        gate_up = experts.Sections((both[:, :1], both[:, 1:]), (None, None))
    x, shares = random.normal(size=(tokens, hidden)).astype(dtype), random.uniform(0.1, 2, chosen.shape)
    biases = experts.Biases(*((random.normal(size=s[:-1]) * (gate == "gpt-oss")).astype(dtype) for s in shapes))

    halves = np.einsum("ti,tchoi->tcho", x.astype(float), both[chosen].astype(float)) + biases.gate_up[chosen]
    neurons = theirs(*torch.tensor(halves).unbind(2)).numpy()
    each = np.einsum("tco,tcio->tci", neurons, out[chosen].astype(float)) + biases.down[chosen]
    if kernel == "mosaic":
        tuning = tuning.with_tile("experts", **MOSAIC).with_tile("experts.quantized", expands=True)
    few = {"kernel": "mosaic", "rows": 8, "panels": 2, "ring_kb": 1} if kernel == "streamed" else {}
    ops = Ops(() if kernel == "xla" else OPS, tuning.with_tile("experts.few", **few))
    op = jax.jit(functools.partial(ops["experts"], gate=ours))
    got = op(x, gate_up, down, chosen, shares, biases=biases if gate == "gpt-oss" else None)
    assert relative_error(got, (each * shares[..., None]).sum(1)) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["spread", "one expert", "empty and absent experts"])
def test_experts_at_deepseek_v2_lites_size(kind, tuning):
    check_experts(Ops(OPS, tuning)["experts"], kind, 3001, 2048, 1408, jnp.bfloat16, 1e-2)


def test_the_references_work_grows_with_the_experts_chosen():
    for tokens in (1, 16, 1000):
        chosen = np.array([np.random.default_rng(token).permutation(64)[:6] for token in range(tokens)])
        weights = np.zeros((64, 2, 1, 1), np.float32)
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(experts, "run_experts", lambda *arguments, seen=seen, **_: seen.append(arguments[3]))
            experts.experts(np.zeros((tokens, 1)), weights, weights[:, 0], chosen, chosen)
        rows, tile_experts, _ = seen[0]
        assert set(tile_experts.tolist()) - {-1} == set(chosen.ravel())
        assert len(rows) <= 2 * chosen.size


def expert_types(tokens):
    floats = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((tokens, 2048), (66, 2, 1408, 2048), (66, 2048, 1408))
    )
    return *floats, jax.ShapeDtypeStruct((tokens, 8), jnp.int32), jax.ShapeDtypeStruct((tokens, 8), jnp.float32)


@pytest.mark.parametrize(("capability", "tokens"), [(90, 1), (90, 256), (80, 1), (80, 4096)])
@pytest.mark.quick_for(capability=[90])
def test_experts_triton_compiles(compile_for, capability, tokens):
    tuning = Tuning.for_architecture(f"sm_{capability}").with_tile("experts.few")
    built = compile_for(capability, Ops(OPS, tuning)["experts"], *expert_types(tokens))
    sort = [False] if tokens > 1 else []
    assert ["mma" in kernel.asm["ptx"] for kernel in built] == [*sort, True, True]


@pytest.mark.parametrize("name", ["V2-Lite", "V3"])
def test_route_compiles(compile_for, name):
    rule = ROUTINGS[name]
    assert (
        len(
            compile_for(
                90,
                lambda logits, bias: Ops(OPS)["route"](logits, bias, np.ones(8, bool), rule),
                np.zeros((8, rule.experts), np.float32),
                np.zeros(rule.experts, np.float32),
            )
        )
        == 1
    )


def test_experts_mosaic_lowers_and_declines_other_gpus(monkeypatch):
    op = Ops(OPS, Tuning.for_architecture("sm_90").with_tile("experts", **MOSAIC))["experts"]
    for gate in (experts.SILU, experts.TANH_GELU):
        lowered = lower_for_hopper(monkeypatch, functools.partial(op, gate=gate), *expert_types(4096))
        assert lowered.count("@mosaic_gpu") == 2
    assert "needs Hopper (sm_90), and this GPU is sm_80" in mosaic_matmul.declines("sm_80", expert_types(1)[1])
