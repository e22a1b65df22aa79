"""Random calls, and what `forward` says that their results should be."""

from functools import partial

import jax
import numpy as np

import jaxserve
from tests.combinations.checkpoints import CHARACTERS, END_TOKEN
from tests.combinations.traffic import Call
from tests.fixtures import ALL_LOGPROBS, TINY
from tests.models.gemma import picture

REGEX, REGEX_PLACES = "[a-m]{9}-[0-9]{6}", ["abcdefghijklm"] * 9 + ["-"] + ["0123456789"] * 6
_WATCHED = list(range(TINY["vocab_size"]))
_PICTURES = [picture(0, 21, 13), picture(1, 21, 13), picture(0, 9, 22)]


def _scaled(gains, value):
    return value * gains[: value.shape[-1]]


HOOKS = {
    name: dict.fromkeys(["layers.0.attention", "layers.1.mlp", "logits"], partial(_scaled, gains))
    for name, gains in zip("ab", np.random.default_rng(0).uniform(0.5, 1.5, (2, 160)).astype(np.float32), strict=True)
}


def draw_calls(switches, setup, chance, count=12):
    """Stems, steering, hooks and images are few, so that only the cache's keys keep prompts apart."""
    random = np.random.default_rng(chance.getrandbits(32))
    stems, vectors = random.integers(0, END_TOKEN, (2, 18)).tolist(), random.normal(0, 0.3, (2, 64))

    def draw(aborted=False):
        def wants(switch):
            return switch in switches and chance.random() < 0.55

        ids = (
            chance.choice(stems)[: chance.randint(1, 18)] + random.integers(0, END_TOKEN, chance.randint(0, 4)).tolist()
        )
        params = {"max_new_tokens": chance.randint(18, 28), "ignore_eos": True, "seed": chance.getrandbits(64)}
        params |= chance.choice([{"temperature": 0}, {"temperature": 0.8, "top_k": 7}, {"temperature": 3, "n": 2}])
        params |= chance.choice([{}, {"frequency_penalty": 1.5, "logit_bias": {70: 2.0}}])
        call = {"sampling_params": params, "priority": chance.randint(0, 1), "return_logprob": True}
        if wants("Grammars"):
            params |= {"regex": REGEX, "ignore_eos": False}
        if wants("Adapters"):
            call["lora_path"] = chance.choice(list(setup.adapters))
        if wants("Steering"):
            call |= {"steering": {1: chance.choice(vectors)}, "steering_positions": slice(chance.choice([0, 3]), None)}
        if wants("Hidden states"):
            call["return_hidden_states"] = [1, 2]
        if wants("Hooks"):
            call |= {"hooks": chance.choice(list(HOOKS))} | chance.choice([{}, {}, {"capture": ["layers.1.mlp"]}])
        if wants("Images"):
            call["image_data"] = chance.choice(_PICTURES)
            ids[2:2] = setup.place_image(call["image_data"])[0]
        elif wants("input_embeds"):
            return Call(call | {"input_embeds": random.normal(size=(len(ids), 64)).astype(np.float32)}, aborted)
        return Call(call | {"input_ids": ids} | chance.choice([{}, {}, ALL_LOGPROBS]), aborted)

    calls = [draw(aborted=number in (3, 6, 9)) for number in range(count)]
    # So hot that the noise decides, and an untrained draft agrees. The rest is an earlier call's, for a cache hit.
    earlier = next(call.arguments for call in reversed(calls) if "input_ids" in call.arguments)
    hot = {"max_new_tokens": 24, "ignore_eos": True, "seed": 1, "temperature": 20}
    return [*calls, Call(earlier | {"sampling_params": hot}, False)]


def _edits(setup, arguments):
    edits = {name: arguments.get(name) for name in ("steering", "steering_positions")}
    return edits | {"lora": setup.adapters.get(arguments.get("lora_path")), "hooks": HOOKS.get(arguments.get("hooks"))}


def trained_logprobs(setup, model, arguments, output_ids):
    """What the deterministic mode promises to the bit."""
    ids, room = [*arguments["input_ids"], *output_ids], setup.options["max_total_tokens"]
    inputs = {"input_ids": np.pad(ids, (0, room - len(ids)))[None], "attention_mask": np.arange(room)[None] < len(ids)}
    return jaxserve.token_logprobs(model, **inputs, **_edits(setup, arguments), deterministic=True)[0, : len(ids) - 1]


def expected(setup, arguments, output_ids):
    """Logits, and hidden states and captures by key, for every token that went through the model."""
    room, sites = setup.options["max_total_tokens"], arguments.get("capture", [])
    model, prompt_length = setup.model, len(arguments.get("input_ids", arguments.get("input_embeds")))
    ids = [*arguments.get("input_ids", [0] * prompt_length), *output_ids[:-1]]
    inputs = {"input_ids": np.pad(ids, (0, room - len(ids)))[None]}
    if "input_embeds" in arguments:
        inputs = {"input_embeds": model.embed(inputs["input_ids"]).at[0, :prompt_length].set(arguments["input_embeds"])}
    if "image_data" in arguments:
        inputs |= setup.place_image(arguments["image_data"])[1]
    inputs |= _edits(setup, arguments) | {"capture": sites, "return_hidden_states": True}

    def up_to(length):
        out = jaxserve.forward(model, **inputs, attention_mask=np.arange(room)[None] < length)
        arrays = {"logits": out.logits} | dict(enumerate(out.hidden_states)) | out.captured
        return {key: np.array(array)[0, :length] for key, array in arrays.items()}

    arrays, switch = up_to(len(ids)), model.config.rope.recomputes_at
    if switch and prompt_length <= switch < len(ids):  # The tokens before it were drawn with the short rope.
        for key, early in up_to(switch).items():
            arrays[key][:switch] = early
    return arrays.pop("logits"), arrays, ids


def scores_to_draw_by(logits, params, sample, prompt_length, output_ids):
    """For each output token, the values whose largest it should be."""
    scores = logits[prompt_length - 1 :].astype(np.float64)
    for index, row in enumerate(scores):
        row -= params.get("frequency_penalty", 0) * np.bincount(output_ids[:index], minlength=len(row)) if index else 0
        for token, bias in params.get("logit_bias", {}).items():
            row[token] += bias
        if "regex" in params:
            allowed = map(CHARACTERS.index, REGEX_PLACES[index]) if index < len(REGEX_PLACES) else [END_TOKEN]
            row[np.setdiff1d(_WATCHED, list(allowed))] = -np.inf
        if params["temperature"]:
            row[row < np.sort(row)[-params.get("top_k", len(row))]] = -np.inf
            seed = np.array(divmod(params["seed"], 2**32), np.uint32)
            row[:] = row / params["temperature"] + np.asarray(_noise(seed, sample, prompt_length + index))
    return scores


@jax.jit
def _noise(seed, sample, position):
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.gumbel(jax.random.fold_in(jax.random.fold_in(key, sample), position), (len(_WATCHED),))
