"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxserve.models.config import Settings
from jaxserve.models.encoders.bert import BertForSequenceClassification, BertModel
from jaxserve.models.layers.context import Context


class RobertaModel(BertModel):
    other_spellings = {**BertModel.other_spellings, r"^roberta\.": ""}

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.pad_id = config.integer("pad_token_id", 1, minimum=0)
        self.max_length -= self.pad_id + 1
        if self.max_length < 1:
            raise config.refuse("max_position_embeddings", f"above pad_token_id ({self.pad_id}) by at least 2")

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("lm_head.") or super().ignores(tensor)

    def _position_rows(self, ids: Int[Array, "batch length"], ctx: Context) -> Int[Array, "batch length"]:
        """A padding token takes no position, even in the middle of a text."""
        counts = ctx.present & (ids != self.pad_id)
        so_far = jnp.cumsum(counts, axis=1)
        before = jnp.take_along_axis(so_far - counts, jnp.arange(ids.shape[1]) - ctx.positions, axis=1)
        return self.pad_id + jnp.where(counts, so_far - before, 0)


class RobertaForSequenceClassification(RobertaModel, BertForSequenceClassification):
    tensor_names = {**BertModel.tensor_names, "pooler": "classifier.dense", "classifier": "classifier.out_proj"}
