"""The features, the pairs of them that are refused, and sets of features that cover all other pairs."""

import itertools
import random

FAMILIES = ["Llama", "DeepSeek", "Hunyuan", "Gemma 3", "Phi-3", "InternLM2"]
WEIGHTS = ["Floats", "8 bits", "4 bits", "GGUF"]
DEVICES = ["One device", "tp_size", "ep_size", "dp_size", "nnodes"]
DRAFTS = ["No draft", "NGRAM", "NEXTN", "EAGLE", "EAGLE3", "DFLASH"]
SWITCHES = [
    "FP8 cache",
    "Adapters",
    "Grammars",
    "Images",
    "Steering",
    "Hidden states",
    "input_embeds",
    "Weight updates",
    "Replicas",
    "hicache_size",
    "Ragged exchange",
]
KINDS = {"Family": FAMILIES, "Weights": WEIGHTS, "Devices": DEVICES, "Draft": DRAFTS, "Any number of": SWITCHES}
"""An engine has one feature of each kind but the last."""

_DENSE = ["Llama", "Gemma 3", "Phi-3", "InternLM2"]
_NOT_LLAMA = [family for family in FAMILIES if family != "Llama"]
REFUSALS = [  # A feature, those that it cannot be had with, and what refuses.
    ("NEXTN", _DENSE, "Engine"),
    ("EAGLE", _NOT_LLAMA, "Engine"),
    ("ep_size", _DENSE, "Engine"),
    ("GGUF", ["Hunyuan", "InternLM2"], "Engine"),
    ("Replicas", ["nnodes"], "Engine"),
    ("hicache_size", ["dp_size", "nnodes"], "Engine"),
    ("Ragged exchange", _DENSE, "Engine"),
    ("Images", [*(family for family in FAMILIES if family != "Gemma 3"), "GGUF"], "The call"),
]
REFUSED = {(feature, other): by for feature, others, by in REFUSALS for other in others}

_LATER_DENSE = ["Qwen2", "Qwen3", "Qwen3.5", "Mistral", "Ministral", "Ministral 3", "Granite"]
_LATER_DENSE += ["Qwen3-VL", "SmolVLM"]
_LATER_MIXTURES = ["Qwen3 MoE", "Qwen3.5 MoE", "Qwen3-Next", "Mixtral", "MiniMax M2", "Granite MoE", "gpt-oss"]
_LATER_MIXTURES += ["GLM-4 MoE", "GLM-4 MoE Lite", "GLM-5", "DeepSeek V3.2", "Gemma 4", "Qwen3-VL MoE"]
LATER_FAMILIES = _LATER_DENSE + _LATER_MIXTURES
"""These are drawn at random, and are not planned in every pair."""
LATER_WITH_NEXTN = ["Qwen3.5", "Qwen3.5 MoE", "Qwen3-Next", "GLM-4 MoE", "GLM-4 MoE Lite", "GLM-5", "DeepSeek V3.2"]
LATER_WITH_TOWER = ["Qwen3-VL", "Qwen3-VL MoE", "Qwen3.5", "Qwen3.5 MoE", "Gemma 4", "SmolVLM"]

_NOT_DETERMINISTIC = {*WEIGHTS[1:], *DEVICES[1:], "FP8 cache", "Images", "Hooks", "Ragged exchange"}
_NO_EQUAL_BITS = {"Qwen3.5", "Qwen3.5 MoE", "Qwen3-Next", "GLM-5", "DeepSeek V3.2", "Phi-3"}
"""The mode refuses these families, but for Phi-3, whose rope here changes while it answers."""

