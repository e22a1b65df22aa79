"""Trains the draft on a model's answers."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.train_draft.work import Ids, Plan, Work
from jaxserve.training.distil import draft_loss
from jaxserve.training.drafts import init_draft, save_draft
from jaxserve.training.loop import train

_COVERED, _MOST_TOKENS = 0.99, 32_000
"""The draft proposes the commonest tokens, up to this part of the answers. Its head is most of a round's cost."""
_LEAST_WIDTH = 4096
"""Of the MLP on an accelerator, where a narrower one would be no faster."""


class _Batches:
    def __init__(self, answers: list[tuple[Ids, Ids]], plan: Plan, rows: int) -> None:
        self._ids, self._spans = np.zeros((len(answers), plan.length), np.int32), np.zeros((len(answers), 2), np.int32)
        for ids, span, (prompt, answer) in zip(self._ids, self._spans, answers, strict=True):
            text = [*prompt, *answer][-plan.length :]
            ids[: len(text)], span[:] = text, (len(text) - len(answer), len(text))
        self._plan, self._rows = plan, min(rows, len(answers))

    def __len__(self) -> int:
        return self._plan.epochs * (len(self._ids) // self._rows)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        random, places = np.random.default_rng(self._plan.seed), np.arange(self._plan.length)
        for _ in range(self._plan.epochs):
            order = random.permutation(len(self._ids))
            for rows in order[: len(order) // self._rows * self._rows].reshape(-1, self._rows):
                start, end = self._spans[rows].T[..., None]
                yield {"input_ids": self._ids[rows], "attention_mask": places < end, "loss_mask": places >= start}


def _loss(draft: Any, target: Decoder, batch: dict[str, Any], *, steps: int) -> jax.Array:
    """The optimizer has the weights in float32, and the products take them in the target's type."""
    narrow = jax.tree.map(lambda each: each.astype(target.dtype) if each.dtype == jnp.float32 else each, draft)
    return draft_loss(narrow, target, **batch, steps=steps)


def _optimizer(draft: Any, peak: float, steps: int) -> Any:
    """Muon for the projections, which learn from nothing, and Adam for the head and the norms."""
    axes = {}
    for linear in (node for _, node in nnx.iter_graph(draft) if isinstance(node, Linear)):
        every, outputs = tuple(range(linear.weight.ndim)), linear.output_rank
        axes[linear.weight.shape] = optax.contrib.MuonDimensionNumbers(every[outputs:], every[:outputs])
    muon = optax.contrib.muon(
        optax.warmup_cosine_decay_schedule(0, peak, steps // 30, steps, peak / 30),
        weight_decay=0.1,
        adam_b2=0.95,
        adam_weight_decay=0.05,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(lambda array: axes.get(array.shape), tree),
        consistent_rms=0.5,
    )
    return optax.chain(optax.clip_by_global_norm(1), muon)


def fit(target: Decoder, answers: list[tuple[Ids, Ids]], plan: Plan, work: Work) -> None:
    config = target.config
    counts = np.bincount(np.concatenate([answer for _, answer in answers]), minlength=config.vocab_size)
    commonest = np.argsort(-counts, kind="stable")
    needed = np.searchsorted(np.cumsum(counts[commonest]), _COVERED * counts.sum()) + 1
    draft = init_draft(
        target,
        "EAGLE3",
        draft_vocab=commonest[: min(-(-needed // 256) * 256, _MOST_TOKENS)],
        captures=None if config.num_layers >= 7 else [*range(1, config.num_layers)][:3],
        intermediate_size=_LEAST_WIDTH if not plan.on_cpu and 3 * config.hidden_size < _LEAST_WIDTH else None,
        seed=plan.seed,
    )
    tokens = 320 if plan.on_cpu else 6144 if config.hidden_size <= 1024 else 3072
    batches = _Batches(answers, plan, max(tokens // plan.length, 1))
    steps = len(batches)
    optimizer = _optimizer(draft, 1.5e-3 * min(1024 / config.hidden_size, 1), steps)
    print(f"Training on {counts.sum():,} tokens of answers, in {steps:,} steps.", file=sys.stderr)
    loss, every = functools.partial(_loss, steps=plan.chain), max(steps // 5, 1)
    draft, _ = train(loss, draft, optimizer, batches, frozen=target, checkpoint_dir=work.state, save_every=every)
    save_draft(draft, target, work.draft)
