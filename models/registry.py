"""Which family serves which `architectures` entry of a config."""

from jax.typing import DTypeLike

from jaxserve.errors import CheckpointError
from jaxserve.models.bert import ENCODERS
from jaxserve.models.config import Settings
from jaxserve.models.deepseek import DeepseekV2, DeepseekV3
from jaxserve.models.gemma3 import Gemma3, Gemma3WithImages
from jaxserve.models.hunyuan import HunyuanV3
from jaxserve.models.internlm2 import InternLM2
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.llama import Llama
from jaxserve.models.phi3 import Phi3

FAMILIES: dict[str, type[Decoder]] = {
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3WithImages,
    "HYV3ForCausalLM": HunyuanV3,
    "InternLM2ForCausalLM": InternLM2,
    "LlamaForCausalLM": Llama,
    "Phi3ForCausalLM": Phi3,
}


def build_model(config: Settings, dtype: DTypeLike) -> Decoder:
    """The model that `config` describes, with shapes in place of weights."""
    names = config.get("architectures")
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise config.refuse("architectures", f"a list that names one of {', '.join(FAMILIES)}")
    for name in names:
        if name in FAMILIES:
            return FAMILIES[name].from_config(config, dtype)
    raise CheckpointError(
        f"The architecture {', '.join(names)} is not supported. Choose a checkpoint of "
        f"{', '.join([*FAMILIES, *ENCODERS])}."
    )
