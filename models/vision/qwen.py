"""The tower of Qwen3-VL and Qwen3.5, which reads an image at about its own size."""

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.images.framing import Framed, FramingProcessor, view_of
from jaxserve.kernels.matmul import dense
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.store import Rotation
from jaxserve.models.config import PixelSettings, Settings
from jaxserve.models.layers.context import Context, plain_context
from jaxserve.models.layers.encoder import ACTIVATIONS, MLP, EncoderConfig, LayerNorm
from jaxserve.models.layers.image_encoder import Grids, ImageEncoder
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.params import declare
from jaxserve.models.layers.rope import Rope
from jaxserve.models.vision.cells import Patches, cell_shapes, cells_of, joined, patches_of

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_TOKENS = 16_384
"""Of one image. It is the published budget of pixels."""
_BUCKETS = tuple(MOST_TOKENS >> halvings for halvings in reversed(range(8)))
_EPS, _BICUBIC, _MOST_STRETCH = 1e-6, 3, 200
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
_BLOCK = {"attention_norm": "norm1", "qkv": "attn.qkv", "out": "attn.proj", "mlp_norm": "norm2"}
_BLOCK |= {"mlp.up": "mlp.linear_fc1", "mlp.down": "mlp.linear_fc2"}
_NAMES = {
    **{"kernel": "patch_embed.proj.weight", "patch_bias": "patch_embed.proj.bias", "positions": "pos_embed.weight"},
    **{f"layers.*.{ours}": f"blocks.*.{theirs}" for ours, theirs in _BLOCK.items()},
    **{f"merger.{ours}": f"merger.{theirs}" for ours, theirs in _MERGER.items()},
    **{f"deep_mergers.*.{ours}": f"deepstack_merger_list.*.{theirs}" for ours, theirs in _MERGER.items()},
}
TOWER_NAMES = {f"vision.{ours}": f"model.visual.{theirs}" for ours, theirs in _NAMES.items()}


def with_grid_axes(rope: Rope, config: Settings, default: list[int]) -> Rope:
    """M-RoPE: the frequencies take turns at a token's time, row and column, until the last two have had their share."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    settings.expect(mrope_interleaved=True)
    match shares := settings.get("mrope_section", default):
        case [int(), int(), int()] if not rope.regime(2**31):
            axes = (pair % 3 * (pair < 3 * shares[pair % 3]) for pair in range(len(rope.frequencies)))
            return replace(rope, position_axes=tuple(axes))
    raise settings.refuse("mrope_section", "three integers, with a rope_type that does not depend on the length")


class _Block(nnx.Module):
    def __init__(self, config: EncoderConfig, dtype: DTypeLike) -> None:
        hidden, heads = config.dims("embed"), {"_heads": config.heads, "_dim": config.head_dim}
        self.attention_norm, self.mlp_norm = (LayerNorm(config.hidden_size, _EPS, dtype) for _ in range(2))
        self.qkv = Linear(hidden, {"_role": 3, **heads}, dtype, bias=True)
        self.out = Linear(heads, hidden, dtype, bias=True)
        self.mlp = MLP(config, dtype)


@functools.partial(jax.jit, static_argnames="ops")  # So that all layers are traced as one.
def _run_block(block: _Block, x: Array, ctx: Context, patches: Patches, rotation: Rotation, ops: Ops | None) -> Array:
    q, k, v = jnp.unstack(block.qkv(block.attention_norm(x), ctx)[0], axis=1)
    mixed = patches.attend(rotation.of(q, False), rotation.of(k, False), v, q.shape[-1] ** -0.5, ops)
    x = x + block.out(mixed[None], ctx)
    return x + block.mlp(block.mlp_norm(x), ctx)


class _Merger(nnx.Module):
    """From a cell's patches to its token. The norm is over each patch, or over all of them together."""

    def __init__(self, norm_size: int, cell_size: int, hidden_size: int, dtype: DTypeLike) -> None:
        self.norm, cell = LayerNorm(norm_size, _EPS, dtype), {"_cell": cell_size}
        self.up = Linear(cell, {"_width": cell_size}, dtype, bias=True)
        self.down = Linear(cell, {"embed": hidden_size}, dtype, bias=True)

    def __call__(self, x: Float[Array, "1 patches size"], ctx: Context) -> Float[Array, "cells hidden"]:
        cells = self.norm(x.reshape(-1, *self.norm.weight.shape)).reshape(1, -1, *self.up.input_shape)
        return self.down(ACTIVATIONS["gelu"](self.up(cells, ctx)), ctx)[0]


