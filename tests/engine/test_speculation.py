"""The draft-and-verify loop. A wrong draft still gives the right text, so the drafts' logits are checked too."""

import itertools
import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxserve
from jaxserve.engine.scheduling.depths import DepthChooser
from jaxserve.engine.speculation.ngram import NGramDrafter
from jaxserve.engine.step import buffers
from jaxserve.engine.step.programs import sampling
from jaxserve.engine.step.runner import Runner
from tests.compiling import always_looping
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    P_IDS,
    P_NEXT,
    SMOL,
    SMOL_OPTIONS,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    random_prompts,
    wait_until_idle,
)
from tests.models.drafts import DRAFTS, ON_PAGES_ONLY, PROMPT
from tests.models.gemma import save_gemma_text
from tests.models.variants import save_phi3
from tests.sharding.layouts import keywords

NGRAM = {"speculative_algorithm": "NGRAM", "speculative_max_batch_size": 8}
FEW_BUCKETS = CRAMPED | {"max_running_requests": 4}


@pytest.fixture
def script(monkeypatch):
    """`script(texts)` makes NGRAM draft from these, each known by its first token. It may be called at any time."""
    table = np.zeros((1024, 128), np.int32)

    def propose(self, target, pools, chain):
        ctx, [(pool, batch)] = chain.place(0, pools)
        places = ctx.positions[..., None] + 1 + jnp.arange(chain.steps)
        first_tokens = pool[batch.page_table[0, batch.table_rows, 0], 0]
        like = jax.ShapeDtypeStruct(places.shape, jnp.int32)
        return pools, jax.pure_callback(lambda first, at: table[first[..., None], at], like, first_tokens, places)

    def write(texts):
        for prompt, output in texts:
            table[prompt[0], : len(prompt + output)] = prompt + output

    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(NGramDrafter, "propose", propose)
    return write


SETTINGS = [
    greedy(30),
    greedy(30, frequency_penalty=2),
    {"max_new_tokens": 30, "seed": 1},
    {"max_new_tokens": 30, "seed": 2, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "logprobs_mode": "sampled"},
    {"max_new_tokens": 30, "seed": 3, "repetition_penalty": 3, "presence_penalty": 1, "logit_bias": {5: 3, 9: 4}},
    greedy(30, min_new_tokens=11, stop_token_ids=list(range(100))),
]


def test_any_draft_gives_what_no_draft_gives(tiny, engine, script):
    prompts, options = random_prompts(range(5, 23, 3)), {**ALL_LOGPROBS, "top_logprobs_num": 2}
    plain = engine.generate(None, SETTINGS, prompts, **options)
    wrong_at = {"never": (), "always": range(30), "sometimes": (2, 3, 7, 12, 16, 17, 18, 26)}
    rates = {}
    with cpu_engine(tiny[0], **CRAMPED, **NGRAM) as drafting:
        for name, places in wrong_at.items():
            outputs = [[id_ ^ (n in places) for n, id_ in enumerate(result["output_ids"])] for result in plain]
            script(zip(prompts, outputs, strict=True))
            results = drafting.generate(None, SETTINGS, prompts, **options)
            for got, want in zip(results, plain, strict=True):
                assert got["output_ids"] == want["output_ids"]
                assert got["meta_info"]["finish_reason"] == want["meta_info"]["finish_reason"]
                np.testing.assert_allclose(logprobs_of(got), logprobs_of(want), atol=1e-4)
                assert len(got["meta_info"]["output_top_logprobs"]) == len(want["output_ids"])
            rates[name] = np.mean([result["meta_info"]["spec_accept_length"] for result in results])
        assert wait_until_idle(drafting)["preemptions"] > 0
    assert rates["always"] == 1 and 1.5 < rates["sometimes"] < 3 < rates["never"] <= 4


@pytest.mark.slow
def test_rounds_in_a_loop_and_at_changing_depths_give_what_no_draft_gives(tiny, engine, script, monkeypatch):
    prompts, settings = random_prompts([5, 9]), {"max_new_tokens": 60, "seed": 3, "frequency_penalty": 1}
    plain = engine.generate(None, settings, prompts, return_logprob=True)
    script(zip(prompts, ([id_ ^ (n % 5 == 0) for n, id_ in enumerate(r["output_ids"])] for r in plain), strict=True))
    depths, looped, dispatch = itertools.cycle([2, 0, 0, 2]), set(), Runner.dispatch

    def watched(runner, step, masks):
        looped.add((step["steps"], step["depth"]))
        return dispatch(runner, step, masks)

    monkeypatch.setattr(DepthChooser, "choose", lambda *_: next(depths))
    monkeypatch.setattr(Runner, "dispatch", watched)
    with cpu_engine(tiny[0], **NGRAM, page_size=4, max_total_tokens=256) as drafting, always_looping(2):
        results = drafting.generate(None, settings, prompts, return_logprob=True)
    assert {(2, 0), (2, 2)} <= looped
    for got, want in zip(results, plain, strict=True):
        assert got["output_ids"] == want["output_ids"] and 2 < got["meta_info"]["spec_accept_length"] < 3
        np.testing.assert_allclose(logprobs_of(got), logprobs_of(want), atol=1e-4)


