"""The training loop: fine-tuning, resuming, and reinforcement learning beside an engine."""

import asyncio
import copy
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
from flax import nnx

import jaxserve
from jaxserve.models.layers.params import NonTrainable
from tests.fixtures import cpu_engine, edit_json, oracle_logits, random_prompts

STORED = Path(__file__).parent / "stored" / "state-v1"
"""What `fit(BATCHES[:3], checkpoint_dir=...)` wrote in format 1. Never write it again."""
ADAM = optax.adam(0.03)
BATCHES = [np.array([1.0, step, -2.0], np.float32) for step in range(7)]


class Line(nnx.Module):
    def __init__(self, size=3):
        self.weight, self.offset = nnx.Param(jnp.ones(size)), NonTrainable(jnp.ones(()))


def squared(line, goal, x):
    return (line.weight[...] @ x + line.offset[...] - goal) ** 2


def fit(batches, line=None, optimizer=ADAM, loss=squared, frozen=9.0, **options):
    return jaxserve.train(loss, line or Line(), optimizer, batches, frozen=frozen, **options)


def test_the_loop_is_optaxs_and_leaves_buffers_and_its_input_alone():
    weight, moments, wanted = jnp.ones(3), ADAM.init(jnp.ones(3)), []
    for x in BATCHES:
        value, gradient = jax.value_and_grad(lambda weight, x: (weight @ x - 8) ** 2)(weight, x)
        update, moments = ADAM.update(gradient, moments)
        weight, wanted = weight + update, [*wanted, value]
    trained, losses = fit(iter(BATCHES), line := Line())
    np.testing.assert_allclose(losses, wanted, rtol=1e-5)
    np.testing.assert_allclose(trained.weight[...], weight, rtol=1e-5)
    assert trained.offset[...] == 1 and line.weight[...].tolist() == [1, 1, 1]


def test_calls_with_one_memory_equal_one_call_and_a_failure_leaves_it():
    memory = {}
    line, first = fit(BATCHES[:3], memory=memory)
    with pytest.raises(jaxserve.JaxserveError, match="The loss is nan"):
        fit([BATCHES[0], BATCHES[0] * np.nan], line, memory=memory)
    assert first + fit(BATCHES[3:], line, memory=memory)[1] == fit(BATCHES)[1] != first + fit(BATCHES[3:], line)[1]
    with pytest.raises(jaxserve.InvalidArgumentError, match="another optimizer"):
        fit(BATCHES, optimizer=optax.sgd(0.1), memory=memory)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def interrupted():
        yield from BATCHES[:5]
        raise KeyboardInterrupt

    async def in_a_notebook(batches):
        return fit(batches, checkpoint_dir=tmp_path, save_every=2)

    with pytest.raises(KeyboardInterrupt):
        fit(interrupted(), checkpoint_dir=tmp_path, save_every=2)
    whole, wanted = fit(BATCHES)
    for done in (4, 7):  # A batch that is done cannot be run again.
        resumed, losses = asyncio.run(in_a_notebook([None] * done + BATCHES[done:]))
        assert losses == wanted and resumed.weight[...].tolist() == whole.weight[...].tolist()
    with pytest.raises(ValueError, match="already at step 7"):
        fit(BATCHES[:2], checkpoint_dir=tmp_path)


def test_format_1_resumes_and_other_states_are_refused(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "good")
    np.testing.assert_allclose(fit([None] * 3 + BATCHES[3:], checkpoint_dir=folder)[1], fit(BATCHES)[1], rtol=1e-5)
    folder = shutil.copytree(STORED, tmp_path / "bad")
    with pytest.raises(jaxserve.CheckpointError, match=r"float32\[3\] where this one has float32\[4\]"):
        fit(BATCHES, Line(4), checkpoint_dir=folder)
    with pytest.raises(jaxserve.CheckpointError, match="another optimizer"):
        fit(BATCHES, optimizer=optax.sgd(0.1), checkpoint_dir=folder)
    shutil.rmtree(folder / "3" / "state")
    with pytest.raises(jaxserve.CheckpointError, match="cannot be read"):
        fit(BATCHES, checkpoint_dir=folder)
    edit_json(folder / "3" / "run" / "metadata", format_version=3)
    with pytest.raises(jaxserve.CheckpointError, match="format version 3"):
        fit(BATCHES, checkpoint_dir=folder)


def test_a_state_from_another_run_is_refused(tmp_path):
    def schedule(boundary):
        return optax.adam(optax.piecewise_constant_schedule(0.03, {boundary: 0.5}))

    def renamed(line, goal, x):
        return squared(line, goal, x)

    def held(line, goal, x):
        """The same values as `squared`, with another gradient."""
        return (line.weight[...] @ x + jax.lax.stop_gradient(line.offset[...]) - goal) ** 2

    fit(BATCHES[:6], optimizer=schedule(4), checkpoint_dir=tmp_path)
    moved = Line()
    moved.weight[2] += 1e-6
    for changes, message in (
        ({"batches": [*BATCHES[:5], BATCHES[5] + np.float32([0, 0, 1e-6])]}, r"other batches \(batch 6 is"),
        ({"batches": BATCHES[::-1]}, r"other batches \(batch 1 is"),
        ({"optimizer": optax.adam(optax.piecewise_constant_schedule(0.01, {4: 0.5}))}, r"has 0\.03 where .* 0\.01"),
        ({"optimizer": schedule(5)}, "learning rate"),
        ({"optimizer": optax.chain(optax.clip_by_global_norm(1.0), schedule(4))}, "another optimizer"),
        ({"line": moved, "frozen": 8.0}, "other values of params at its start and another model"),
        ({"loss": held}, "another loss function"),
        ({"loss": lambda *inputs: 2 * squared(*inputs), "batches": [None] * 6 + BATCHES[6:]}, "another loss function"),
    ):
        with pytest.raises(jaxserve.CheckpointError, match=message):
            fit(**{"batches": BATCHES, "optimizer": schedule(4)} | changes, checkpoint_dir=tmp_path)
    resumed = fit(map(jnp.asarray, BATCHES), optimizer=schedule(4), loss=renamed, checkpoint_dir=tmp_path)
    assert resumed[1] == fit(BATCHES, optimizer=schedule(4))[1]


