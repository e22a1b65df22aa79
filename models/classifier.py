"""A decoder with a classifier in place of its head, such as a reward model."""

from typing import Self

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from jaxserve.models.config import Settings
from jaxserve.models.labels import Labels, of_rows
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear


class DecoderClassifier(Decoder):
    """Mixed into a family. As in transformers, `score` reads the last token that is not `pad_id`, or else the first."""

    labels: Labels
    pad_id: int
    """-1 if there is none."""
    score: Linear

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        model = super().from_config(config, dtype)
        model.labels, model.pad_id = Labels.from_config(config), config.integer("pad_token_id", -1, minimum=-1)
        model.score = Linear({"_embed": model.config.hidden_size}, {"_labels": model.labels.count}, dtype)
        return model

    def classify(
        self, hidden: Float[Array, "batch length hidden"], ids: ArrayLike | None, present: Bool[Array, "batch length"]
    ) -> Float[Array, "batch labels"]:
        """float32 logits from the final hidden states. There are no `ids` for given embeddings."""
        counts = present if ids is None else present & (jnp.asarray(ids) != self.pad_id)
        last = jnp.maximum((counts * jnp.arange(counts.shape[1])).max(axis=1), present.argmax(axis=1))
        return of_rows(self.score, hidden[jnp.arange(len(hidden)), last])