def test_ngram_drafts_only_while_the_text_repeats(tiny, monkeypatch):
    monkeypatch.setattr(NGramDrafter, "copies", True)
    with cpu_engine(tiny[0], **FEW_BUCKETS, **NGRAM) as engine:
        fresh, stuck = engine.generate(
            None, [greedy(20, frequency_penalty=2, presence_penalty=2), greedy(20, logit_bias={7: 100})], [[1, 2]] * 2
        )
    assert len({*fresh["output_ids"]}) > 15 and fresh["meta_info"]["spec_verify_ct"] == 0
    assert stuck["meta_info"]["spec_accept_length"] > 3


PERSON = {
    "type": "object",
    "properties": {"first_name_of_person": {"type": "string", "maxLength": 12}, "age_in_years": {"enum": [7, 41]}},
    "required": ["first_name_of_person", "age_in_years"],
    "additionalProperties": False,
}


@pytest.mark.slow
def test_a_grammar_gives_the_same_ids_with_drafts_and_its_forced_tokens_need_no_drafter(smol, script, monkeypatch):
    prompts = [[1 + n, *P_IDS] for n in range(4)]
    grammars = [{"json_schema": json.dumps(PERSON)}] * 2 + [{"regex": "[a-z ]{30}[0-9]"}, {}]
    settings = [own | {"max_new_tokens": 40, "seed": n, "temperature": n % 2} for n, own in enumerate(grammars)]
    plain = smol.generate(None, settings, prompts, return_logprob=True)

    def rates(engine):
        results = engine.generate(None, settings, prompts, return_logprob=True)
        for got, want in zip(results, plain, strict=True):
            assert got["output_ids"] == want["output_ids"]
            np.testing.assert_allclose(logprobs_of(got), logprobs_of(want), atol=1e-4)
        return [result["meta_info"]["spec_accept_length"] for result in results]

    with jaxserve.Engine(SMOL, **SMOL_OPTIONS, **NGRAM) as engine:
        for wrong_at, least in (((), 2.9), ((2, 5, 6, 11, 14, 17), 1.5)):
            outputs = [[id_ ^ (n in wrong_at) for n, id_ in enumerate(result["output_ids"])] for result in plain]
            script(zip(prompts, outputs, strict=True))
            assert min(rates(engine)) > least
        monkeypatch.setattr(DepthChooser, "choose", lambda *_: 0)
        *forced, free, without = rates(engine)
    assert min(forced) > 2.5 and free == without == 0


@pytest.mark.slow
def test_stops_limits_and_penalties_inside_an_accepted_run(smol, script):
    script([(P_IDS, P_NEXT)])
    with jaxserve.Engine(SMOL, **SMOL_OPTIONS, **NGRAM) as engine:
        whole = engine.generate(None, greedy(9), P_IDS)
        assert (whole["output_ids"], whole["meta_info"]["spec_verify_ct"]) == (P_NEXT[:9], 2)
        assert whole["meta_info"]["spec_accept_length"] == 4
        assert engine.generate(None, greedy(12, stop_token_ids=[2531]), P_IDS)["output_ids"] == [1876, 28, 2531]
        assert engine.generate(None, greedy(2), P_IDS)["output_ids"] == P_NEXT[:2]
        chunks = [chunk["text"] for chunk in engine.generate(None, greedy(12, stop="ive, s"), P_IDS, stream=True)]
        assert chunks[-1] == " four, f" and not any("ive" in chunk for chunk in chunks)
        penalized = [each.generate(None, greedy(12, frequency_penalty=2), P_IDS) for each in (engine, smol)]
        assert penalized[0]["output_ids"] == penalized[1]["output_ids"] != P_NEXT


