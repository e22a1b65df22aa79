"""Tiny checkpoints that divide by eight, and the layouts to run them on."""

from functools import partial

from tests.fixtures import save_llama
from tests.models.gemma import save_gemma, save_gemma_text
from tests.models.variants import save_internlm2, save_mixture, save_phi3

_HEADS = {"num_attention_heads": 8, "num_hidden_layers": 2}
_DEEPSEEK = _HEADS | {"num_key_value_heads": 8, "n_routed_experts": 16}
WIDE = {
    "llama": partial(save_llama, **_HEADS, attention_bias=True, mlp_bias=True),
    "deepseek v2": partial(save_mixture, family="DeepseekV2", q_lora_rank=None, stacked=True, **_DEEPSEEK),
    "deepseek v3": partial(save_mixture, family="DeepseekV3", **_DEEPSEEK),
    "gemma 3": partial(save_gemma_text, num_attention_heads=8),
    "gemma 3 with a tower": partial(save_gemma, num_attention_heads=8),
    "hunyuan": partial(save_mixture, family="HYV3", num_experts=16, **_HEADS),
    "phi3": partial(save_phi3, **_HEADS),
    "internlm2": partial(save_internlm2, **_HEADS, attention_bias=True),
}
DENSE = ("gemma 3", "gemma 3 with a tower", "llama", "phi3", "internlm2")


def keywords(tp_size, ep_size=1, dp_size=1):
    return {"tp_size": tp_size, "ep_size": ep_size, "dp_size": dp_size, "enable_dp_attention": dp_size > 1}
