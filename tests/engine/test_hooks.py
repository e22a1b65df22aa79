"""Sites, captures and hooks, in `forward` and in the engine, against PyTorch's forward hooks."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxserve
from tests.engine.test_speculation import NGRAM
from tests.fixtures import ALL_LOGPROBS, CRAMPED, cpu_engine, greedy, logprobs_of, oracle_logits, random_prompts
from tests.models.variants import VARIANTS
from tests.sharding.layouts import keywords

IN_TRANSFORMERS = {
    "input": ([""], "input"),
    "heads": (["self_attn.o_proj", "linear_attn.out_proj"], "input"),
    "attention": (["self_attn.o_proj", "linear_attn.out_proj"], "output"),
    "neurons": (["mlp.down_proj"], "input"),
    "mlp": (["mlp"], "output"),
}
"""For each site of a layer but the router: the modules that may have it, and on which side."""


def stretch(value, xp=jnp):
    """It treats each of a token's numbers in its own way, so a wrong order of heads shows."""
    return value * xp.cos(xp.arange(value.shape[-1]) * 1.0) + 0.1


def flat(hook, like):
    def on_flat(value):
        return hook(value.reshape(*value.shape[: -like.ndim], -1)).reshape(value.shape)

    return on_flat


@contextlib.contextmanager
def torch_hooks(oracle, changed, captured):
    """Applies `stretch` at the `changed` sites. Yields the values at the `captured` ones."""
    seen, modules = {}, dict(oracle.named_modules())

    def watch(site, value):
        value = stretch(value, torch) if site in changed else value
        seen[site] = value.reshape(-1, value.shape[-1]).numpy().copy()
        return value

    with contextlib.ExitStack() as stack:
        for site in {*changed, *captured}:
            layer, _, kind = site.rpartition(".")
            names, side = IN_TRANSFORMERS.get(kind, ([], "output"))
            found = [f"model.{layer}.{name}".rstrip(".") for name in names] or ["lm_head"]
            module = next(modules[name] for name in found if name in modules)
            if side == "input":
                handle = module.register_forward_pre_hook(lambda _, a, site=site: (watch(site, a[0]), *a[1:]))
            else:
                handle = module.register_forward_hook(lambda _, __, output, site=site: watch(site, output))
            stack.callback(handle.remove)
        yield seen


def assert_close(got, want):
    np.testing.assert_allclose(np.reshape(got, np.shape(want)), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "deepseek v3", "Qwen3_5Moe", "gemma 3", "GlmMoeDsa"])
@pytest.mark.quick_for(variant=["llama", "Qwen3_5Moe"])
def test_forward_at_every_site(variant, tmp_path):
    oracle, [ids] = VARIANTS[variant](tmp_path), random_prompts([20])
    model = jaxserve.load_model(tmp_path, device="cpu")
    sites = [site for site in model.sites if "router" not in site and (site, variant) != ("logits", "gemma 3")]
    assert {site.rpartition(".")[2] for site in sites} >= {"input", "heads", "attention", "mlp"}
    hooks = {site: flat(stretch, model.sites[site]) for site in sites}
    outputs = jax.jit(lambda model: jaxserve.forward(model, [ids], capture=sites, hooks=hooks))(model)
    with torch_hooks(oracle, sites, sites) as seen:
        assert_close(outputs.logits, oracle_logits(oracle, ids))
    for site in sites:
        assert outputs.captured[site].shape == (1, 20, *model.sites[site].shape)
        assert_close(outputs.captured[site], seen[site])


@pytest.mark.slow
def test_a_routers_logits_are_read_and_replaced_and_a_routing_is_replayed(tmp_path):
    oracle, [ids] = VARIANTS["Mixtral"](tmp_path), random_prompts([12])
    model, site = jaxserve.load_model(tmp_path, device="cpu"), "layers.1.router"
    plain = jax.jit(lambda model: jaxserve.forward(model, [ids], capture=[site]))(model)
    assert_close(plain.captured[site], oracle(torch.tensor([ids]), output_router_logits=True).router_logits[1].detach())

    # With the others' scores out of reach, the router makes the choice that is then replayed.
    barred = {site: lambda logits: logits.at[..., 3:].set(-1e9)}
    steered = jax.jit(lambda model: jaxserve.forward(model, [ids], hooks=barred, return_routed_experts=True))(model)
    assert steered.routed_experts[0, :, 1].max() == 2 and np.abs(steered.logits - plain.logits).max() > 0.1
    replayed = jax.jit(jaxserve.token_logprobs)(model, np.array([ids]), routed_experts=steered.routed_experts[:, :-1])
    assert_close(replayed, jax.nn.log_softmax(steered.logits[0])[np.arange(11), np.array(ids[1:])])
    for wrong, message in (
        (steered.routed_experts + 8, "numbers below 8"),
        (steered.routed_experts[0], "must be integers"),
    ):
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            jaxserve.forward(model, [ids], routed_experts=wrong)