@pytest.mark.slow
@pytest.mark.optimized
def test_ngram_copies_from_its_prompt(monkeypatch):
    monkeypatch.setattr(NGramDrafter, "copies", True)
    text = "The harbour froze early that winter, so the fishing boats stayed in until the second week of March."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    with jaxserve.Engine(SMOL, **SMOL_OPTIONS, **NGRAM) as engine:
        cold, cached = (engine.chat(messages, greedy(24)) for _ in range(2))
    assert text[:60] in cold["text"] and cached["meta_info"]["cached_tokens"] > 40
    assert cold["meta_info"]["spec_accept_length"] == cached["meta_info"]["spec_accept_length"] > 2


@pytest.mark.parametrize("name", DRAFTS)
@pytest.mark.slow
@pytest.mark.ci_for(name=["nextn-deepseek", "eagle", "eagle3", "speculator-sliding", "dflash", "dflash2", "assistant"])
def test_a_drafts_logits_follow_its_oracle_after_rejections_cache_hits_and_pauses(name, tmp_path, monkeypatch):
    pair, seen, guess = DRAFTS[name](tmp_path), [], sampling.guess

    def watched(logits, ids, packed, vocab_size):
        dense = jnp.full(vocab_size, -jnp.inf).at[ids[0]].set(logits[0])[pair.target_ids]
        jax.debug.callback(lambda logits, packed: seen.append((int(packed[1]), np.array(logits))), dense, packed[0])
        return guess(logits, ids, packed, vocab_size)

    def check(rounds):
        """Each round of three is known by the position of its first draft."""
        jax.effects_barrier()
        found = [sorted(seen[start : start + 3], key=lambda call: call[0]) for start in range(0, len(seen), 3)]
        assert len(found) >= rounds
        for calls in found[:rounds]:
            tokens = pair.text[: calls[0][0]]
            want = pair.oracle_logits(tokens, pair.greedy_chain(tokens, 2))
            np.testing.assert_allclose([logits for _, logits in calls], want, atol=1e-4, rtol=0)
        seen.clear()

    monkeypatch.setenv("JAXSERVE_CACHE_DIR", "")
    monkeypatch.setattr(sampling, "guess", watched)
    options = {**pair.keywords, **FEW_BUCKETS, "speculative_max_batch_size": 1}
    with cpu_engine(options.pop("model_path"), **options) as engine:
        # It shares whole pages with the prompt but not the token after them, which the draft's last entry depends on.
        engine.generate(None, greedy(1), [*PROMPT[:20], PROMPT[20] ^ 1, 3])
        for cached, length in ((20 if name in ON_PAGES_ONLY else 16, 24), (32, 33)):
            result = engine.generate(None, greedy(14), pair.text[:length])
            assert result["output_ids"] == pair.text[length : length + 14]
            assert result["meta_info"]["cached_tokens"] == cached and result["meta_info"]["spec_accept_length"] < 4
            check(rounds=4)
        engine.flush_cache()
        _, first = engine.generate(None, [greedy(12), greedy(22)], [[1, 2, 3], PROMPT])
        assert first["output_ids"] == pair.text[24:46] and seen[0][0] > len(PROMPT) + 5
        check(rounds=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [("nextn-deepseek", keywords(4, 2, 2) | {"quantization": "fp8"}), ("assistant", keywords(2))],
    ids=str,
)
@pytest.mark.slow
def test_drafts_under_sharding_and_quantization(name, options, tmp_path):
    given, prompts = DRAFTS[name](tmp_path).keywords, random_prompts([3, 9, 14, 6, 21])
    folder, settings = given.pop("model_path"), {"max_new_tokens": 20, "seed": 5, "temperature": 3}
    extras = {"return_routed_experts": name.startswith("nextn")}
    with cpu_engine(folder, **FEW_BUCKETS, **options) as engine:
        plain = engine.generate(None, settings, prompts, **extras)
    with cpu_engine(folder, **FEW_BUCKETS, **options, **given) as engine:
        results = engine.generate(None, settings, prompts, **extras)
    for got, want in zip(results, plain, strict=True):
        assert got["output_ids"] == want["output_ids"]
        np.testing.assert_array_equal(got["meta_info"].get("routed_experts"), want["meta_info"].get("routed_experts"))
    # The draft's weights are unrelated to the target's. It is right this often only because it shares the noise.
    assert np.mean([result["meta_info"]["spec_accept_length"] for result in results]) > 1.5


