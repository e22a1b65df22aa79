"""MPNet: RoBERTa with no token types, and with a bias on attention by the offset from a query to a key."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.encoders.roberta import RobertaForSequenceClassification, RobertaModel
from jaxserve.models.layers.linear import Embedding

_BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)
"""The least distance in each bucket of one direction. From 8 on they grow by the square root of 2, rounded up."""
_OFFSETS = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)
_BUCKETS = np.searchsorted(_BUCKET_STARTS, np.abs(_OFFSETS), "right") - 1 + len(_BUCKET_STARTS) * (_OFFSETS > 0)
_OWN_NAMES = {
    **{f"layers.*.attention.{part}": f"encoder.layer.*.attention.attn.{part}" for part in "qkv"},
    "layers.*.attention.out": "encoder.layer.*.attention.attn.o",
    "layers.*.attention_norm": "encoder.layer.*.attention.LayerNorm",
    "offsets": "encoder.relative_attention_bias",
}


class MPNetModel(RobertaModel):
    tensor_names = {**RobertaModel.tensor_names, **_OWN_NAMES}
    other_spellings = {r"^mpnet\.": ""}
    has_types = False

    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        buckets = 2 * len(_BUCKET_STARTS)
        config.expect(relative_attention_num_buckets=buckets, pad_token_id=1)  # transformers uses these regardless.
        super().__init__(config, dtype)
        self.offsets = Embedding(buckets, self.config.heads, dtype, std=1.0)

    def _by_offset(self) -> dict[str, Any]:
        return {"bias": self.offsets.weight[...].astype(jnp.float32)[_BUCKETS].T}


class MPNetForSequenceClassification(MPNetModel, RobertaForSequenceClassification):
    tensor_names = {**RobertaForSequenceClassification.tensor_names, **_OWN_NAMES}
