"""The served model as a plain differentiable function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxserve.api import checks
from jaxserve.checkpoint.lora.adapters import Adapter, arrange, sites_of
from jaxserve.checkpoint.lora.own_weights import split
from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.ops import Ops, ops_for_gradients
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.determinism import check_adapter_has_fixed_order
from jaxserve.models.encoders.base import EncoderModel
from jaxserve.models.ids import checked_ids
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.decoder import Decoder, StackOutput
from jaxserve.models.layers.edits import NO_EDITS, Edits, among, state_index
from jaxserve.models.sites import LOGITS, Hook, Records, Taps, check_hooks, check_sites, run_hook
from jaxserve.training.images import embed_with_images
from jaxserve.training.served import Inputs, as_served, run_as_served, served_ops

_LOGITS_AT_ONCE = 2**25
_RETURNED = "returned at "


class Outputs(NamedTuple):
    """What `forward` gives when it is asked for more than logits. What was not asked for is None."""

    logits: Array
    hidden_states: tuple[Float[Array, "batch length hidden"], ...] | None
    """Numbered as in transformers: n enters layer n, and the last is the final, normalised one."""
    attentions: tuple[Float[Array, "batch heads length length"], ...] | None
    routed_experts: Int[Array, "batch length layers top_k"] | None
    """-1 in dense layers and at padding."""
    captured: dict[str, Array] | None
    hook_results: dict[str, Array] | None
    """Both by site."""


def forward(
    model: Decoder | EncoderModel,
    input_ids: ArrayLike | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    input_embeds: ArrayLike | None = None,
    pixel_values: ArrayLike | None = None,
    image_grid_thw: ArrayLike | None = None,
    image_position_ids: ArrayLike | None = None,
    token_type_ids: ArrayLike | None = None,
    lora: Adapter | None = None,
    steering: Mapping[int, ArrayLike] | None = None,
    steering_positions: Any = None,
    capture: Sequence[str] | None = None,
    hooks: Mapping[str, Hook] | None = None,
    routed_experts: ArrayLike | None = None,
    deterministic: bool = False,
    kernel_backend: str = "auto",
    return_hidden_states: bool = False,
    return_attentions: bool = False,
    return_routed_experts: bool = False,
) -> Any:
    """float32 logits for `input_ids` `[batch, length]`, or for `input_embeds` `[batch, length, hidden]`.

    `attention_mask` is 0 at padding, which may be on either side; the logits there mean nothing. This works under
    `jax.jit` and `nnx.grad`. Traced ids cannot be checked, so there an id outside the vocabulary gives NaN.

    `pixel_values`, and beside them Qwen's `image_grid_thw` or Gemma 4's `image_position_ids`, are as transformers'
    processor gives them. They fill the ids' runs of image placeholders in order. An encoder
    takes `token_type_ids`, and gives its last hidden states or, if it has a classifier, that one's logits.
    A decoder without a head gives the same.

    `steering` adds a vector to each hidden state that it names, at `steering_positions` or everywhere. `capture` and
    `hooks` name some of `model.sites`. `routed_experts` replays a rollout's routing, and `deterministic` gives the
    bits of `enable_deterministic_inference`. On a GPU, long inputs take kernels that have only a first gradient, unless
    `kernel_backend` is "xla". With `capture`, any of the `return_` options, or a hook that returns
    something, the result is an `Outputs`.
    """
    for_decoders: dict[str, Any] = {"input_embeds": input_embeds, "pixel_values": pixel_values, "lora": lora}
    for_decoders |= {"image_grid_thw": image_grid_thw, "image_position_ids": image_position_ids}
    for_decoders |= {"steering": steering, "steering_positions": steering_positions}
    for_decoders |= {"routed_experts": routed_experts}
    attentions: list[Any]
    records: Records = {}
    if return_routed_experts and not getattr(model, "experts_per_token", 0):
        raise InvalidArgumentError("return_routed_experts needs a model with experts, and this one is dense.")
    if isinstance(model, EncoderModel):
        checked_backend(kernel_backend)
        _refuse_unused("a decoder", **for_decoders, capture=capture, hooks=hooks, deterministic=deterministic or None)
        logits, states, ctx = model.forward(checked_ids("input_ids", input_ids, 2**31), attention_mask, token_type_ids)
        attentions = model.attention_weights(states, ctx) if return_attentions else []
    else:
        _refuse_unused("an encoder", token_type_ids=token_type_ids)
        model, for_decoders["lora"] = _adapted(model, lora, deterministic)
        for_decoders["taps"] = taps = _taps(model, hooks, capture)
        for_decoders["kernel_backend"] = kernel_backend
        for_decoders["served"] = served = _served(model, deterministic)
        output, ctx = run_decoder(
            model, input_ids, attention_mask=attention_mask, captures_attention=return_attentions, **for_decoders
        )
        logits = as_served(_logits, served, model, output.hidden) if served else _logits(model, output.hidden)
        logits = taps.at(LOGITS, logits, records := output.records())
        if isinstance(model, DecoderClassifier):
            logits = model.classify(logits, input_ids, ctx.present)
        attentions = [layer.get("attention_weights") for layer in output.captures]
        states = output.hidden_states()
    returned = {key.removeprefix(_RETURNED): value for key, value in records.items() if key.startswith(_RETURNED)}
    if not (return_hidden_states or return_attentions or return_routed_experts or returned or capture is not None):
        return logits
    return Outputs(
        logits,
        tuple(states) if return_hidden_states else None,
        tuple(attentions) if return_attentions else None,
        output.routed_experts() if return_routed_experts else None,
        None if capture is None else {site: records[site] for site in capture},
        returned or None,
    )


def token_logprobs(model: Decoder, input_ids: ArrayLike, **options: Any) -> Float[Array, "batch length-1"]:
    """Entry t is the logprob of token t + 1; 0 where either is padding or the later is part of an image.

    `options` are `forward`'s inputs. Layers and blocks of logits are computed again for a gradient, so neither all
    activations nor all logits are ever held.
    """
    known: tuple[str, ...] = ("attention_mask", "lora", "steering", "steering_positions", "hooks", "routed_experts")
    known += ("pixel_values", "image_grid_thw", "image_position_ids", "deterministic", "kernel_backend")
    for name in options.keys() - known:
        raise InvalidArgumentError(f"token_logprobs does not take {name}. It takes {', '.join(known)}.")
    model, options["lora"] = _adapted(model, options.get("lora"), options.get("deterministic"))
    taps = _taps(model, options.pop("hooks", None), None)
    served = _served(model, options.pop("deterministic", False))
    output, ctx = run_decoder(model, input_ids, remat=True, taps=taps, served=served, **options)
    if model.headless:
        raise InvalidArgumentError("token_logprobs needs a head, and this model was saved without one. Use forward.")
    targets = jnp.asarray(input_ids)[:, 1:]
    counted = ctx.present[:, :-1] & ctx.present[:, 1:]
    if model.vision is not None:
        counted &= targets != model.vision.placeholder
    inputs = (model, output.hidden[:, :-1], jnp.where(counted, targets, 0))
    return jnp.where(counted, as_served(_logprobs, served, *inputs) if served else _logprobs(*inputs, taps), 0)


def _logits(model: Decoder, hidden: Array) -> Array:
    return hidden.astype(jnp.float32) if model.headless else model.unembed(hidden, norm=False)


def _logprobs(model: Decoder, hidden: Array, targets: Array, taps: Taps = NO_EDITS.taps) -> Array:
    @jax.checkpoint
    def of_block(block: tuple[Array, Array]) -> Array:
        logits = taps.at(LOGITS, model.unembed(block[0], norm=False), {})
        return jnp.take_along_axis(jax.nn.log_softmax(logits), block[1][:, None], 1)[:, 0]

    def in_blocks(array: Array) -> Array:
        flat, rows = array.reshape(-1, *array.shape[2:]), min(_LOGITS_AT_ONCE // model.config.vocab_size, targets.size)
        padded = jnp.pad(flat, [(0, -len(flat) % max(rows, 1)), *[(0, 0)] * (flat.ndim - 1)])
        return padded.reshape(-1, max(rows, 1), *flat.shape[1:])

    blocks = jax.lax.map(of_block, (in_blocks(hidden), in_blocks(targets)))
    return blocks.ravel()[: targets.size].reshape(targets.shape)


def run_decoder(
    model: Decoder,
    input_ids: ArrayLike | None,
    *,
    attention_mask: ArrayLike | None = None,
    input_embeds: ArrayLike | None = None,
    pixel_values: ArrayLike | None = None,
    image_grid_thw: ArrayLike | None = None,
    image_position_ids: ArrayLike | None = None,
    lora: Adapter | None = None,
    steering: Mapping[int, ArrayLike] | None = None,
    steering_positions: Any = None,
    taps: Taps = NO_EDITS.taps,
    routed_experts: ArrayLike | None = None,
    captures_attention: bool = False,
    remat: bool = False,
    served: Ops | None = None,
    kernel_backend: str = "auto",
) -> tuple[StackOutput, Context]:
    """`forward`, up to the final hidden states. `served` are the ops of the deterministic mode."""
    if not isinstance(model, Decoder):
        raise InvalidArgumentError(
            f"model is a {type(model).__name__}, but must be a module from load_model, and here a decoder."
        )
    if not isinstance(lora, Adapter | None):
        raise InvalidArgumentError(f"lora is a {type(lora).__name__}, but must come from init_lora or load_lora.")
    if (input_ids is None) == (input_embeds is None):
        raise InvalidArgumentError("Pass exactly one of input_ids and input_embeds.")
    layouts, images = {"image_grid_thw": image_grid_thw, "image_position_ids": image_position_ids}, None
    if pixel_values is None:
        _refuse_unused("pixel_values", **layouts)
    if served:
        others = {"input_embeds": input_embeds, "pixel_values": pixel_values, "routed_experts": routed_experts}
        others |= {"hooks": taps.changes or None, "return_attentions": captures_attention or None}  # type: ignore[dict-item]
        _refuse_unused("deterministic=False", **others)
    if input_embeds is not None:
        _refuse_unused("input_ids", pixel_values=pixel_values)
        model.config.check_takes_embeds()
        x = jnp.asarray(input_embeds, model.dtype)
        if x.ndim != 3 or x.shape[2] != model.config.hidden_size:
            raise InvalidArgumentError(
                f"input_embeds has shape {x.shape}, but must be [batch, length, {model.config.hidden_size}]."
            )
    elif pixel_values is None or np.shape(pixel_values)[:1] == (0,):
        x = model.embed(checked_ids("input_ids", input_ids, model.config.vocab_size))
    else:
        images = embed_with_images(model, input_ids, jnp.asarray(pixel_values), layouts)
        x, input_ids = images.embeds, images.ids
    present = checked_mask("attention_mask", attention_mask, x.shape[:2])
    ops = Ops() if checked_backend(kernel_backend) == "xla" else ops_for_gradients(model.embed.weight[...])
    ctx = padded_context(present, ops=ops, captures_attention=captures_attention, remat=remat)
    ctx = ctx if images is None else images.placed(ctx)
    steer, added = _steerer(model, steering, steering_positions, ctx), () if images is None else images.added
    if served:
        inputs = Inputs(jnp.asarray(input_ids), replace(ctx, remat=False), lora, steer)
        return run_as_served(model, inputs, tuple(taps.captured), served), ctx
    layers = None if lora is None else arrange(model, lora, sites_of(model))
    edits = Edits(layers, steer, added, taps, None if routed_experts is None else _routing(model, routed_experts, ctx))
    return model(x, ctx, edits=edits, ids=None if input_ids is None else jnp.asarray(input_ids)), ctx


def checked_backend(name: object) -> object:
    if name not in ("auto", "xla"):
        raise checks.refuse("kernel_backend", name, "'auto' or 'xla'")
    return name


def checked_mask(name: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> Bool[Array, "batch length"]:
    flags = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask) != 0
    if flags.shape != shape:
        raise InvalidArgumentError(f"{name} has shape {flags.shape}, but must match the input's {shape}.")
    return flags


def padded_context(present: Bool[Array, "batch length"], **switches: Any) -> Context:
    """Positions and lengths that leave the padding out."""
    seen = jnp.cumsum(present, axis=1, dtype=jnp.int32)
    positions = jnp.maximum(seen - 1, 0)
    return Context(positions, jnp.broadcast_to(seen[:, -1:], seen.shape), present, **switches)


def _adapted(model: Any, lora: Any, deterministic: object) -> tuple[Any, Any]:
    """The model with the weights that the adapter replaces, and the rest of the adapter."""
    if not isinstance(model, Decoder) or not isinstance(lora, Adapter):
        return model, lora
    rest, own = split(model, lora)
    if deterministic:
        check_adapter_has_fixed_order(
            "deterministic=True", jax.eval_shape(lambda: arrange(model, rest, sites_of(model))), own
        )
    return model.with_weights(own), rest


def _served(model: Any, deterministic: object) -> Ops | None:
    return served_ops(model) if checks.flag("deterministic", deterministic) and isinstance(model, Decoder) else None


def _taps(model: Any, hooks: Any, capture: Any) -> Taps:
    if not isinstance(model, Decoder) or (hooks is None and capture is None):
        return NO_EDITS.taps

    def change(site: str, hook: Hook, value: Array) -> tuple[Array, Records]:
        value, returned = run_hook(site, hook, value)
        return value, {} if returned is None else {_RETURNED + site: returned}

    sites = model.sites
    changes = {
        site: functools.partial(change, site, f)
        for site, f in check_hooks({} if hooks is None else hooks, sites).items()
    }
    return Taps(changes, () if capture is None else check_sites("capture", capture, sites))


def _routing(model: Decoder, given: ArrayLike, ctx: Context) -> Int[Array, "batch length layers top_k"]:
    """A rollout has none for its last token, which then takes its own."""
    experts, (batch, length) = given if isinstance(given, jax.core.Tracer) else np.asarray(given), ctx.present.shape
    if not model.experts_per_token:
        raise InvalidArgumentError("routed_experts needs a model with experts, and this one is dense.")
    each = (len(model.layers), model.experts_per_token)
    if experts.shape not in ((batch, length, *each), (batch, length - 1, *each)) or experts.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"routed_experts is {experts.dtype}{list(experts.shape)}, but must be integers {[batch, length, *each]}, "
            "with or without the last token's."
        )
    count = max(like.shape[0] for site, like in model.sites.items() if site.endswith(".router"))
    partly = (experts < 0).any(3) & (experts >= 0).any(3)
    if not isinstance(experts, jax.core.Tracer) and (experts.min() < -1 or experts.max() >= count or partly.any()):
        raise InvalidArgumentError(f"routed_experts must hold numbers below {count}, or only -1 for a token's layer.")
    return jnp.pad(
        experts.astype(jnp.int32), ((0, 0), (0, length - experts.shape[1]), (0, 0), (0, 0)), constant_values=-1
    )


def _steerer(model: Decoder, steering: Any, positions: Any, ctx: Context) -> Callable[[int, Array], Array] | None:
    """A vector may also be `[batch, 1, hidden]` or `[batch, length, hidden]`."""
    if steering is None:
        _refuse_unused("steering", steering_positions=positions)
        return None
    if not isinstance(steering, Mapping):
        raise InvalidArgumentError("steering must be a dict from the number of a hidden state to a vector.")
    chosen = (
        ctx.present if positions is None else among("steering_positions", positions, ctx.positions, ctx.rope_lengths)
    )
    (batch, length), width = chosen.shape, model.config.hidden_size
    vectors: dict[int, Array] = {}
    for key, value in steering.items():
        index, vector = state_index("steering", key, len(model.layers)), jnp.asarray(value, model.dtype)
        if vector.shape not in ((width,), (batch, 1, width), (batch, length, width)):
            raise InvalidArgumentError(f"steering[{key}] has shape {vector.shape}, but must be a vector of {width}.")
        vectors[index] = vectors.get(index, 0) + vector
    return jax.tree_util.Partial(_steered, chosen, vectors)


def _steered(chosen: Bool[Array, "batch length"], vectors: Mapping[int, Array], index: int, x: Array) -> Array:
    return x + jnp.where(chosen[..., None], vectors[index], 0) if index in vectors else x


def _refuse_unused(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidArgumentError(f"{name} needs {needed}. Leave it out.")
