"""Copies of a model behind one engine."""

import threading

import jax
import numpy as np
import pytest

import jaxserve
from jaxserve.engine.scheduling.router import Router
from jaxserve.engine.serving.updates import Updates
from tests.fixtures import ALL_LOGPROBS, CRAMPED, assert_follows_oracle, cpu_engine, greedy, random_prompts, save_llama
from tests.training.adapters import save_peft

PROMPTS = random_prompts([9, 3, 14, 5, 8, 2, 11, 6])


def on_every_replica(engine, oracle, **options):
    before = engine.get_server_info()["replica_tokens"]
    engine.flush_cache()
    prompts = random_prompts([3] * 8, seed=sum(before))
    results = engine.generate(None, greedy(3), prompts, **ALL_LOGPROBS, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert_follows_oracle(oracle, prompt, result)
    assert all(np.greater(engine.get_server_info()["replica_tokens"], before))
    return {result["meta_info"]["weight_version"] for result in results}


@pytest.mark.parametrize(("replicas", "tp_size"), [(2, 1), (2, 2), (4, 2)])
@pytest.mark.quick_for(tp_size=[1])
def test_each_gives_what_one_device_does(replicas, tp_size, tiny):
    with cpu_engine(tiny[0], dp_size=replicas, tp_size=tp_size, **CRAMPED) as engine:
        on_every_replica(engine, tiny[1])
        devices = [set(worker.runner.state.pools[0].devices()) for worker in engine._served.replicas.workers]
        assert len(set().union(*devices)) == replicas * tp_size


@pytest.mark.slow
def test_adapters_hooks_and_updates_reach_all_or_none(tiny, tmp_path, monkeypatch):
    adapted = save_peft(tmp_path / "adapter", tiny[1], ["embed_tokens", "lm_head", "q_proj"])
    other = save_llama(tmp_path / "other")
    other.lm_head.weight.data *= -1
    other.save_pretrained(tmp_path / "other")
    with cpu_engine(tiny[0], dp_size=2, **CRAMPED) as engine:
        engine.load_lora_adapter("own", tmp_path / "adapter")
        on_every_replica(engine, adapted, lora_path="own")
        engine.unload_lora_adapter("own")
        signs = -np.ones(160, np.float32)
        engine.load_hooks("negated", {"logits": lambda logits: logits * signs})
        on_every_replica(engine, other, hooks="negated")

        def last_has_no_room(self, *arguments, install=Updates._install):
            if self is engine._served.replicas.updates[-1]:
                raise MemoryError("No room.")
            install(self, *arguments)

        with monkeypatch.context() as patch, pytest.raises(jaxserve.EngineError, match="unchanged"):
            patch.setattr(Updates, "_install", last_has_no_room)
            engine.update_weights_from_disk(tmp_path / "other")
        assert on_every_replica(engine, tiny[1]) == {"default"}
        engine.release_memory_occupation(["weights", "kv_cache"])
        engine.resume_memory_occupation()
        engine.update_weights_from_disk(tmp_path / "other")
        assert on_every_replica(engine, other) == {"1"}


def test_a_stuck_one_holds_up_no_other_and_ids_and_the_queue_are_the_engines(tiny, monkeypatch):
    with cpu_engine(tiny[0], dp_size=2, max_queued_requests=3, **CRAMPED) as engine:
        first, release = engine._served.worker, threading.Event()
        first._commands.put(release.wait)
        try:
            stuck = [engine.generate(None, greedy(2), PROMPTS[0], stream=True, rid=str(n)) for n in range(2)]
            with pytest.raises(jaxserve.InvalidArgumentError, match="rid '0' belongs to a running request"):
                engine.generate(None, greedy(2), PROMPTS[1], rid="0")
            assert_follows_oracle(tiny[1], PROMPTS[1], engine.generate(None, greedy(2), PROMPTS[1], **ALL_LOGPROBS))
            stuck.append(engine.generate(None, greedy(2), PROMPTS[0], stream=True))
            with pytest.raises(jaxserve.QueueFullError):
                engine.generate(None, greedy(2), PROMPTS[1])
            engine.abort("1")
        finally:
            release.set()
        assert [list(stream)[-1]["meta_info"]["finish_reason"]["type"] for stream in stuck] == [
            "length",
            "abort",
            "length",
        ]


@pytest.mark.parametrize("system", [0, 200], ids=["no system prompt", "a long system prompt"])
@pytest.mark.parametrize("together", [1, 16, 64])
def test_conversations_return_to_their_replica_and_are_spread(system, together):
    random, router = np.random.default_rng(0), Router(4, 16, 10_000)
    chats, homes, loads = [list(range(system)) for _ in range(64)], {}, [0] * 4
    running, served, returned = [], [0] * 4, []
    for _ in range(6):
        for chat in random.permutation(64):
            chats[chat] += random.integers(0, 1000, random.integers(17, 60)).tolist()
            replica = router.choose(chats[chat], b"", loads)
            returned += [replica == homes[chat]] if chat in homes else []
            homes[chat], chats[chat] = replica, chats[chat] + random.integers(0, 1000, 40).tolist()
            loads[replica], served[replica], running = loads[replica] + 1, served[replica] + 1, [*running, replica]
            if len(running) == together:
                loads[running.pop(random.integers(together))] -= 1
    assert np.mean(returned) >= 0.9 and max(served) <= 1.3 * np.mean(served)


def test_a_popular_prompt_does_not_pile_up_on_one():
    router, loads = Router(4, 16, 100), [0] * 4
    for _ in range(200):
        loads[router.choose(list(range(100)), b"", loads)] += 1
    assert max(loads) <= 1.3 * 50


@pytest.mark.slow
def test_64_conversations_over_four_replicas(tiny):
    random, chats, hits = np.random.default_rng(0), [[7] * 12 for _ in range(64)], []
    with cpu_engine(tiny[0], dp_size=4, **CRAMPED | {"max_total_tokens": 4096, "chunked_prefill_size": 64}) as engine:
        for turn in range(3):
            lengths, order = list(map(len, chats)), random.permutation(64)
            chats = [chat + random.integers(0, 150, random.integers(6, 12)).tolist() for chat in chats]
            for index, result in zip(order, engine.generate(None, greedy(3), [chats[n] for n in order]), strict=True):
                hits += [result["meta_info"]["cached_tokens"] >= lengths[index] - 4] * bool(turn)
                chats[index] += result["output_ids"]
        loads = engine.get_server_info()["replica_tokens"]
    print(np.mean(hits), max(loads) / np.mean(loads))
    assert np.mean(hits) >= 0.9 and max(loads) <= 1.3 * np.mean(loads)


def test_too_many_are_refused(tiny):
    with pytest.raises(ValueError, match=f"tp_size=2 with dp_size=8 needs 16 devices .* are {len(jax.devices('cpu'))}"):
        cpu_engine(tiny[0], dp_size=8, tp_size=2)
