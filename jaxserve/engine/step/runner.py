"""Holds the device state, and queues a packed step on it without waiting. Every host runs this, on the same input."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.adapters import Loaded, Ranks
from jaxserve.engine.hooks import LoadedHooks
from jaxserve.engine.limits import Limits
from jaxserve.engine.scheduling.host_cache import Copy
from jaxserve.engine.speculation.drafter import Drafter
from jaxserve.engine.step import buffers
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.inputs import PromptInput, ScoreInput, StepInput, VariantInput
from jaxserve.engine.step.programs import sampling, trunk, variants
from jaxserve.engine.step.programs.advance import Drawn, LogitHook, Rounds, advance, logits_of, loop
from jaxserve.engine.step.programs.program import Program
from jaxserve.engine.step.programs.state import PLAIN, DeviceState, PenaltyTables, Shapes, SteeringBank, Variant
from jaxserve.engine.step.transfers import Transfers
from jaxserve.engine.step.weights import ServedWeights
from jaxserve.images.prompts import ImageProcessor
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import HEAD, Decoder
from jaxserve.models.sites import LOGITS, Records
from jaxserve.sharding.mesh import Layout


class ScoreOutput(NamedTuple):
    tokens: Any
    chosen: jax.Array
    top: tuple[jax.Array, jax.Array] | None
    picked: list[jax.Array]


class StepOutput(NamedTuple):
    """Still being computed. Every device will hold all groups' values."""

    tokens: jax.Array
    prompt_scores: list[ScoreOutput]
    output_scores: ScoreOutput | None
    experts: jax.Array | None = None
    embeddings: jax.Array | None = None
    states: dict[int, jax.Array] | None = None
    records: Records | None = None


