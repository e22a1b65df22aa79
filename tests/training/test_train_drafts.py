"""Training a draft, saving it and serving it."""

import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
import torch

import jaxserve
from tests.fixtures import cpu_engine, greedy, oracle_logprobs, random_prompts
from tests.models.drafts import DRAFTS, NEXTN, PROMPT, STORED, llama_target, nextn_pair
from tests.models.variants import replace_weights

ONE_SHAPE = {"max_running_requests": 1, "max_total_tokens": 64, "context_length": 32}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    llama_target().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return jaxserve.load_model(folder)


def on_states(draft, target, batch):
    return jaxserve.draft_loss(draft, target, batch[0], hidden_states=batch[1], steps=2)


@pytest.mark.parametrize(("name", "algorithm"), [("eagle3", "EAGLE3"), ("nextn-deepseek", "NEXTN")])
@pytest.mark.slow
def test_a_trained_draft_is_accepted_more(name, algorithm, tmp_path):
    folder, prompts = DRAFTS[name](tmp_path / "model").keywords["model_path"], random_prompts([2] * 4)
    target = jaxserve.load_model(folder)
    options = {"draft_vocab": range(5, 150)} if algorithm == "EAGLE3" else {}
    draft = jaxserve.init_draft(target, algorithm, **options)
    jaxserve.save_draft(draft, target, path := tmp_path / "new")
    with cpu_engine(folder, speculative_algorithm=algorithm, speculative_draft_model_path=path, **ONE_SHAPE) as engine:

        def run():
            results = engine.generate(None, greedy(16), prompts)
            return results, np.mean([result["meta_info"]["spec_accept_length"] for result in results])

        results, before = run()
        ids = np.array([prompt + result["output_ids"][:-1] for prompt, result in zip(prompts, results, strict=True)])
        states = jax.jit(lambda target: jaxserve.forward(target, ids, return_hidden_states=True).hidden_states)(target)
        trained, losses = jaxserve.train(on_states, draft, optax.adam(5e-3), [(ids, states)] * 60, frozen=target)
        with pytest.raises(ValueError, match="overwrite=True"):
            jaxserve.save_draft(trained, target, path)
        jaxserve.save_draft(trained, target, path, overwrite=True)
        engine.update_weights_from_disk(path, draft=True)
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(engine.draft_model), jax.tree.leaves(trained))
        again, after = run()
    assert [result["output_ids"] for result in again] == [result["output_ids"] for result in results]
    assert losses[-1] < losses[0] / 4 and after > before + 0.5, (before, after)


@pytest.mark.parametrize(("name", "fc_norm"), [("eagle3", False), ("eagle3-narrow", True)])
def test_eagle3_is_saved_with_the_oracles_names(llama, name, fc_norm, tmp_path):
    stored = np.load(STORED / f"{name}.npz")
    shapes, ids = json.loads(str(stored["shapes"])), stored["target_ids"]
    jaxserve.save_draft(jaxserve.init_draft(llama, "EAGLE3", draft_vocab=ids, fc_norm=fc_norm), llama, tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert saved.keys() == shapes.keys() - {"embed_tokens.weight"}
    assert fc_norm or all(list(saved[key].shape) == shapes[key] for key in saved if ".mlp." not in key)
    assert (saved["d2t"].dtype, saved["t2d"].dtype) == (np.int64, bool)
    assert (saved["d2t"] + np.arange(len(ids))).tolist() == np.flatnonzero(saved["t2d"]).tolist() == ids.tolist()


@pytest.mark.parametrize("name", ["nextn-deepseek", "nextn-hunyuan"])
@pytest.mark.quick_for(name=["nextn-hunyuan"])
def test_a_saved_nextn_has_the_same_loss_in_transformers(name, tmp_path):
    DRAFTS[name](folder := tmp_path / "model")
    target = jaxserve.load_model(folder)
    jaxserve.save_draft(draft := jaxserve.init_draft(target, "NEXTN"), target, tmp_path / "draft")
    saved = safetensors.numpy.load_file(tmp_path / "draft" / "model.safetensors")
    saved = {key.replace("model.layers.0.", NEXTN): value for key, value in saved.items()}
    whole = safetensors.numpy.load_file(folder / "model.safetensors")
    assert saved.keys() == {key for key in whole if key.startswith(NEXTN)}
    replace_weights(folder, {key: torch.tensor(value) for key, value in (whole | saved).items()})
    pair, text = nextn_pair(folder), PROMPT[:8]
    wanted = oracle_logprobs(pair.target, text)[5:]
    guessed = torch.tensor(np.concatenate([pair.oracle_logits(text[:end], []) for end in (6, 7, 8)])).log_softmax(-1)
    ids, present, counted = np.array([[[9, 9, *text, 9]], [[0, 0, *[1] * 8, 0]], [[0] * 7 + [1] * 4]])
    loss = jax.jit(lambda *pair: jaxserve.draft_loss(*pair, ids, present, loss_mask=counted, steps=1))(draft, target)
    np.testing.assert_allclose(loss, (np.exp(wanted) * (wanted - guessed.numpy())).sum(-1).mean(), atol=1e-4)


def test_bad_input_is_refused(llama):
    for algorithm, options, message in (
        ("NEXTN", {}, "target is a Llama"),
        ("EAGLE3", {"draft_vocab": 100}, "list of token ids"),
        ("EAGLE3", {"draft_vocab": [160]}, "from 0 to 159"),
        ("EAGLE3", {"captures": [1, 2, 8]}, "from 1 to 7"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxserve.init_draft(llama, algorithm, **options)
    draft = jaxserve.init_draft(llama, "EAGLE3", captures=[1, 3, 7])
    for options, message in (
        ({"steps": 0}, "steps is 0"),
        ({"loss_mask": [1, 1]}, "loss_mask has shape"),
        ({"hidden_states": {1: np.ones((1, 2, 64))}}, "lacks state 3"),
        ({"hidden_states": {1: np.ones((2, 64))}}, r"must be \(1, 2, 64\)"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxserve.draft_loss(draft, llama, [[1, 2]], **options)
    with pytest.raises(ValueError, match="draft is a Llama"):
        jaxserve.draft_loss(llama, draft, [[1, 2]])
