"""Tiny targets with their drafts, and what an independent implementation says that each draft's logits are.

`DRAFTS[name](folder)` writes both checkpoints and returns a `Pair`. The oracle of NextN and of Gemma's assistant is
transformers, run on demand. The others were run once by `stored/drafts/make.py`, so they know only the stored text.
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

STORED = Path(__file__).parent / "stored" / "drafts"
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
    start of its `greedy_chain`. A token that the draft cannot guess at that step has -inf."""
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
_LAYERS = {key: value for key, value in _EAGLE.items() if key != "architectures"} | {"num_hidden_layers": 2}
_LAYERS |= {"head_dim": 16, "rope_theta": 70.0}
_ONE_SLIDES = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
_SPECULATOR = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3", "draft_vocab_size": 72}
SPECULATOR_CONFIGS = {
    "speculator": _SPECULATOR
    | {"transformer_layer_config": _LAYERS | {"model_type": "qwen3"}, "eagle_aux_hidden_state_layer_ids": [0, 3, 4, 7]}
    | dict.fromkeys(("norm_before_fc", "norm_before_residual", "norm_output"), True),
    "speculator-sliding": _SPECULATOR
    | {"transformer_layer_config": _LAYERS | _ONE_SLIDES | {"model_type": "llama"}, "draft_vocab_size": 160},
}
_DFLASH = _LAYERS | {"model_type": "qwen3", "num_target_layers": 8, "block_size": STEPS}
DFLASH_CONFIGS = {
    "dflash": _DFLASH | {"architectures": ["DFlashDraftModel"], "dflash_config": {"mask_token_id": 150}},
    "dflash2": _DFLASH
    | _ONE_SLIDES
    | {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 4, 7], "input_embedding_scale": 1.5}
        | {"output_multiplier": 0.8, "final_logit_softcapping": 4.0, "selector_rank": 6, "selector_top_k": 10}
        | {"conv_kernel_size": 3, "conv_group_size": 8},
    },
}
STORED_CONFIGS = EAGLE_CONFIGS | SPECULATOR_CONFIGS | DFLASH_CONFIGS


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


def stored_weights(shapes, target):
    """For the names and shapes of the oracle's own `state_dict`. As published, the embedding is a copy if it can be."""
    weights = {name: _random_weight(name, shape) for name, shape in shapes.items()}
    if (
        "embed_tokens.weight" in weights
        and weights["embed_tokens.weight"].shape == target.model.embed_tokens.weight.shape
    ):
        weights["embed_tokens.weight"] = target.model.embed_tokens.weight.detach().clone()
    if "d2t" in shapes:
        [vocab], [kept] = shapes["t2d"], shapes["d2t"]
        ids = torch.tensor(np.sort(_random_for("d2t").permutation(vocab)[:kept]))
        weights |= {"d2t": ids - torch.arange(kept), "t2d": torch.isin(torch.arange(vocab), ids)}
    return weights


def save_stored(folder, name):
    stored, target = dict(np.load(STORED / f"{name}.npz")), llama_target()
    target.save_pretrained(folder / "target")
    (draft := folder / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(STORED_CONFIGS[name]))
    torch.save(stored_weights(json.loads(str(stored["shapes"])), target), draft / "pytorch_model.bin")
    text = stored["text"].tolist()

    def oracle(tokens, chain):
        row = len(tokens) - len(PROMPT)
        assert row >= 0 and list(tokens) == text[: len(tokens)], "The stored oracle knows only starts of its text."
        assert list(chain) == stored["chains"][row, : len(chain)].tolist(), "It knows only its own greedy chain."
        return stored["logits"][row, : len(chain) + 1]

    keywords = {
        "model_path": str(folder / "target"),
        "speculative_algorithm": "EAGLE" if name == "eagle" else "DFLASH" if name in DFLASH_CONFIGS else "EAGLE3",
        "speculative_draft_model_path": str(draft),
    }
    return Pair(keywords, target, text, oracle, stored["target_ids"])


def save_assistant(folder, *, ordered):
    """With `ordered`, the target's last layers share caches too."""
    own = derived.GEMMA4_SMALL if ordered else {}
    target = derived.save("Gemma4", folder / "target", **own)
    narrow = {"hidden_size": 24, "num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    plain = {"enable_moe_block": False, "use_double_wide_mlp": False, "num_kv_shared_layers": 0}
    plain |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=derived.config_of("Gemma4", **own | narrow | plain),
        backbone_hidden_size=target.config.hidden_size,
        use_ordered_embeddings=ordered,
        num_centroids=16,
        centroid_intermediate_top_k=3,
    )
    assistant, vocab = transformers.Gemma4AssistantForCausalLM(config), target.config.vocab_size
    clusters = assistant.masked_embedding
    if ordered:
        clusters.token_ordering = None  # Only floats can be drawn.
    randomize(assistant)
    if ordered:
        clusters.token_ordering = torch.randperm(vocab)
    assistant.save_pretrained(folder / "draft")

    @one_thread()
    @torch.no_grad()
    def oracle(tokens, chain):
        asked = {"output_hidden_states": True, "return_shared_kv_states": True, "use_cache": False}
        seen, logits = target(torch.tensor([tokens[:-1]]), **asked), []
        state, given = seen.hidden_states[-1][:, -1:], {"position_ids": torch.tensor([[len(tokens) - 1]])}
        for token in (tokens[-1], *chain):
            both = torch.cat((target.get_input_embeddings()(torch.tensor([[token]])), state), -1)
            output = assistant(inputs_embeds=both, shared_kv_states=seen.shared_kv_states, **given)
            state, row = output.last_hidden_state, output.logits[0, 0].numpy()
            logits.append(np.where(ordered & (row == row.min()), -np.inf, row))
        return np.stack(logits)

    paths = {"model_path": str(folder / "target"), "speculative_draft_model_path": str(folder / "draft")}
    return Pair(paths | {"speculative_algorithm": "NEXTN"}, target, continued(target), oracle, np.arange(vocab))


DRAFTS = {
    "nextn-deepseek": partial(save_nextn, family="DeepseekV3"),
    "nextn-hunyuan": partial(save_nextn, family="HYV3"),
    **{name: partial(save_stored, name=name) for name in STORED_CONFIGS},
    "assistant": partial(save_assistant, ordered=False),
    "assistant-ordered": partial(save_assistant, ordered=True),
}
ON_PAGES_ONLY = (*DFLASH_CONFIGS, "assistant", "assistant-ordered")
"""These run only in an engine."""