CHEAP = [
    ("DeepSeek", "4 bits", "ep_size", "EAGLE3", "Hidden states", "hicache_size"),
    ("DeepSeek", "8 bits", "One device", "NGRAM", "FP8 cache"),
    ("DeepSeek", "Floats", "dp_size", "NEXTN", "Weight updates"),
    ("DeepSeek", "Floats", "nnodes", "NEXTN"),
    ("DeepSeek", "GGUF", "ep_size", "DFLASH", "Grammars", "Weight updates", "Ragged exchange"),
    ("DeepSeek", "GGUF", "ep_size", "No draft", "Steering", "Adapters", "input_embeds"),
    ("DeepSeek", "GGUF", "tp_size", "NEXTN", "Adapters", "Replicas"),
    ("Gemma 3", "4 bits", "nnodes", "No draft", "Grammars", "Images"),
    ("Gemma 3", "8 bits", "tp_size", "EAGLE3", "FP8 cache", "Images", "Replicas"),
    ("Gemma 3", "Floats", "One device", "DFLASH", "Images", "Steering", "Weight updates", "hicache_size"),
    ("Gemma 3", "Floats", "dp_size", "NGRAM", "Adapters", "Images", "Hidden states", "input_embeds"),
    ("Gemma 3", "GGUF", "tp_size", "NGRAM"),
    ("Hunyuan", "4 bits", "One device", "NEXTN", "Hidden states", "input_embeds", "hicache_size", "Ragged exchange"),
    ("Hunyuan", "8 bits", "ep_size", "NEXTN", "FP8 cache", "Grammars", "Steering", "Ragged exchange"),
    ("Hunyuan", "Floats", "dp_size", "EAGLE3", "Ragged exchange"),
    ("Hunyuan", "Floats", "ep_size", "NGRAM", "Weight updates", "Replicas", "Ragged exchange"),
    ("Hunyuan", "Floats", "nnodes", "DFLASH", "Ragged exchange"),
    ("Hunyuan", "Floats", "tp_size", "No draft", "Adapters", "Weight updates", "Ragged exchange"),
    ("InternLM2", "4 bits", "dp_size", "NGRAM", "Grammars", "Steering", "Hidden states"),
    ("InternLM2", "8 bits", "tp_size", "DFLASH", "FP8 cache", "Adapters", "Hidden states", "hicache_size"),
    ("InternLM2", "Floats", "One device", "No draft", "Hidden states", "Replicas"),
    ("InternLM2", "Floats", "nnodes", "EAGLE3", "Adapters", "Steering", "input_embeds", "Weight updates"),
    ("Llama", "4 bits", "dp_size", "EAGLE", "FP8 cache", "Adapters", "Hidden states", "Weight updates"),
    ("Llama", "8 bits", "nnodes", "EAGLE", "FP8 cache"),
    ("Llama", "Floats", "dp_size", "DFLASH", "input_embeds"),
    ("Llama", "Floats", "tp_size", "EAGLE", "Grammars", "Steering", "input_embeds", "Replicas"),
    ("Llama", "Floats", "tp_size", "NGRAM", "FP8 cache", "Grammars", "hicache_size"),
    ("Llama", "Floats", "tp_size", "No draft", "hicache_size"),
    ("Llama", "GGUF", "One device", "EAGLE", "hicache_size"),
    ("Llama", "GGUF", "dp_size", "EAGLE3", "FP8 cache"),
    ("Phi-3", "4 bits", "tp_size", "DFLASH", "Replicas", "hicache_size"),
    ("Phi-3", "8 bits", "dp_size", "No draft", "FP8 cache", "Steering", "input_embeds", "Weight updates"),
    ("Phi-3", "Floats", "One device", "EAGLE3", "Adapters", "Grammars"),
    ("Phi-3", "GGUF", "nnodes", "NGRAM", "Hidden states"),
]
"""From a search for engines that cover the pairs with little to compile. `covering` adds any pairs that they lack."""

NEW_BLOCKS = [
    ("gpt-oss", "8 bits", "ep_size", "NGRAM", "FP8 cache", "Adapters"),
    ("Gemma 4", "Floats", "dp_size", "NGRAM", "FP8 cache", "Adapters", "Hidden states"),
    ("GLM-5", "8 bits", "dp_size", "NEXTN", "Adapters"),
    ("Qwen3.5 MoE", "8 bits", "ep_size", "NEXTN", "Adapters", "Grammars", "Weight updates"),
]
"""Later families with the features that their sinks, borrowed caches and states meet."""


