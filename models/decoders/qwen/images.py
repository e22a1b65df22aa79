"""Qwen3-VL, dense and mixture: Qwen3 with a tower, and with rope on an image's rows and columns."""

from dataclasses import replace
from typing import Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.qwen.plain import Qwen3, Qwen3Moe
from jaxserve.models.layers.attention import AttentionConfig
from jaxserve.models.vision.qwen import TOWER_NAMES, QwenImageEncoder, with_grid_axes


class Qwen3Vl(Qwen3):
    tensor_names = {**Qwen3Moe.tensor_names, **TOWER_NAMES}
    other_spellings = {r"^model\.language_model\.": "model."}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        text = config.section("text_config").with_defaults(rope_theta=500_000.0, max_position_embeddings=128_000)
        tied = config.flag("tie_word_embeddings", False)
        # transformers' mixture always renormalises, whatever the key says.
        model = super().from_config(text.with_values(tie_word_embeddings=tied, norm_topk_prob=True), dtype)
        model.vision = QwenImageEncoder(config, model.config.hidden_size, len(model.layers), dtype, deep=True)
        return model

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        attention = super().attention_config(config)
        return replace(attention, rope=with_grid_axes(attention.rope, config, [24, 20, 20]))

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        return [None] * layers

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    defaults = Qwen3Moe.defaults

    def stack_is_transposed(self, part: str, shape: tuple[int, ...]) -> bool:
        """The published stacks are, and those that transformers 5 holds are not."""
        inputs, outputs = shape[1:] if part == "gate_up" else shape[:0:-1]
        return inputs == self.config.hidden_size != outputs
