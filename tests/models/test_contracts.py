"""Blocks that the engine has never seen need no change to it."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

import jaxserve
from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import MixerOutput
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.rope import Rope
from jaxserve.models.registry import FAMILIES
from tests.fixtures import CRAMPED, TINY, cpu_engine, greedy, random_prompts


class NearAndFar(nnx.Module):
    """The sum of two attentions, whose caches differ in shape and in window."""

    def __init__(self, config, dtype):
        self.near = Attention(replace(config, window=6, head_dim=2 * config.head_dim), dtype)
        self.far = Attention(config, dtype)
        self.heads = self.far.heads
        self.cache_spec = {"near": self.near.cache_spec, "far": self.far.cache_spec}

    def values_per_token(self, **devices):
        return self.near.values_per_token(**devices)

    def __call__(self, x, ctx, cache=None):
        near, far = self.near(x, ctx, cache and cache["near"]), self.far(x, ctx, cache and cache["far"])
        return MixerOutput(near.result + far.result, cache and {"near": near.cache, "far": far.cache}, far.captures)


class Toy(Decoder):
    @classmethod
    def from_config(cls, config, dtype):
        attention = AttentionConfig.from_config(config)
        decoder = DecoderConfig.from_config(config, attention.rope)

        def layer():
            return DecoderLayer(decoder, NearAndFar(attention, dtype), GatedMLP(decoder.hidden_size, 32, dtype), dtype)

        return cls(decoder, [layer() for _ in range(decoder.num_layers)], dtype)


@pytest.mark.slow
def test_a_mixer_with_two_caches_matches_its_uncached_forward(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "ToyForCausalLM", Toy)
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")  # Its key does not cover the code of this file.
    transformers.LlamaConfig(**TINY, architectures=["ToyForCausalLM"]).save_pretrained(tmp_path)
    [prompt] = random_prompts([37])
    with cpu_engine(tmp_path, load_format="dummy", **CRAMPED) as engine:
        pools = engine._served.worker.runner.state.pools[0]
        assert pools["near"].shape[-1] == 2 * pools["far"].shape[-1]
        for cached in (0, 36):  # In chunks, and then from the prefix cache.
            result = engine.generate(None, greedy(12), prompt, return_logprob=True)
            assert result["meta_info"]["cached_tokens"] == cached
            ids = np.array([prompt + result["output_ids"]])
            want = jaxserve.token_logprobs(engine.model, ids)[0, len(prompt) - 1 :]
            got = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
            np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("position_axes", [(), (0, 1, 2, 1)])
def test_rope_turns_by_its_own_positions(position_axes):
    rope = replace(Rope.from_config(Settings({}), 8), position_axes=position_axes)
    indices, own = jnp.arange(5)[None], np.random.default_rng(0).integers(0, 50, (1, 5, 3))
    ctx = Context(
        indices, jnp.full_like(indices, 5), indices >= 0, rope_positions=own if position_axes else own[..., 0]
    )
    angles = own[..., list(position_axes or [0] * 4)] * np.array(rope.frequencies)
    np.testing.assert_allclose(rope.rotation(ctx), (np.cos(angles), np.sin(angles)), atol=1e-5)
