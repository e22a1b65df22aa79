"""Tiny targets with their drafts, and what an independent implementation says that each draft's logits are.

`DRAFTS[name](folder)` writes both checkpoints and returns a `Pair`. NextN's oracle is transformers, run on demand.
EAGLE's and EAGLE-3's were run once by `stored/eagle/make.py`, so they know only the stored text.
"""

import json
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpLayer, MtpModel
from transformers.models.hy_v3.modeling_hy_v3 import HYV3DecoderLayer, HYV3RMSNorm

from tests.fixtures import TINY, edit_json, oracle_logits, random_prompts, randomize
from tests.models import derived
from tests.models.variants import replace_weights, save_mixture

STORED = Path(__file__).parent / "stored" / "eagle"
[PROMPT] = random_prompts([24], seed=7)
NEW_TOKENS, STEPS = 24, 4


class Pair(NamedTuple):
    keywords: dict
    """For `Engine`."""
    target: transformers.PreTrainedModel
    text: list[int]
    """`PROMPT`, then the target's greedy continuation."""
    oracle_logits: Callable[[list[int], list[int]], np.ndarray]
    """From committed tokens, whose last the target has not run, and the chain so far, in the target's ids, to the
    draft's logits `[len(chain) + 1, draft vocabulary]`. Any start of `text` that holds the prompt is known, with any
    start of its `greedy_chain`."""
    target_ids: np.ndarray
    """For each of the draft's ids."""

    def greedy_chain(self, tokens, steps=STEPS - 1):
        chain = []
        for _ in range(steps):
            chain.append(int(self.target_ids[self.oracle_logits(tokens, chain)[-1].argmax()]))
        return chain


@contextmanager
def one_thread():
    """On a busy machine, PyTorch's threads spend far longer waiting for each other than these take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def continued(target):
    text = list(PROMPT)
    for _ in range(NEW_TOKENS):
        text.append(int(oracle_logits(target, text)[-1].argmax()))
    return text


@one_thread()
@torch.no_grad()
def chained_logits(target, begin, step, head, tokens, chain):
    """Runs a draft over the whole sequence once for each step, with no cache."""
    states = begin(target(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states)
    logits = []
    for length in range(len(chain) + 1):
        last = step(torch.tensor([[*tokens[1:], *chain[:length]]]), states)[:, -1:]
        logits.append(head(last)[0, 0].numpy())
        states = torch.cat((states, last), 1)
    return np.stack(logits)


def causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


NEXTN = "model.layers.2."


def save_nextn(folder, family, **changes):
    """A model of three layers, whose last becomes the NextN layer of a model of two."""
    save = partial(derived.save, family, num_hidden_layers=3) if family in derived.SETTINGS else None
    whole = save(folder) if save else save_mixture(folder, family, **changes)
    weights, width = safetensors.torch.load_file(folder / "model.safetensors"), whole.config.hidden_size
    # At the usual size, attention is so sharp that four steps magnify the oracle's own rounding past 1e-4.
    weights |= {name: w / 1.5 for name, w in weights.items() if name.startswith(f"{NEXTN}self_attn") and w.ndim == 2}
    norm = "final_layernorm" if family == "HYV3" else "shared_head.norm"
    weights |= {f"{NEXTN}{name}.weight": 1 + 0.2 * torch.randn(width) for name in ("enorm", "hnorm", norm)}
    weights[f"{NEXTN}eh_proj.weight"] = torch.randn(width, 2 * width) * width**-0.5
    weights[f"{NEXTN}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    weights[f"{NEXTN}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    replace_weights(folder, weights)
    stale = ["mlp_layer_types", "num_mtp_layers", "layer_types"]
    edit_json(folder / "config.json", stale, num_hidden_layers=2, num_nextn_predict_layers=1)
    return nextn_pair(folder)


def nextn_pair(folder):
    """The oracle reads the folder for itself."""
    target = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if target.config.model_type == "hy_v3":
        layer = _hunyuan_layer(folder)
    elif target.config.model_type.startswith("qwen3"):
        layer = _qwen_layer(target)
        layer.load_state_dict(torch.load(folder / "oracle_layer.pt"))
    else:
        target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]
        target.config.num_mtp_layers, target.config.mtp_mlp_layer_types = 1, ["sparse"]  # GLM's Lite form lacks them.
        target.config.mtp_layer_types = getattr(target.config, "layer_types", [None])[:1]
        layer = MtpModel.from_pretrained(target).layers[0].eval()

    def step(ids, states):
        embeds, positions = target.model.embed_tokens(ids), torch.arange(ids.shape[1])[None]
        by_axis = target.config.model_type.startswith("qwen3_5")
        rope = target.model.rotary_emb(embeds, positions.expand(3, 1, -1) if by_axis else positions)
        indexed = hasattr(target.config, "index_topk")  # Such a layer's mask counts the tokens before each place.
        mask = torch.arange(ids.shape[1] + 1)[None] if indexed else causal_mask(ids.shape[1])
        return layer(embeds, states, rope, mask, positions, None)

    oracle = partial(chained_logits, target, lambda hidden: hidden[-1], step, target.lm_head)
    keywords = {"model_path": str(folder), "speculative_algorithm": "NEXTN", "speculative_draft_model_path": None}
    return Pair(keywords, target, continued(target), oracle, np.arange(target.config.vocab_size))


def _hunyuan_layer(folder):
    """`MtpModel` refuses Hunyuan, so its layer is put together from the same file, read as a model of three layers."""
    kinds = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **kinds)
    layer = randomize(MtpLayer(whole.config, HYV3DecoderLayer, HYV3RMSNorm, 2))
    layer.mtp_block = whole.model.layers[2]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in ("enorm", "hnorm", "eh_proj", "post_norm"):
        getattr(layer, name).weight.data = weights[f"{NEXTN}{name.replace('post_norm', 'final_layernorm')}.weight"]
    return layer


def _qwen_layer(target):
    """transformers drops Qwen's `mtp` tensors, but its `MtpLayer` has the same arithmetic."""
    attending = target.model.layers[1]
    return MtpLayer(target.config, type(attending), type(attending.input_layernorm), 1).eval()


