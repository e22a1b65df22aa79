"""SigLIP's vision tower, without its pooling head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.matmul import dense
from jaxserve.kernels.ops import Need, Ops
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.encoder import EncoderConfig, EncoderLayer, LayerNorm
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.params import declare

_REFERENCES = Ops()


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, which makes it one product."""

    def __init__(self, size: int, hidden_size: int, dtype: DTypeLike) -> None:
        self.weight = declare((hidden_size, 3, size, size), dtype, (None,) * 4, std=(3 * size * size) ** -0.5)
        self.bias = declare((hidden_size,), dtype, (None,), std=0.1)

    def __call__(self, pixels: Float[Array, "images size size 3"]) -> Float[Array, "images patches hidden"]:
        size = self.weight.shape[-1]
        side = pixels.shape[1] // size
        grid = pixels[:, : side * size, : side * size].reshape(-1, side, size, side, size, 3)
        patches = grid.transpose(0, 1, 3, 5, 2, 4).reshape(-1, side * side, 3, size, size)
        return dense(patches, self.weight[...]) + self.bias[...]


class SiglipTower(Model):
    tensor_names = {
        "patches": "embeddings.patch_embedding",
        "positions": "embeddings.position_embedding.weight",
        "layers.*.attention_norm": "encoder.layers.*.layer_norm1",
        "layers.*.attention.q": "encoder.layers.*.self_attn.q_proj",
        "layers.*.attention.k": "encoder.layers.*.self_attn.k_proj",
        "layers.*.attention.v": "encoder.layers.*.self_attn.v_proj",
        "layers.*.attention.out": "encoder.layers.*.self_attn.out_proj",
        "layers.*.mlp_norm": "encoder.layers.*.layer_norm2",
        "layers.*.mlp.up": "encoder.layers.*.mlp.fc1",
        "layers.*.mlp.down": "encoder.layers.*.mlp.fc2",
        "norm": "post_layernorm",
    }
    other_spellings = {r"^vision_model\.": ""}

    def __init__(self, config: EncoderConfig, image_size: int, patch_size: int, dtype: DTypeLike) -> None:
        self.image_size, self.patch_size, self.hidden_size = image_size, patch_size, config.hidden_size
        self.needs = (Need.of("full_attention", head_dim=config.head_dim, value_bytes=jnp.dtype(dtype).itemsize),)
        self.patches = PatchEmbedding(patch_size, config.hidden_size, dtype)
        self.positions = declare(((image_size // patch_size) ** 2, config.hidden_size), dtype, (None, None), std=0.5)
        self.layers = nnx.List([EncoderLayer(config, dtype) for _ in range(config.num_layers)])
        self.norm = LayerNorm(config.hidden_size, config.eps, dtype)

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> "SiglipTower":
        config.expect(num_channels=3)
        encoder = EncoderConfig.from_config(config, activation="gelu_pytorch_tanh", eps=1e-6, replicated=True)
        image_size, patch_size = config.integer("image_size", 224), config.integer("patch_size", 16)
        if patch_size > image_size:
            raise config.refuse("patch_size", f"at most image_size ({image_size})")
        return cls(encoder, image_size, patch_size, dtype)

    def ignores(self, tensor: str) -> bool:
        """The rest of a whole SigLIP checkpoint."""
        return tensor.startswith(("head.", "text_model.", "logit_")) or tensor == "embeddings.position_ids"

    @property
    def dtype(self) -> Any:
        return self.positions.dtype

    def __call__(
        self, pixels: Float[Array, "images size size 3"], ops: Ops = _REFERENCES
    ) -> Float[Array, "images patches hidden"]:
        """The pixels are already normalised. Patches come row by row. Differentiable with the default `ops`."""
        if pixels.shape[1:] != (self.image_size, self.image_size, 3):
            raise InvalidArgumentError(
                f"pixels has shape {pixels.shape}, but must be [images, {self.image_size}, {self.image_size}, 3]. "
                "Resize the images, and put the channels last."
            )
        x = self.patches(jnp.asarray(pixels, self.dtype)) + self.positions[...]
        positions = jnp.broadcast_to(jnp.arange(x.shape[1], dtype=jnp.int32), x.shape[:2])
        ctx = Context(positions, jnp.full_like(positions, x.shape[1]), jnp.ones(x.shape[:2], bool), ops=ops)
        for layer in self.layers:
            x = _run_layer(layer, x, ctx)
        return self.norm(x)


@jax.jit  # So that all layers are traced as one.
def _run_layer(layer: EncoderLayer, x: Array, ctx: Context) -> Array:
    x = x + layer.attention(layer.attention_norm(x), ctx, ctx.ops["full_attention"])
    return x + layer.mlp(layer.mlp_norm(x), ctx)