@pytest.mark.parametrize("written_by", ["format 1", "other libraries"])
def test_an_older_state_is_checked_by_its_first_losses_and_written_anew(tmp_path, written_by):
    if written_by == "format 1":
        shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    else:
        fit(BATCHES[:3], checkpoint_dir=tmp_path)
        identity = json.loads((file := tmp_path / "3" / "run" / "metadata").read_text())["identity"]
        edit_json(file, identity=identity | {"libraries": "jax 0.1", "loss": "0", "optimizer": "0"})
    for changes, message in (
        ({"optimizer": optax.adam(0.0301)}, "another learning rate"),
        ({"loss": lambda *inputs: 2 * squared(*inputs)}, "another loss.*step 1 was 81, and this one's is 162"),
    ):
        with pytest.raises(jaxserve.CheckpointError, match=message):
            fit(BATCHES, checkpoint_dir=tmp_path, **changes)
    np.testing.assert_allclose(fit(BATCHES, checkpoint_dir=tmp_path)[1], fit(BATCHES)[1], rtol=1e-5)
    assert json.loads((tmp_path / "7" / "run" / "metadata").read_text())["format_version"] == 2
    with pytest.raises(jaxserve.CheckpointError, match="batch 3 is"):
        fit([*BATCHES[:2], *BATCHES], checkpoint_dir=tmp_path)


def test_parameters_that_are_not_finite_do_not_replace_the_saved_ones(tmp_path):
    def distance(line, _, x):
        return jnp.sqrt(((line.weight[...] * x) ** 2).sum())

    with pytest.raises(jaxserve.JaxserveError, match="Step 2 made the parameters NaN"):
        fit([BATCHES[1], 0 * BATCHES[1]], loss=distance, checkpoint_dir=tmp_path, save_every=1)
    assert fit(BATCHES[1:], loss=distance, checkpoint_dir=tmp_path)[1] == fit(BATCHES[1:], loss=distance)[1]


def test_bad_input_is_refused():
    for batches, options, message in (
        ([], {}, "gave 0 batches"),
        ({"x": BATCHES[0]}, {}, "batches is a dict"),
        (BATCHES, {"save_every": 2}, "needs checkpoint_dir"),
        (BATCHES, {"optimizer": optax.adam}, "one of optax's"),
        ([BATCHES[0], BATCHES[1] * np.nan], {}, "nan at step 2"),
    ):
        with pytest.raises(jaxserve.JaxserveError, match=message):
            fit(batches, **options)


@pytest.mark.slow
def test_a_fine_tuned_adapter_gives_our_logits_in_peft(tiny, tmp_path):
    model, ids, traces = jaxserve.load_model(tiny[0]), np.array(random_prompts([12, 12])), []

    def loss(adapter, model, ids):
        traces.append(isinstance(model.embed.weight[...], jax.core.Tracer))
        return -jaxserve.token_logprobs(model, ids, lora=adapter).mean()

    adapter, losses = jaxserve.train(loss, jaxserve.init_lora(model, 4), ADAM, [ids] * 20, frozen=model)
    assert losses[-1] < losses[0] / 2 and traces == [True]
    jaxserve.save_lora(adapter, tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(tiny[1]), tmp_path)
    ours = jax.jit(lambda model, adapter: jaxserve.forward(model, ids[:1], lora=adapter))(model, adapter)
    np.testing.assert_allclose(ours[0], oracle_logits(theirs, ids[0].tolist()), atol=1e-4)


@pytest.mark.slow
def test_a_grpo_loop_raises_its_reward(tiny):
    """The reward is the share of tokens from the first quarter of the vocabulary."""
    [prompt], rewards = random_prompts([2]), []

    def loss(adapter, model, batch):
        ids, advantages = batch
        return -(advantages[:, None] * jaxserve.token_logprobs(model, ids, lora=adapter)[:, len(prompt) - 1 :]).mean()

    with cpu_engine(tiny[0], max_running_requests=32, max_total_tokens=1024, context_length=16) as engine:
        adapter, optimizer = jaxserve.init_lora(engine.model, 4, ["down_proj"]), optax.sgd(5.0)
        for step in range(15):
            engine.load_lora_adapter_from_tensors("policy", adapter)
            settings = {"n": 32, "max_new_tokens": 4, "temperature": 1, "seed": 100 * step}
            ids = np.array(
                [prompt + out["output_ids"] for out in engine.generate(None, settings, prompt, lora_path="policy")]
            )
            rewards.append(reward := (ids[:, len(prompt) :] < 40).mean(1))
            batch = ids, (reward - reward.mean()) / (reward.std() + 1e-6)
            adapter, _ = jaxserve.train(loss, adapter, optimizer, [batch], frozen=engine.model)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.25, np.mean(rewards, 1)