class QwenImageEncoder(ImageEncoder):
    """With DeepStack, a token also has a vector from each of some earlier layers, for the decoder's first layers."""

    grid_argument = "image_grid_thw"

    def __init__(self, config: Settings, hidden_size: int, layers: int, dtype: DTypeLike, *, deep: bool) -> None:
        vision = config.section("vision_config")
        vision.expect(in_channels=3, out_hidden_size=hidden_size)
        size, heads, depth = vision.integer("hidden_size"), vision.integer("num_heads"), vision.integer("depth")
        if size % (4 * heads):
            raise vision.refuse("num_heads", f"a divisor of hidden_size ({size}) that leaves a multiple of 4")
        activation = vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
        encoder = EncoderConfig(size, heads, vision.integer("intermediate_size"), depth, activation, _EPS, True)
        if math.isqrt(table := vision.integer("num_position_embeddings", 2304)) ** 2 != table:
            raise vision.refuse("num_position_embeddings", "a square")
        taken = vision.get("deepstack_visual_indexes", [8, 16, 24]) if deep else []
        is_valid = isinstance(taken, list) and all(type(index) is int and 0 <= index < depth for index in taken)
        if not is_valid or taken != sorted(set(taken)) or len(taken) > layers:
            raise vision.refuse(
                "deepstack_visual_indexes", "rising numbers below depth, up to num_hidden_layers of them"
            )
        self.taken, self.theta = tuple(taken), vision.section("rope_parameters").number("rope_theta", 10_000.0)
        self.patch, self.merge = vision.integer("patch_size", 16), vision.integer("spatial_merge_size", 2)
        kernel = (size, 3, vision.integer("temporal_patch_size", 2), self.patch, self.patch)
        self.kernel = declare(kernel, dtype, (None,) * 5, std=math.prod(kernel[1:]) ** -0.5)
        self.patch_bias = declare((size,), dtype, (None,), std=0.1)
        self.positions = declare((table, size), dtype, (None, None), std=0.5)
        self.layers = nnx.List([_Block(encoder, dtype) for _ in range(depth)])
        cell = size * self.merge**2
        self.merger = _Merger(size, cell, hidden_size, dtype)
        self.deep_mergers = nnx.List([_Merger(cell, cell, hidden_size, dtype) for _ in taken])
        self.head_dim, self.placeholder = encoder.head_dim, config.integer("image_token_id", minimum=0)
        width = hidden_size * (1 + len(taken))
        self.shapes = nnx.static(cell_shapes(self.patch, self.merge, _BUCKETS, MOST_TOKENS, width, on_grid=True))
        self.needs, self.values_per_unit = (Need.of("packed_attention", head_dim=self.head_dim),), 12 * cell

    def processor(self, config: PixelSettings) -> FramingProcessor:
        frames = self.kernel.shape[2]
        config.expect(do_resize=True, patch_size=self.patch, merge_size=self.merge, temporal_patch_size=frames)
        size = config.section("size")
        least = config.integer("min_pixels", size.integer("shortest_edge", 56 * 56))
        most = config.integer("max_pixels", size.integer("longest_edge", 28 * 28 * 1280))
        side, resample, placeholder = self.shapes.unit[0], config.resample(_BICUBIC), self.placeholder

        def frame(image: "Image") -> Framed:
            grid = _grid_for(image.height, image.width, side, least, most)
            return Framed([view_of(cells_of(image, grid, side, resample), grid)], [placeholder])

        return FramingProcessor(placeholder, *config.normalization(_CLIP_MEAN, _CLIP_STD), frame)

    def from_processor(self, pixel_values: Array, grid_argument: Array | None) -> tuple[Array, Grids]:
        assert grid_argument is not None
        values = math.prod(self.kernel.shape[1:])
        if pixel_values.shape[1:] != (values,) or len(pixel_values) % self.merge**2 or grid_argument.shape[1:] != (3,):
            raise InvalidArgumentError(
                f"pixel_values and image_grid_thw have shapes {pixel_values.shape} and {grid_argument.shape}, but must "
                f"be [patches, {values}] and [images, 3]."
            )
        first_frames = pixel_values.reshape(-1, *self.kernel.shape[1:])[:, :, 0].transpose(0, 2, 3, 1)
        return joined(first_frames, self.merge), grid_argument[:, 1:] // self.merge

    def __call__(self, pixels: Array, grids: Grids, ops: Ops | None) -> Float[Array, "tokens width"]:
        patches = Patches.of(grids, len(pixels), self.merge)
        # A still image is so many equal frames.
        x = patches_of(pixels.astype(self.kernel.dtype), self.merge).transpose(0, 3, 1, 2)[None, :, :, None]
        x = dense(x.repeat(self.kernel.shape[2], 3), self.kernel[...]) + self.patch_bias[...] + self._placed(patches)
        rotation = Rotation(*(table.reshape(len(table), -1) for table in patches.rotation(self.head_dim, self.theta)))
        ctx, deep = plain_context(x), list[Array]()
        for index, block in enumerate(self.layers):
            x = _run_block(block, x, ctx, patches, rotation, ops=ops)
            if index in self.taken:
                deep.append(self.deep_mergers[len(deep)](x, ctx))
        return jnp.concatenate((self.merger(x, ctx), *deep), axis=1)

    def _placed(self, patches: Patches) -> Float[Array, "patches size"]:
        """The table of positions, stretched over each image from corner to corner, and read bilinearly."""
        side = math.isqrt(self.positions.shape[0])
        at = patches.place * (side - 1) / jnp.maximum(patches.extent - 1, 1)
        low = at.astype(jnp.int32)
        ends = ((low, 1 - (at - low)), (jnp.minimum(low + 1, side - 1), at - low))
        corners = (
            self.positions[...][rows[:, 0] * side + columns[:, 1]] * (down[:, :1] * across[:, 1:])
            for rows, down in ends
            for columns, across in ends
        )
        return jnp.asarray(sum(corners), self.positions.dtype)


def _grid_for(height: int, width: int, side: int, least: int, most: int) -> tuple[int, int]:
    """The nearest whole cells of `side` pixels, unless the image has to grow or shrink to have an allowed area."""
    if max(height, width) > _MOST_STRETCH * min(height, width):
        raise InvalidArgumentError(
            f"The image is {width} by {height}, but no side may be over {_MOST_STRETCH} times the other. "
            "Crop or pad it."
        )
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > most:
        factor = math.sqrt(height * width / most)
        rows, columns = (max(math.floor(length / factor / side), 1) for length in (height, width))
    elif rows * columns * side**2 < least:
        factor = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(length * factor / side) for length in (height, width))
    if rows * columns > MOST_TOKENS:
        raise InvalidArgumentError(
            f"The image is {width} by {height} and would take {rows * columns:,} tokens, but the limit is "
            f"{MOST_TOKENS:,}. Shrink it, or lower max_pixels with mm_process_config."
        )
    return rows, columns
