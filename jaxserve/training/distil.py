"""The loss that teaches a draft its target's distribution."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxserve.errors import InvalidArgumentError
from jaxserve.kernels.ops import ops_for_gradients
from jaxserve.models.drafts.base import Draft
from jaxserve.models.ids import checked_ids
from jaxserve.models.layers.decoder import Decoder
from jaxserve.training.drafts import check_pair
from jaxserve.training.forward import checked_mask, padded_context, run_decoder


def draft_loss(
    draft: Draft,
    target: Decoder,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    hidden_states: Mapping[int, ArrayLike] | Sequence[ArrayLike] | None = None,
    loss_mask: ArrayLike | None = None,
    steps: int = 3,
) -> Float[Array, ""]:
    """The mean KL divergence of the draft from the target, over the draft's vocabulary and `steps` steps of a chain.

    `hidden_states` has the target's states `draft.captures` and -1, each `[batch, length, hidden]`. Without it the
    target is run. Only guesses at what follows a token where `loss_mask` is not 0 count.

    A later step reads the step before it at every position. In serving it does so only at the chain's own, and has the
    target's states for those before them.
    """
    check_pair(draft, target)
    if type(steps) is not int or steps < 1:
        raise InvalidArgumentError(f"steps is {steps!r}, but must be a positive integer.")
    ids = checked_ids("input_ids", input_ids, target.config.vocab_size)
    if ids.shape[1] < 2:
        raise InvalidArgumentError(f"input_ids has shape {ids.shape}, but a draft needs at least 2 tokens in a row.")
    present = checked_mask("attention_mask", attention_mask, ids.shape)
    counted = checked_mask("loss_mask", loss_mask, ids.shape)
    if hidden_states is None:
        output, _ = run_decoder(target, ids, attention_mask=present)
        hidden_states = output.hidden_states()
    *read, final = (
        jnp.where(present[..., None], _state(hidden_states, index, target, ids), 0)
        for index in (*draft.captures, len(target.layers))
    )
    # Position t takes state t and token t + 1, and should give what the target gave at t + 1.
    present = present[:, :-1] & present[:, 1:]
    counted = present & counted[:, 1:]
    ctx = padded_context(present, ops=ops_for_gradients(target.embed.weight[...]))
    wanted = jax.lax.stop_gradient(jax.nn.log_softmax(_target_logits(draft, target, final[:, 1:])))
    state = first = draft.begin(jnp.concatenate(read, axis=-1)[:, :-1].astype(draft.dtype), ctx)
    total = jnp.zeros(())
    for _ in range(steps):
        hidden = draft(target, ids[:, 1:], state, ctx).hidden
        divergence = jnp.exp(wanted) * (wanted - jax.nn.log_softmax(draft.logits(target, hidden)))
        total += jnp.where(counted, divergence.sum(-1), 0).sum()
        state = jnp.where(ctx.positions[..., None] > 0, jnp.roll(draft.carried(hidden, ctx), 1, axis=1), first)
    return total / (steps * jnp.maximum(counted.sum(), 1))


def _target_logits(draft: Draft, target: Decoder, final: Array) -> Array:
    if draft.head is None:
        return target.unembed(final, norm=False)
    rows = target.output_table.weight[...][draft.target_ids(jnp.arange(draft.head.weight.shape[0]))]
    logits = jnp.einsum("bth,vh->btv", final.astype(rows.dtype), rows, preferred_element_type=jnp.float32)
    return target.scaled_logits(logits)


def _state(states: Any, index: int, target: Decoder, ids: Array) -> Array:
    by_number = states if isinstance(states, Mapping) else dict(enumerate(states))
    state = by_number.get(index, by_number.get(index - len(target.layers) - 1))
    if state is None:
        raise InvalidArgumentError(f"hidden_states lacks state {index}. It needs draft.captures and -1.")
    if (state := jnp.asarray(state)).shape != (shape := (*ids.shape, target.config.hidden_size)):
        raise InvalidArgumentError(f"hidden_states[{index}] has shape {state.shape}, but must be {shape}.")
    return jax.lax.stop_gradient(state)
