"""Normalisation, computed in float32."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.store import rms_norm
from jaxserve.models.layers.params import declare


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike, *, offset: float = 0.0) -> None:
        """`offset` is added to the weight, which Gemma stores less one."""
        self.eps, self.offset = eps, offset
        self.weight = declare((size,), dtype, (None,), mean=1.0 - offset, std=0.1)

    def __call__(self, x: Float[Array, "*any size"]) -> Float[Array, "*any size"]:
        weight = self.weight[...].astype(jnp.float32)
        return rms_norm(x, weight + self.offset if self.offset else weight, self.eps)
