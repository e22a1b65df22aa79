"""The decoders that jaxserve brings, by their `architectures` entries."""

from jaxserve.models.decoders.deepseek import DeepseekV2, DeepseekV3
from jaxserve.models.decoders.deepseek_sparse import DeepseekV32, GlmMoeDsa
from jaxserve.models.decoders.gemma3 import Gemma3, Gemma3WithImages
from jaxserve.models.decoders.gemma4 import Gemma4, Gemma4UnifiedText, Gemma4WithImages
from jaxserve.models.decoders.glm import Glm4Moe, Glm4MoeLite
from jaxserve.models.decoders.gpt_oss import GptOss
from jaxserve.models.decoders.granite import Granite, GraniteMoe
from jaxserve.models.decoders.hunyuan import HunyuanV3
from jaxserve.models.decoders.internlm2 import InternLM2
from jaxserve.models.decoders.llama import Llama
from jaxserve.models.decoders.minimax import MiniMaxM2
from jaxserve.models.decoders.mistral import Ministral3, Mistral, Mistral3Text, Mixtral
from jaxserve.models.decoders.phi3 import Phi3
from jaxserve.models.decoders.qwen.hybrid import Qwen3Next, Qwen35, Qwen35Moe, Qwen35MoeWithImages, Qwen35WithImages
from jaxserve.models.decoders.qwen.images import Qwen3Vl, Qwen3VlMoe
from jaxserve.models.decoders.qwen.plain import Qwen2, Qwen3, Qwen3Moe
from jaxserve.models.decoders.smolvlm import SmolVlm
from jaxserve.models.layers.decoder import Decoder

FAMILIES: dict[str, type[Decoder]] = {
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3WithImages,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4WithImages,
    "Gemma4UnifiedForConditionalGeneration": Gemma4UnifiedText,
    "Glm4MoeForCausalLM": Glm4Moe,
    "Glm4MoeLiteForCausalLM": Glm4MoeLite,
    "GlmMoeDsaForCausalLM": GlmMoeDsa,
    "GptOssForCausalLM": GptOss,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "HYV3ForCausalLM": HunyuanV3,
    "Idefics3ForConditionalGeneration": SmolVlm,
    "InternLM2ForCausalLM": InternLM2,
    "LlamaForCausalLM": Llama,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    "Ministral3ForCausalLM": Ministral3,
    "MinistralForCausalLM": Mistral,
    "Mistral3ForConditionalGeneration": Mistral3Text,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Phi3ForCausalLM": Phi3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35WithImages,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "Qwen3_5MoeForConditionalGeneration": Qwen35MoeWithImages,
    "SmolVLMForConditionalGeneration": SmolVlm,
}
HEADLESS = {
    name.replace("ForCausalLM", "TextModel" if family in (Gemma3, Gemma4, Qwen35, Qwen35Moe) else "Model"): name
    for name, family in FAMILIES.items()
    if name.endswith("ForCausalLM")
}
"""A decoder as `AutoModel` and sentence-transformers save it, and the architecture that it is the body of."""
