"""What requests share, and what they must not."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxserve
from tests.fixtures import (
    CRAMPED,
    P,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    oracle_logits,
    oracle_logprobs,
    random_prompts,
)
from tests.models.variants import save_phi3


def test_requests_that_arrive_together_compute_their_prefix_once(tiny):
    shared, *tails = random_prompts([21, 3, 4, 5])
    with cpu_engine(tiny[0], **CRAMPED | {"chunked_prefill_size": 96}) as engine:
        results = engine.generate(None, greedy(2), [shared + tail for tail in tails], return_logprob=True)
        samples = engine.generate(None, {"n": 3, "max_new_tokens": 2}, shared[::-1])
    assert [result["meta_info"]["cached_tokens"] for result in results + samples] == [0, 20, 20] * 2
    for tail, result in zip(tails, results, strict=True):
        assert_follows_oracle(tiny[1], shared + tail, result)


def test_a_request_that_crosses_the_longrope_switch_is_computed_again(tmp_path):
    oracle, prompts = save_phi3(tmp_path, original_max_position_embeddings=24), random_prompts([19, 24, 5, 30])
    with cpu_engine(tmp_path, **CRAMPED) as engine:
        for _ in ("cold", "cached"):
            for prompt, result in zip(
                prompts, engine.generate(None, greedy(9), prompts, return_logprob=True), strict=True
            ):
                ids = result["output_ids"]
                want = np.array([oracle_logprobs(oracle, prompt + ids[:count])[-1] for count in range(9)])
                assert ids == want.argmax(-1).tolist()
                got = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
                np.testing.assert_allclose(got, want.max(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"tp_size": 2, "attn_dp_size": 2}], ids=str)
def test_a_decoder_embeds_its_last_token(tiny, options):
    prompts = random_prompts([1, 21, 9])
    with cpu_engine(tiny[0], **CRAMPED, **options) as engine:
        results = [*engine.encode(input_ids=prompts), engine.encode(input_ids=prompts[1])]
        with pytest.raises(ValueError, match="rerank needs a cross-encoder"):
            engine.rerank(["a", "b"])
    for prompt, result in zip([*prompts, prompts[1]], results, strict=True):
        assert (result["meta_info"]["finish_reason"]["type"], result["meta_info"]["truncated_tokens"]) == ("stop", 0)
        last = tiny[1].model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
        np.testing.assert_allclose(result["embedding"], last / last.norm(), atol=1e-5)


def test_one_sample_can_be_aborted_by_its_id(engine, gate):
    gate.close_after(2)
    stream = engine.generate(None, {"n": 2, "max_new_tokens": 20}, [1, 2], rid="r", stream=True)
    gate.wait_until_blocked()
    engine.abort("r_0")
    gate.open()
    reasons = {chunk["meta_info"]["id"]: chunk["meta_info"]["finish_reason"] for chunk in stream}
    assert {name: reason["type"] for name, reason in reasons.items()} == {"r_0": "abort", "r_1": "length"}


def test_the_model_property_always_shows_what_is_served(tiny, engine):
    copy = engine.model
    nnx.update(copy, jax.tree.map(lambda array: array * 0, nnx.state(copy)))
    np.testing.assert_allclose(jaxserve.forward(engine.model, [[1, 2]])[0], oracle_logits(tiny[1], [1, 2]), atol=1e-4)


def test_a_rope_override_in_the_other_spelling_counts(tiny):
    ropes = [
        jaxserve.load_model(tiny[0], json_model_override_args=changes).config.rope.frequencies[4]
        for changes in ({}, {"rope_theta": 4.0}, {"rope_scaling": {"type": "linear", "factor": 2}})
    ]
    assert ropes == pytest.approx([0.01, 0.5, 0.005])


def test_tools_that_the_template_drops_are_refused(smol):
    with pytest.raises(ValueError, match="tools has no effect"):
        smol.chat([{"role": "user", "content": P}], tools=[{"type": "function", "function": {"name": "f"}}])