def test_gradients_pass_through_a_hook_to_the_arrays_that_it_carries(tiny):
    model, ids = jaxserve.load_model(tiny[0], device="cpu"), np.array(random_prompts([9]))

    def loss(gates):
        return jaxserve.token_logprobs(model, ids, hooks={"layers.0.heads": lambda heads: heads * gates[:, None]}).sum()

    gates = torch.ones(4, requires_grad=True)
    module = tiny[1].model.layers[0].self_attn.o_proj
    with module.register_forward_pre_hook(lambda _, a: a[0] * gates.repeat_interleave(16)):
        total = tiny[1](torch.tensor(ids)).logits[0].log_softmax(-1)[range(8), ids[0, 1:]].sum()
    assert_close(jax.jit(jax.grad(loss))(jnp.ones(4)), torch.autograd.grad(total, gates)[0])


@pytest.mark.parametrize("options", [{}, NGRAM | keywords(4, 1, 2)], ids=["plain", "drafts and two groups"])
@pytest.mark.quick_for(options=[{}])
def test_requests_with_other_hooks_share_steps_under_preemption(tiny, options):
    changed = {"a": ["layers.0.heads", "logits"], "b": ["layers.0.heads", "layers.1.neurons"], None: []}
    names, captured = ["a", None, "b", "a"] * 2, ["layers.1.input", "layers.1.mlp", "logits"]
    prompts = random_prompts([27, 9, 22, 30] * 2)
    with cpu_engine(tiny[0], **CRAMPED | {"max_total_tokens": 96}, **options) as engine:
        sites = engine.model.sites
        for name in "ab":
            hooks = {site: flat(stretch, sites[site]) for site in changed[name]}
            hooks["layers.1.attention"] = lambda value: (value, value.argmax())
            engine.load_hooks(
                name, hooks | {"logits": lambda value: (stretch(value), value.max())} if name == "a" else hooks
            )
        asked = [captured, [], None, captured] * 2
        results = engine.generate(None, greedy(20), prompts, hooks=names, capture=asked, **ALL_LOGPROBS)
        assert engine.get_server_info()["preemptions"] > 0
    for prompt, name, own, result in zip(prompts, names, asked, results, strict=True):
        ids, meta = prompt + result["output_ids"], result["meta_info"]
        with torch_hooks(tiny[1], changed[name], [*captured, "layers.1.attention"]) as seen:
            want = torch.tensor(oracle_logits(tiny[1], ids[:-1])).log_softmax(-1)
        assert result["output_ids"] == want[len(prompt) - 1 :].argmax(-1).tolist()
        assert_close(logprobs_of(result), want[range(len(want)), ids[1:]])
        assert list(meta.get("captured", ())) == (own or []) and ("hook_results" in meta) == bool(name)
        for site in own or ():
            assert_close(meta["captured"][site], seen[site])
        if name:
            assert meta["hook_results"]["layers.1.attention"].tolist() == seen["layers.1.attention"].argmax(1).tolist()
        assert name != "a" or meta["hook_results"]["logits"].shape == (len(ids) - 1,)


def test_caches_go_by_what_a_hook_computes_and_not_by_its_name(engine, compilations):
    [prompt], vector = random_prompts([17]), np.linspace(-3, 3, 48, dtype=np.float32)

    def run(name, hook):
        engine.load_hooks(name, {"layers.0.mlp": hook})
        result = engine.generate(None, greedy(2), prompt, hooks=name, return_logprob=True)
        return result["meta_info"]["cached_tokens"], logprobs_of(result)[0]

    engine.generate(None, greedy(2), prompt, return_logprob=True)
    hit, first = run("one", lambda value: value + vector)
    programs = engine.get_server_info()["programs"]
    assert hit == 0 and run("two", lambda x: jnp.add(x, vector.copy())) == (16, pytest.approx(first, abs=1e-5))
    vector *= -1  # What is loaded already stays as it was.
    assert logprobs_of(engine.generate(None, greedy(1), prompt, hooks="one", return_logprob=True))[0] == pytest.approx(
        first, abs=1e-5
    )
    hit, flipped = run("one", lambda value: value + vector)
    assert hit == 0 and abs(flipped - first) > 1e-3 and engine.get_server_info()["programs"] == programs
    assert run("one", lambda value: value - vector) == (0, pytest.approx(first, abs=1e-5))


def test_bad_hooks_are_refused_when_they_are_loaded(engine):
    refused = {
        "Did you mean layers.0.heads": {"layers.0.head": abs},
        "no site of this model": {"layers.0.router": abs},
        "a dict from the name of a site": {"logits": 3},
        r"gave an array of shape \(4,\) for one of shape \(4, 16\)": {"layers.0.heads": lambda value: value.sum(-1)},
        "gave a NoneType": {"logits": lambda value: None},
        "cannot be traced": {"logits": lambda value: value if value.sum() > 0 else -value},
        "calls back into Python": {"logits": lambda value: jax.pure_callback(abs, value, value)},
    }
    for message, hooks in refused.items():
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            engine.load_hooks("bad", hooks)
    engine.load_hooks("gone", {"logits": abs})
    engine.unload_hooks("gone")
    for options, message in (
        ({"hooks": "gone"}, "a name given to load_hooks"),
        ({"capture": "logits"}, "a list of sites"),
    ):
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            engine.generate(input_ids=[1], **options)
