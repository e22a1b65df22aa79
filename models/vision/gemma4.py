"""Gemma 4's tower, which keeps an image's shape and gives every image about the same number of tokens."""

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.framing import Framed, FramingProcessor, view_of
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.store import Rotation, rms_norm
from jaxserve.models.config import PixelSettings, Settings
from jaxserve.models.layers.context import Context, plain_context
from jaxserve.models.layers.image_encoder import Grids, ImageEncoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.mlp import ACTIVATIONS
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import NonTrainable, declare
from jaxserve.models.vision.cells import Patches, cell_shapes, cells_of, joined, patches_of

if TYPE_CHECKING:
    from PIL.Image import Image

BUDGETS = (70, 140, 280, 560, 1120)
"""The tokens for an image that the model was trained with."""
_BICUBIC = 3
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_PRODUCTS = {name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
_PRODUCTS |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_LAYER = {
    **{f"{ours}.{leaf}": f"{theirs}.{leaf}" for ours, theirs in _PRODUCTS.items() for leaf in ("linear", *_BOUNDS)},
    **{"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"},
    **{"attention_norm": "input_layernorm", "after_attention": "post_attention_layernorm"},
    **{"mlp_norm": "pre_feedforward_layernorm", "after_mlp": "post_feedforward_layernorm"},
}
TOWER_NAMES = {
    **{f"vision.layers.*.{ours}": f"model.vision_tower.encoder.layers.*.{theirs}" for ours, theirs in _LAYER.items()},
    "vision.patches": "model.vision_tower.patch_embedder.input_proj",
    "vision.positions": "model.vision_tower.patch_embedder.position_embedding_table",
    "vision.centre": "model.vision_tower.std_bias",
    "vision.spread": "model.vision_tower.std_scale",
    "vision.projection": "model.embed_vision.embedding_projection",
}


class _Product(nnx.Module):
    """In the small models, both its input and its result are clipped."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, *, clips: bool) -> None:
        self.linear, self.clips = Linear({"_inputs": inputs}, {"_outputs": outputs}, dtype), clips
        for name in _BOUNDS if clips else ():
            setattr(self, name, declare((), dtype, (), mean=9 if "max" in name else -9, std=0, kind=NonTrainable))

    def __call__(self, x: Array, ctx: Context) -> Array:
        if not self.clips:
            return self.linear(x, ctx)
        bounds = [getattr(self, name)[...] for name in _BOUNDS]
        return jnp.clip(self.linear(jnp.clip(x, *bounds[:2]), ctx), *bounds[2:])


class _Layer(nnx.Module):
    def __init__(self, config: Settings, dtype: DTypeLike) -> None:
        size, width, eps = config.integer("hidden_size"), config.integer("intermediate_size"), _eps(config)
        self.dim, self.activation = config.integer("head_dim"), config.choice("hidden_activation", ACTIVATIONS)
        inner = config.integer("num_attention_heads") * self.dim
        product = functools.partial(_Product, dtype=dtype, clips=config.flag("use_clipped_linears", False))
        self.q, self.k, self.v = (product(size, inner) for _ in range(3))
        self.out, self.down = product(inner, size), product(width, size)
        self.gate, self.up = product(size, width), product(size, width)
        self.q_norm, self.k_norm = RMSNorm(self.dim, eps, dtype), RMSNorm(self.dim, eps, dtype)
        norms = (RMSNorm(size, eps, dtype) for _ in range(4))
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = norms


@functools.partial(jax.jit, static_argnames="ops")  # So that all layers are traced as one.
def _run_layer(layer: _Layer, x: Array, ctx: Context, patches: Patches, rotation: Rotation, ops: Ops | None) -> Array:
    def turned(heads: Array) -> Array:
        """Each half of a head is a rope of its own."""
        halves = heads.reshape(*heads.shape[:2], 2, -1).swapaxes(1, 2)
        return rotation.of(halves, False).swapaxes(1, 2).reshape(heads.shape)

    normed = layer.attention_norm(x)
    q, k, v = (part(normed, ctx).reshape(x.shape[1], -1, layer.dim) for part in (layer.q, layer.k, layer.v))
    v = rms_norm(v, jnp.ones(layer.dim), layer.q_norm.eps)
    mixed = patches.attend(turned(layer.q_norm(q)), turned(layer.k_norm(k)), v, 1.0, ops)
    x = x + layer.after_attention(layer.out(mixed.reshape(1, len(mixed), -1), ctx))
    normed = layer.mlp_norm(x)
    gated = ACTIVATIONS[layer.activation](layer.gate(normed, ctx)) * layer.up(normed, ctx)
    return x + layer.after_mlp(layer.down(gated, ctx))


def _eps(config: Settings) -> float:
    return config.number("rms_norm_eps", 1e-6)


class Gemma4ImageEncoder(ImageEncoder):
    grid_argument = "image_position_ids"

    def __init__(self, config: Settings, hidden_size: int, dtype: DTypeLike, *, whole: bool) -> None:
        """If `whole`, an image's tokens see each other in the decoder's local layers."""
        defaults = {"head_dim": 64, "num_attention_heads": 12, "hidden_activation": "gelu_pytorch_tanh"}
        vision = config.section("vision_config").with_defaults(**defaults)
        vision.expect(num_key_value_heads=vision.integer("num_attention_heads"), attention_bias=False)
        size, self.head_dim, self.eps = vision.integer("hidden_size"), vision.integer("head_dim"), _eps(vision)
        if self.head_dim % 4:
            raise vision.refuse("head_dim", "a multiple of 4")
        self.patch, self.merge = vision.integer("patch_size", 16), vision.integer("pooling_kernel_size", 3)
        self.theta = vision.section("rope_parameters").number("rope_theta", 100.0)
        self.patches = Linear({"_pixels": 3 * self.patch**2}, {"_size": size}, dtype)
        table = (2, vision.integer("position_embedding_size", 10_240), size)
        self.positions = declare(table, dtype, (None,) * 3, std=0.5)
        self.layers = nnx.List([_Layer(vision, dtype) for _ in range(vision.integer("num_hidden_layers", 16))])
        self.centre, self.spread = (
            declare((size,), dtype, (None,), mean=mean, std=0.1, kind=NonTrainable)
            if vision.flag("standardize", False)
            else None
            for mean in (0.0, 1.0)
        )
        self.projection = Linear({"_size": size}, {"embed": hidden_size}, dtype)
        names = {"boi": 255_999, "image": 258_880, "eoi": 258_882}
        self.frame = tuple(config.integer(f"{name}_token_id", id_, minimum=0) for name, id_ in names.items())
        self.placeholder, self.values_per_unit = self.frame[1], 16 * size * self.merge**2
        self.shapes = nnx.static(cell_shapes(self.patch, self.merge, BUDGETS, BUDGETS[-1], hidden_size, whole=whole))
        self.needs = (Need.of("packed_attention", head_dim=self.head_dim),)

    def processor(self, config: PixelSettings) -> FramingProcessor:
        config.expect(do_resize=True, patch_size=self.patch, pooling_kernel_size=self.merge)
        budget = config.integer("max_soft_tokens", 280)
        if budget not in BUDGETS or budget * self.merge > self.positions.shape[1]:
            raise config.refuse("max_soft_tokens", f"one of {BUDGETS} for which the tower has positions")
        side, resample, ids, whole = self.shapes.unit[0], config.resample(_BICUBIC), self.frame, self.shapes.whole

        def frame(image: "Image") -> Framed:
            factor, sizes = math.sqrt(budget * side**2 / (image.height * image.width)), (image.height, image.width)
            rows, columns = (math.floor(factor * length / side) for length in sizes)
            if not rows * columns:  # Too narrow for one cell at that scale.
                rows, columns = (min(length // min(sizes), budget) for length in sizes)
            return Framed(
                [view_of(cells_of(image, (rows, columns), side, resample), (rows, columns), whole=whole)], [*ids]
            )

        return FramingProcessor(self.placeholder, *config.normalization(0.0, 1.0, by_default=False), frame)

    def from_processor(self, pixel_values: Array, grid_argument: Array | None) -> tuple[Array, Grids]:
        assert grid_argument is not None
        values = 3 * self.patch**2
        if pixel_values.shape[2:] != (values,) or grid_argument.shape != (*pixel_values.shape[:2], 2):
            raise InvalidArgumentError(
                f"pixel_values and image_position_ids have shapes {pixel_values.shape} and {grid_argument.shape}, but "
                f"must be [images, patches, {values}] and [images, patches, 2]."
            )
        grids = (grid_argument.max(1)[:, ::-1] + 1) // self.merge
        image, place, extent, _ = Patches.of(grids, pixel_values.size // values // self.merge**2, self.merge)
        patches = pixel_values[image, place[:, 0] * extent[:, 1] + place[:, 1]]
        return joined(patches.reshape(-1, self.patch, self.patch, 3), self.merge), grids

    def __call__(self, pixels: Array, grids: Grids, ops: Ops | None) -> Float[Array, "tokens hidden"]:
        patches = Patches.of(grids, len(pixels), self.merge)
        patches = patches._replace(place=patches.place[:, ::-1])  # The column comes first.
        x = patches_of(2 * pixels - 1, self.merge).reshape(1, len(patches.place), -1).astype(self.positions.dtype)
        ctx, rotation = plain_context(x), patches.rotation(self.head_dim, self.theta)
        x = self.patches(x, ctx) + self.positions[...][jnp.arange(2), patches.place].sum(1)
        for layer in self.layers:
            x = _run_layer(layer, x, ctx, patches, rotation, ops=ops)
        pooled = x.reshape(1, len(pixels), -1, x.shape[2]).mean(2, jnp.float32) * x.shape[2] ** 0.5
        if self.centre is not None and self.spread is not None:
            pooled = (pooled - self.centre[...]) * self.spread[...]
        return self.projection(rms_norm(pooled, jnp.ones(x.shape[2]), self.eps).astype(x.dtype), ctx)[0]
