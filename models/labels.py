"""What all classifiers share, on an encoder or on a decoder."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Linear


@dataclass(frozen=True)
class Labels:
    count: int
    activation: str | None
    """The PyTorch class that `config.json` names to turn logits into scores."""

    @classmethod
    def from_config(cls, config: Settings) -> "Labels":
        names = config.get("id2label")
        if names is not None and not (isinstance(names, dict) and names):
            raise config.refuse("id2label", "an object with an entry for each label")
        return cls(len(names) if names else config.integer("num_labels", 2), named_activation(config))


def named_activation(config: Settings) -> str | None:
    older = config.get("sbert_ce_default_activation_function")
    activation = config.section("sentence_transformers").get("activation_fn", older)
    return None if activation is None else str(activation)


def of_rows(linear: Linear, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
    """In float32. In 16 bits, many scores would tie."""
    zeros = jnp.zeros((1, len(rows)), jnp.int32)
    return linear(rows[None].astype(jnp.float32), Context(zeros, zeros, zeros == 0))[0]
