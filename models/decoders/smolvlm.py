"""SmolVLM, SmolVLM2 and Idefics3: Llama with SigLIP."""

from typing import Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.vision.siglip import SiglipTower
from jaxserve.models.vision.smolvlm import SmolVlmImageEncoder


class SmolVlm(LlamaLike):
    tensor_names = {
        **LlamaLike.tensor_names,
        **{f"vision.tower.{ours}": f"model.vision_model.{theirs}" for ours, theirs in SiglipTower.tensor_names.items()},
        "vision.projection": "model.connector.modality_projection.proj",
    }
    other_spellings = {r"^model\.text_model\.": "model."}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        text = config.section("text_config").with_values(tie_word_embeddings=config.flag("tie_word_embeddings", False))
        text.expect(model_type="llama")
        model = super().from_config(text, dtype)
        model.vision = SmolVlmImageEncoder(config, model.config.hidden_size, dtype)
        return model

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.text_model.", 1)
