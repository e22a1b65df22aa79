"""SigLIP's vision tower, without its pooling head."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.prompts import ImageShapes
from jaxserve.kernels.matmul import dense
from jaxserve.kernels.ops import Need, Ops
from jaxserve.models.config import Settings
from jaxserve.models.layers.context import Context, plain_context
from jaxserve.models.layers.encoder import EncoderConfig, EncoderLayer, LayerNorm
from jaxserve.models.layers.image_encoder import Grids, ImageEncoder
from jaxserve.models.layers.model import Model
from jaxserve.models.layers.params import declare

_REFERENCES = Ops()
_BATCH_SIZES = (1, 2, 4, 8)
"""Any number of squares is a sum of these, so the tower never runs on padding."""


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
        ctx = replace(plain_context(x), ops=ops)
        for layer in self.layers:
            x = _run_layer(layer, x, ctx)
        return self.norm(x)


class SiglipEncoder(ImageEncoder):
    """An encoder whose units are the squares that its tower takes. Each becomes `side` tokens by `side`."""

    def __init__(self, tower: SiglipTower, side: int, hidden_size: int, *, whole: bool) -> None:
        self.tower, self.side, patches = tower, side, tower.positions.shape[0]
        unit, self.values_per_unit = (tower.image_size, tower.image_size, 3), 12 * patches * tower.hidden_size
        self.shapes = nnx.static(ImageShapes(unit, side**2, patches, _BATCH_SIZES, side**2, hidden_size, whole))

    def from_processor(self, pixel_values: Array, grid_argument: Array | None) -> tuple[Array, Grids]:
        """With an axis for the batch in front, squares of zeros are padding."""
        size = self.tower.image_size
        if pixel_values.shape[-3:] != (3, size, size) or pixel_values.ndim not in (4, 5):
            raise InvalidArgumentError(
                f"pixel_values has shape {pixel_values.shape}, but must be [images, 3, {size}, {size}]."
            )
        squares = pixel_values.reshape(-1, 3, size, size).transpose(0, 2, 3, 1)
        real = squares.any((1, 2, 3)) | (pixel_values.ndim == 4)
        order = jnp.argsort(~real, stable=True)
        return squares[order], real[order, None] * jnp.array([self.side] * 2)


@jax.jit  # So that all layers are traced as one.
def _run_layer(layer: EncoderLayer, x: Array, ctx: Context) -> Array:
    x = x + layer.attention(layer.attention_norm(x), ctx, ctx.ops["full_attention"])
    return x + layer.mlp(layer.mlp_norm(x), ctx)