def pairs_of(features):
    return set(map(frozenset, itertools.combinations(features, 2)))


def allowed(features):
    """`dp_size` counts either groups or replicas, so no engine can ask for both."""
    return not any(first in features and second in features for first, second in (*REFUSED, ("Replicas", "dp_size")))


def _bases(devices):
    return list(filter(allowed, itertools.product(FAMILIES, WEIGHTS, devices, DRAFTS)))


def possible_pairs(devices=DEVICES):
    extended = ((*base, *two) for base in _bases(devices) for two in itertools.combinations(SWITCHES, 2))
    return set().union(*map(pairs_of, filter(allowed, extended)))


def covering(devices=DEVICES, switches=SWITCHES, start=()):
    """Greedy. A switch is on only where it adds a pair, and few are, since each doubles the programs to compile."""
    bases, cases = _bases(devices), list(start)
    missing = {pair for pair in possible_pairs(devices) if pair & {*SWITCHES} <= {*switches}}
    missing = missing.difference(*map(pairs_of, start))

    def gain(features):
        return len(pairs_of(features) & missing)

    def with_switches(features):
        for _ in range(3):
            options = [(*features, switch) for switch in SWITCHES if switch not in features]
            best = max(filter(allowed, options), key=gain)
            if gain(best) > gain(features):
                features = best
        return features

    while missing:
        ranked = sorted(bases, key=lambda base: (-gain(base), -gain((*base, *SWITCHES))))
        left = set(min(map(sorted, missing)))
        holding = ((*base, *sorted(left - set(base))) for base in ranked if left <= {*base, *SWITCHES})
        forced = next(filter(allowed, holding))
        cases.append(max(map(with_switches, [*ranked[:12], forced]), key=gain))
        missing -= pairs_of(cases[-1])
    return cases


def on_one_gpu():
    """Every pair that one device allows, and the later families that have kernels of their own."""
    later = [(family, weights, "One device", *rest) for family, weights, _, *rest in NEW_BLOCKS]
    later += [("Qwen3-VL", "Floats", "One device", "No draft", "Images", "Hooks")]
    return covering(["One device"], {*SWITCHES} - {"Replicas"}) + later


def drawn(seed):
    """The seeds take the families in turn. A later one has the features of a planned one that is like it."""
    chance, family = random.Random(seed), (every := FAMILIES + LATER_FAMILIES)[seed % len(every)]
    like = family if family in FAMILIES else "InternLM2" if family in _LATER_DENSE else "Hunyuan"
    deterministic = family not in _NO_EQUAL_BITS and chance.random() < 0.25
    barred = _NOT_DETERMINISTIC if deterministic else set()
    barred = barred | {"input_embeds"} if family == "Gemma 4" else barred  # Each of its layers reads the ids.
    features = chance.choice([base for base in _bases(DEVICES) if base[0] == like and barred.isdisjoint(base)])
    if family != like and "nnodes" in features and "Floats" not in features:
        barred = barred | {"Weight updates"}  # There they load dummy weights, which are packed where these are not.
    for switch in chance.sample(SWITCHES, chance.randint(1, 5)):
        features += (switch,) * (allowed((*features, switch)) and switch not in barred)
    if deterministic:
        features += ("Deterministic",)
    else:
        features += ("Images",) * (family in LATER_WITH_TOWER and chance.random() < 0.8)
        features += ("Hooks",) * ("nnodes" not in features and chance.random() < 0.4)
    lacking = {"NEXTN": "NGRAM"} if family != like and family not in LATER_WITH_NEXTN else {}
    return (family, *(lacking.get(feature, feature) for feature in features[1:]))


def smallest_with(pair):
    """The plainest features that hold a refused pair."""
    plain = [next((f for f in pair if f in kind), kind[0]) for kind in (FAMILIES, WEIGHTS, DEVICES, DRAFTS)]
    if pair[0] == "Images" and pair[1] not in FAMILIES:
        plain[0] = "Gemma 3"
    return (*plain, *(feature for feature in pair if feature in SWITCHES))