def save_qwen_nextn(folder, family):
    """The draft's experts are stacked, whatever the target's are."""
    target = derived.save(family, folder, **{"mlp_only_layers": [0]} if family == "Qwen3Next" else {})
    target.config._attn_implementation = "eager"
    layer = randomize(_qwen_layer(target))
    torch.save(layer.state_dict(), folder / "oracle_layer.pt")
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in layer.state_dict().items():
        first, _, rest = name.partition(".")
        weights[f"mtp.{names.get(first, 'layers.0')}.{rest}"] = weight
    replace_weights(folder, weights)
    return nextn_pair(folder)


LLAMA = TINY | {"hidden_size": 64, "num_hidden_layers": 8}
_EAGLE = LLAMA | {"architectures": ["LlamaForCausalLM"], "intermediate_size": 96, "rms_norm_eps": 1e-3}
_EAGLE3 = _EAGLE | {"num_hidden_layers": 1, "draft_vocab_size": 72}
EAGLE_CONFIGS = {
    "eagle": _EAGLE | {"num_hidden_layers": 2},
    "eagle3": _EAGLE3,
    "eagle3-narrow": _EAGLE3
    | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "hidden_size": 40,
        "target_hidden_size": 64,
        "rope_theta": 50.0,
        "fc_norm": True,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
    },
}


def _random_for(name):
    """NumPy promises that this generator never changes, so the weights need not be stored."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def _random_weight(name, shape):
    std = 0.2 if len(shape) == 1 else 1.0 if "embed" in name else shape[-1] ** -0.5
    return torch.tensor(_random_for(name).normal(float("norm" in name), std, shape), dtype=torch.float32)


def llama_target():
    target = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, rope_parameters={"rope_theta": 300.0}))
    target.load_state_dict({name: _random_weight(name, value.shape) for name, value in target.state_dict().items()})
    return target.eval()


def eagle_weights(shapes, target):
    """For the names and shapes of the oracle's own `state_dict`. As published, the embedding is a copy if it can be."""
    weights = {name: _random_weight(name, shape) for name, shape in shapes.items()}
    if weights["embed_tokens.weight"].shape == target.model.embed_tokens.weight.shape:
        weights["embed_tokens.weight"] = target.model.embed_tokens.weight.detach().clone()
    if "d2t" in shapes:
        [vocab], [kept] = shapes["t2d"], shapes["d2t"]
        ids = torch.tensor(np.sort(_random_for("d2t").permutation(vocab)[:kept]))
        weights |= {"d2t": ids - torch.arange(kept), "t2d": torch.isin(torch.arange(vocab), ids)}
    return weights


def save_eagle(folder, name):
    stored, target = dict(np.load(STORED / f"{name}.npz")), llama_target()
    target.save_pretrained(folder / "target")
    (draft := folder / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(EAGLE_CONFIGS[name]))
    torch.save(eagle_weights(json.loads(str(stored["shapes"])), target), draft / "pytorch_model.bin")
    text = stored["text"].tolist()

    def oracle(tokens, chain):
        row = len(tokens) - len(PROMPT)
        assert row >= 0 and list(tokens) == text[: len(tokens)], "The stored oracle knows only starts of its text."
        assert list(chain) == stored["chains"][row, : len(chain)].tolist(), "It knows only its own greedy chain."
        return stored["logits"][row, : len(chain) + 1]

    keywords = {
        "model_path": str(folder / "target"),
        "speculative_algorithm": "EAGLE" if name == "eagle" else "EAGLE3",
        "speculative_draft_model_path": str(draft),
    }
    return Pair(keywords, target, text, oracle, stored["target_ids"])


DRAFTS = {
    "nextn-deepseek": partial(save_nextn, family="DeepseekV3"),
    "nextn-hunyuan": partial(save_nextn, family="HYV3"),
    **{name: partial(save_eagle, name=name) for name in EAGLE_CONFIGS},
}