@pytest.mark.parametrize("family", ["gemma", "phi3"])
@pytest.mark.slow
def test_ngram_with_windows(family, tmp_path):
    model = save_gemma_text(tmp_path) if family == "gemma" else save_phi3(tmp_path, sliding_window=12)
    prompts = [prompt * 3 for prompt in random_prompts([3, 7, 4])]
    with cpu_engine(tmp_path, **FEW_BUCKETS, **NGRAM, speculative_num_steps=5) as engine:
        for prompt, result in zip(prompts, engine.generate(None, greedy(40), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(model, prompt, result)
            assert result["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eagle3", "nextn-hunyuan", "dflash", "assistant"])
def test_rounds_on_the_tuned_kernels(name, tmp_path):
    pair, settings = DRAFTS[name](tmp_path), {"max_new_tokens": 20, "seed": 5, "temperature": 3}
    options = pair.keywords | {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 256}
    with jaxserve.Engine(**options, kernel_backend="tuned") as engine:
        assert_follows_oracle(pair.target, PROMPT, engine.generate(None, greedy(20), PROMPT, return_logprob=True))
        got = engine.generate(None, settings, PROMPT)
    with jaxserve.Engine(**options, device="cpu") as engine:
        want = engine.generate(None, settings, PROMPT)
    assert got["output_ids"] == want["output_ids"]
    assert got["meta_info"]["spec_accept_length"] == want["meta_info"]["spec_accept_length"] > 1


@pytest.mark.parametrize("options", [{}, NGRAM], ids=["plain", "drafts"])
@pytest.mark.every_bucket
@pytest.mark.quick_for(options=[{}])
def test_a_steady_decode_step_takes_no_new_memory(options, tiny, monkeypatch):
    """On a GPU, anything new would move the scratch memory, and XLA would then update all of a CUDA graph."""
    steps, run, dispatch = [], jax.stages.Compiled.__call__, Runner.dispatch

    def watched(program, *arguments):
        given = jax.tree.leaves(arguments)
        uploads = [leaf for leaf in given if isinstance(leaf, np.ndarray)]
        results = run(program, *arguments)
        lent = [leaf for leaf, info in zip(given, jax.tree.leaves(program.args_info), strict=True) if info.donated]
        needed, spare = (Counter((a.shape, a.dtype) for a in arrays) for arrays in (jax.tree.leaves(results), lent))
        steps[-1] += [*uploads, *(needed - spare)]
        return results

    def zeros(types, make=buffers.zeros_from_host):
        steps[-1] += jax.tree.leaves(types)
        return make(types)

    monkeypatch.setattr(Runner, "dispatch", lambda *arguments: steps.append([]) or dispatch(*arguments))
    monkeypatch.setattr(jax.stages.Compiled, "__call__", watched)
    monkeypatch.setattr(buffers, "zeros_from_host", zeros)
    with cpu_engine(tiny[0], **options, page_size=64, max_total_tokens=128, max_running_requests=4) as engine:
        engine.generate(None, {"max_new_tokens": 50, "seed": 0}, [5, 6, 7])
    assert all(steps[:2]) and steps[4:10] == [[]] * 6


@pytest.mark.slow
@pytest.mark.every_bucket
@pytest.mark.chooses_depth
def test_warmup_covers_the_rounds(tiny, compilations, monkeypatch):
    monkeypatch.setattr(NGramDrafter, "copies", False)
    with cpu_engine(tiny[0], **FEW_BUCKETS, **NGRAM, speculative_num_draft_tokens=3) as engine:
        engine.warmup()
        compilations.clear()
        results = engine.generate(None, SETTINGS, random_prompts(range(1, 30, 5)), return_logprob=True)
        assert not compilations and 1 <= max(result["meta_info"]["spec_accept_length"] for result in results) <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_num_steps": 2}, "speculative_num_steps has no use with speculative_algorithm=None"),
        ({"speculative_algorithm": "MEDUSA"}, "one of NEXTN, EAGLE, EAGLE3, DFLASH, NGRAM"),
        (NGRAM | {"speculative_draft_model_path": "x"}, "speculative_draft_model_path has no use"),
        (NGRAM | {"speculative_eagle_topk": 4}, "speculative_eagle_topk is 4.*chains"),
        (NGRAM | {"speculative_num_steps": 3, "speculative_num_draft_tokens": 8}, "must be 4.*chains"),
        (NGRAM | {"speculative_num_steps": 0}, "speculative_num_steps is 0"),
        ({"speculative_algorithm": "nextn"}, "has no NextN layer"),
        ({"speculative_algorithm": "EAGLE3"}, "needs speculative_draft_model_path"),
    ],
    ids=str,
)
def test_refusals(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        cpu_engine(tiny[0], **options)