class Runner:
    def __init__(
        self,
        model: Decoder,
        drafter: Drafter | None,
        ops: Ops,
        layout: Layout,
        limits: Limits,
        processor: ImageProcessor | None,
        is_copy: bool = False,
        begun: CompiledPrograms | None = None,
    ) -> None:
        """Hooks' arrays and adapters' own weights lie on the first replica, so one that `is_copy` fetches them.

        Programs that were `begun` before the weights were loaded are kept, unless those have changed the shapes.
        """
        self._is_copy = is_copy
        self.shapes = shapes = Shapes(model, drafter, ops, layout, limits)
        if begun is not None and not begun.serves(shapes):
            begun.clear()
            begun = None
        self.programs, self._buffers = CompiledPrograms(shapes) if begun is None else begun, buffers.BufferPool(shapes)
        self.weights = ServedWeights(jax.tree.leaves((model, drafter)), shapes)
        self.state: DeviceState = _zeros(shapes.state._replace(penalties=None, steering=None))
        self.layout, self.pools_released = layout, False
        self.looks_ahead = drafter is not None and drafter.looks_ahead
        self.looks_back = 0 if drafter is None else drafter.looks_back
        self._normalization = np.array([] if processor is None else [processor.scale, processor.offset], np.float32)
        self._ranks: Ranks = ()
        self.transfers = Transfers(shapes)

    @property
    def released(self) -> bool:
        """Whether something that a step needs is off the devices."""
        return self.pools_released or self.weights.released

    def dispatch(self, step: StepInput, masks: Callable[[Any], np.ndarray]) -> StepOutput:
        """If the step has grammars, `masks` is called with its drafts once the trunk is queued."""
        self._update_banks(step)
        upload = self._buffers.upload_once("trunk", step["upload"])
        own = None if step["drafting"] is None else self._buffers.upload_once("drafting", step["drafting"])
        if step["steps"] > 1:
            rounds = Rounds(step["depth"], 0 if own is None else own.shape[1]) if self.shapes.limits.drafts else None
            program = loop(step, step["steps"], rounds, scores=step["output_scores"] is not None)
            tokens, *chosen = jax.copy_to_host_async(self._queue(program, step["tokens"], upload, own))
            return StepOutput(tokens, [], ScoreOutput(tokens, chosen[0], None, []) if chosen else None)
        variant, arrays = (PLAIN, None) if step["variant"] is None else self._variant(step["variant"])
        final_only = step["states"] == [self.shapes.config.num_layers] and self.shapes.by_group.is_fully_addressable
        if step["states"] and not final_only:
            variant = dataclasses.replace(variant, returns_states=True)
        _, drawn = advance(
            self._run,
            self.state,
            step,
            upload,
            drafting_rows=own,
            depth=step["depth"],
            variant=variant,
            variant_arrays=arrays,
            masks=lambda proposed: self._buffers.upload(masks(proposed)),
            logit_hooks=self._uploaded(step["logit_hooks"]),
        )
        return self._queue_outputs(step, drawn)

    def copy_pages(self, copies: Sequence[Copy]) -> None:
        if copies:
            self.transfers.make(copies, self._queue)

    def warm_up(self) -> None:
        """Compiles every program, and runs each trunk on padding: a GPU loads its kernels at the first launch."""
        self.programs.compile_all()
        for tokens in self.shapes.limits.token_buckets:
            padding = np.zeros((self.layout.groups, sum(trunk.upload_sizes(self.shapes.limits, tokens))), np.int32)
            jax.block_until_ready(self._queue(trunk.TRUNK, tokens, self._buffers.upload(padding), None))

    def unembed(
        self, states: np.ndarray, adapter: Loaded | None, hooks: LoadedHooks | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The logits of some final hidden states, block by block, with what a hook on them returns.

        A step may be half queued, so its logits are left as they are.
        """
        shapes = self.shapes
        for start in range(0, len(states), shapes.max_rows):
            block = states[start : start + shapes.max_rows]
            padded = np.zeros((self.layout.groups, shapes.max_rows, states.shape[1]), shapes.dtype)
            padded[:, : len(block)] = block
            padded = self._buffers.upload(padded)
            rows = next(size for size in shapes.limits.row_buckets if size >= len(block))
            lent = buffers.zeros_from_host(sampling.RECYCLED_LOGITS.types(shapes, rows))
            arguments = sampling.LOGITS.arguments(self.state, lent, [padded], self.weights.outer)
            computed = self.programs.get(sampling.LOGITS, rows)(*arguments)[1], None
            every = self._buffers.upload(np.ones((self.layout.groups, rows), np.int32))
            if adapter is not None and HEAD in adapter.own:
                computed = self._queue(variants.OWN_LOGITS, rows, computed[0], every, padded, adapter.own[HEAD]), None
            if hooks is not None and LOGITS in hooks.code.at:
                inputs = (computed[0], every, hooks.arrays)
                computed = self._queue(variants.HOOK_LOGITS, rows, *inputs, variant=Variant(hooks=(hooks.code,)))
            yield jax.tree.map(functools.partial(_first_rows, len(block)), tuple(computed))

    def release_pools(self) -> None:
        """Frees the pools and what else only running requests need. No step may be using them."""
        gone: dict[str, Any] = dict.fromkeys(("pools", "drafter_pools", "penalties", "steering"))
        _delete([getattr(self.state, name) for name in gone])
        self.state, self.pools_released = self.state._replace(**gone), True

    def resume_pools(self) -> None:
        if self.pools_released:
            types = self.shapes.state
            pools, drafter_pools = jax.block_until_ready(_zeros((types.pools, types.drafter_pools)))
            self.state, self.pools_released = self.state._replace(pools=pools, drafter_pools=drafter_pools), False

    def release_buffers(self) -> None:
        self._buffers.clear()

    def close(self) -> None:
        self.transfers.clear()
        _delete(self.state)
        self._buffers.clear()
        self.weights.clear()
        self.programs.clear()

    def _run(
        self,
        program: Program,
        size: int,
        state: DeviceState,
        *inputs: Any,
        variant: Variant = PLAIN,
        weights: Any = None,
    ) -> tuple[DeviceState, Any]:
        """Queues a program. The state that it was given is then void, so the new one is kept at once."""
        lent, kind = None, program.recycles
        if kind is not None and program.overwrites_input:
            self._buffers.withhold(kind, size)
            lent, inputs = inputs[0], inputs[1:]
        elif kind is not None:
            lent = self._buffers.take(kind, size)
        if weights is None:
            weights = self.weights.all if program.weights == "all" else self.weights.outer if program.weights else []
        if self._is_copy and (variant is not PLAIN or program in (variants.OWN_LOGITS, variants.ENCODE_IMAGES)):
            inputs, weights = self._buffers.brought_here((inputs, weights))
        updated, result = self.programs.get(program, size, variant)(*program.arguments(state, lent, inputs, weights))
        self.state = program.with_updates(state, updated)
        if kind is not None and lent is not None:
            self._buffers.give(kind, size, result)
        return self.state, result

    def _queue(self, program: Program, size: int, *inputs: Any, variant: Variant = PLAIN) -> Any:
        return self._run(program, size, self.state, *inputs, variant=variant)[1]

    def _update_banks(self, step: StepInput) -> None:
        """Writes what the step's new rows bring: long runs of pages, images, and their penalties."""
        upload, shapes = self._buffers.upload, self.shapes
        for block in step["page_blocks"]:
            self._queue(trunk.ASSIGN_PAGES, trunk.PAGE_BLOCK, upload(block))
        for batch in step["images"]:
            arrays = (batch["rows"], batch["pixels"], batch["grids"], self._normalization)
            weights = batch["adapter"] and self.weights.all_with(batch["adapter"].own_in_tower)
            inputs = (upload(array, shapes.everywhere) for array in arrays)
            self._run(variants.ENCODE_IMAGES, len(batch["pixels"]), self.state, *inputs, weights=weights)
        if step["adjusts"] and self.state.penalties is None:
            self.state = self.state._replace(penalties=buffers.zeros_from_host(shapes.state.penalties))
        for group, slot, ids, history, bias in step["penalty_rows"]:
            row = PenaltyTables(*(np.zeros(like.shape, like.dtype) for like in shapes.penalties()))
            row.history[group, ids], row.bias[group, ids] = history, bias
            self._set_slot(sampling.SET_PENALTIES, group, slot, row)

    def _variant(self, step: VariantInput) -> tuple[Variant, variants.VariantArrays | None]:
        """Also brings the banks of adapters and of steering vectors up to date."""
        lora, embeds, shapes = step["lora"], step["embeds"], self.shapes
        if lora is not None and lora.ranks != self._ranks:
            _delete(self.state.adapters)
            self._ranks = lora.ranks
            self.state = self.state._replace(adapters=buffers.zeros_from_host(shapes.adapters(lora.ranks)))
        for slot, adapter in lora.writes if lora and lora.ranks else ():
            filled = variants.as_one_slot(adapter, types := shapes.adapters(self._ranks, slots=1))
            filled = jax.tree.map(lambda array, like: self._buffers.upload(array, like.sharding), filled, types)
            self._queue(variants.SET_ADAPTER, 1, np.int32(slot), filled, variant=Variant(self._ranks))
        if step["steers"] and self.state.steering is None:
            self.state = self.state._replace(steering=buffers.zeros_from_host(shapes.state.steering))
        for group, slot, indices, vectors, where in step["steering_rows"]:
            row = SteeringBank(*(np.zeros(like.shape, like.dtype) for like in shapes.steering()))
            row.vectors[group, indices], row.where[group, : len(where)] = vectors, where
            self._set_slot(variants.SET_STEERING, group, slot, row)
        own = [(slot, adapter.own_in_trunk) for slot, adapter in lora.own] if lora else []
        paths = tuple(tuple(weights) for _, weights in own)
        variant = Variant(lora.ranks if lora else (), paths, steers=step["steers"], takes_embeds=embeds is not None)
        codes = tuple(hooks.code for hooks in step["hooks"])
        variant = dataclasses.replace(variant, hooks=codes, captured=tuple(step["captured"]))
        if variant == PLAIN:
            return PLAIN, None
        if variant.ranks:
            named = len({*step["rows"][..., 0].ravel().tolist()} - {-1})
            variant = dataclasses.replace(variant, slots_in_use=variants.worth_copying(named, shapes))
        return variant, variants.VariantArrays(
            self._buffers.upload(step["rows"]),
            self.state.adapters if variant.ranks else None,
            [(np.int32(slot), list(weights.values())) for slot, weights in own],  # type: ignore[misc]
            self.state.steering if step["steers"] else None,
            None if embeds is None else self._buffers.upload(embeds),
            [hooks.arrays for hooks in step["hooks"]],
        )

    def _uploaded(self, hooks: list[LogitHook]) -> list[LogitHook]:
        return [(loaded, self._buffers.upload(rows)) for loaded, rows in hooks]

    def _set_slot(self, program: Program, group: int, slot: int, row: Any) -> None:
        slots = np.zeros(self.layout.groups, np.int32)  # The other groups write to their spare slot.
        slots[group] = slot
        self._queue(program, 1, *jax.tree.map(self._buffers.upload, (slots, row)))

    def _queue_outputs(self, step: StepInput, drawn: Drawn) -> StepOutput:
        """Starts to bring the tokens to the host, with whatever else the step's requests ask for."""
        output, rows, experts = drawn.trunk, step["rows"], None
        drawn.tokens.copy_to_host_async()
        states = {index: output.states[index] if output.states else output.hidden for index in step["states"]}
        if step["experts"]:
            one_group = self.layout.groups == 1
            experts = output.experts if one_group else self._queue(trunk.SHARE_EXPERTS, step["tokens"], output.experts)
        if step["experts"] or states or output.records:
            jax.copy_to_host_async((experts, states, output.records))
        if step["experts"] or (states and not output.states):  # The host reads these after the next dispatch.
            self._buffers.withhold(trunk.RECYCLED_OUTPUT, step["tokens"])
        output_scores = None
        if (wanted := step["output_scores"]) is not None:
            output_scores = self._score(wanted, drawn.raw_logits, drawn.final_logits, output.controls, drawn.tokens)
        embeddings = self._queue(trunk.EMBED_ROWS, rows, output.last_hidden) if step["embeddings"] else None
        prompt_scores = self._score_prompts(step["prompt_scores"], output.hidden)
        return StepOutput(drawn.tokens, prompt_scores, output_scores, experts, embeddings, states, output.records)

    def _score_prompts(self, blocks: list[PromptInput], hidden: jax.Array) -> list[ScoreOutput]:
        queued, upload = list[ScoreOutput](), self._buffers.upload
        for block in blocks:
            if len(queued) > 1:  # Blocks that are queued hold their logits, so keep at most two.
                queued[-2].chosen.block_until_ready()
            taken = self._queue(trunk.TAKE_ROWS, hidden.shape[1], hidden, upload(block["indices"]))
            hooks = self._uploaded(block["logit_hooks"])
            _, logits = logits_of(self._run, self.state, block["targets"].shape[1], taken, hooks)
            raw_mode = upload(np.zeros((*block["indices"].shape, sampling.CONTROLS_WIDTH), np.int32))
            targets = upload(block["targets"], self.shapes.everywhere)
            queued.append(self._score(block, logits, logits, raw_mode, targets))
        return queued

    def _score(self, wanted: ScoreInput, raw: jax.Array, final: jax.Array, controls: Any, tokens: Any) -> ScoreOutput:
        rows, upload = raw.shape[1], self._buffers.upload
        logprobs, chosen = self._queue(sampling.NORMALIZE, rows, raw, final, controls, tokens)
        top = self._queue(sampling.TOP_LOGPROBS, rows, logprobs) if wanted["top"] else None
        picked = [self._queue(sampling.PICK_LOGPROBS, rows, logprobs, upload(ids)) for ids in wanted["picks"]]
        jax.copy_to_host_async((chosen, top, picked))
        return ScoreOutput(tokens, chosen, top, picked)


def _first_rows(count: int, array: jax.Array) -> np.ndarray:
    """Every group has the same."""
    return np.asarray(array.addressable_data(0))[0, :count].copy()


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), types)


def _delete(arrays: Any) -> None:
    """Frees them now, even if a stored exception still refers to them."""
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
