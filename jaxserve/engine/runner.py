"""Queues a packed step on the devices without waiting for it. Every host runs this, on the same input."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine import sampling, speculation, trunk
from jaxserve.engine.adapters import Ranks
from jaxserve.engine.drafters import Drafter
from jaxserve.engine.extras import PLAIN, Extras, SteeringBank, Variant, as_one_slot
from jaxserve.engine.images import ImageProcessor
from jaxserve.engine.limits import Limits
from jaxserve.engine.packing import ExtrasInput, PromptInput, ScoreInput, StepInput
from jaxserve.engine.programs import Programs
from jaxserve.errors import EngineError
from jaxserve.kernels.ops import Ops
from jaxserve.models.layers.decoder import Decoder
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
    experts: jax.Array | None
    embeddings: jax.Array | None
    states: dict[int, jax.Array]


class Runner:
    def __init__(
        self,
        model: Decoder,
        drafter: Drafter | None,
        ops: Ops,
        layout: Layout,
        limits: Limits,
        processor: ImageProcessor | None,
    ) -> None:
        self._normalization = np.array([] if processor is None else [processor.scale, processor.offset], np.float32)
        self.programs = Programs(model, drafter, ops, layout, limits)
        self._types = types = self.programs.recipes
        self.state, self._last_tokens, self._guesses, self.memory = _zeros(
            (types.state, types.last_tokens, types.guesses, types.memory)
        )
        self.layout, self.released = layout, False
        self._final_state = model.config.num_layers
        self._steering: SteeringBank[jax.Array] | None = None
        self._lora: Any = None
        self._ranks: Ranks = ()
        self._spare: dict[tuple[str, int], Any] = {}
        """A program's last results, if its next run may write over them."""
        self._sent: dict[str, tuple[np.ndarray, jax.Array | None]] = {}
        self._drawn: defaultdict[int, deque[jax.Array]] = defaultdict(deque)
        """The last two steps' tokens, for each bucket of rows. The host has read the older, so it is written over."""
        self.looks_ahead = drafter is not None and drafter.looks_ahead
        self._tables: sampling.Tables[jax.Array] | None = None
        # Flattened once: walking the modules would cost more than a step.
        self._serve(jax.tree.leaves((model, drafter)))
        self._limits, self._groups = limits, layout.groups
        self._by_group = layout.sharding("groups")
        self._one_host = self._by_group.is_fully_addressable

    def dispatch(self, step: StepInput, masks: Callable[[], np.ndarray]) -> StepOutput:
        """If the step has grammars, `masks` is called once the trunk is queued."""
        for block in step["page_blocks"]:
            table = self.programs["assign_pages", trunk.PAGE_BLOCK](self.state.page_table, self._upload(block))
            self.state = self.state._replace(page_table=table)
        for batch in step["images"]:
            self._encode_images(batch["slots"], batch["pixels"])
        if (drafting := step["drafting"]) is not None:
            self.memory, slots = self._run_drafter("propose", drafting.shape[1], self._send("propose", drafting))
            self._keep(slots)
        variant, extras = (PLAIN, None) if step["extras"] is None else self._prepare(step["extras"])
        if step["states"] and (step["states"] != [self._final_state] or not self._one_host):
            variant = variant._replace(returns_states=True)
        output, rows = self._run_trunk(step["tokens"], step["buffer"], variant, extras), step["rows"]
        states = {index: output.states[index] if output.states else output.hidden for index in step["states"]}
        if states:
            jax.copy_to_host_async(states)
        if step["experts"] or (states and not output.states):  # The host reads these after the next dispatch.
            self._spare.pop(("trunk", step["tokens"]), None)

        raw = final = self._logits(rows, output.last_hidden)
        if step["adjusts"]:
            final = self._adjust(step["table_rows"], final, output.controls)
        if step["masks"]:
            final = self.programs["mask", rows](final, self._upload(masks()))
        if step["filters"]:
            final = self.programs["truncate" if step["top_k"] else "truncate_by_mass", rows](final, output.controls)
        draw = self.programs["draw_greedy" if step["greedy"] else "draw", rows]
        drawn = self._drawn[rows]
        spare = drawn.popleft() if len(drawn) > 1 else _zeros_from_host(self._types.recycled("draw", rows))
        self._last_tokens, tokens = draw(self._last_tokens, spare, final, output.controls)
        if output.seen is not None:
            slots, tokens = self.programs["accept", rows](self._slots(), tokens, output.controls)
            self._keep(slots)
        drawn.append(tokens)
        tokens.copy_to_host_async()
        if output.seen is not None:
            self.memory = self._run_drafter("remember", step["tokens"], output.seen)

        experts = None
        if step["experts"]:
            experts = output.experts if self._groups == 1 else self.programs["share", step["tokens"]](output.experts)
            jax.copy_to_host_async(experts)
        scores = step["output_scores"]
        output_scores = None if scores is None else self._score(scores, raw, final, output.controls, tokens)
        embeddings = self.programs["embed_rows", rows](output.last_hidden) if step["embeds"] else None
        prompt_scores = self._score_prompts(step["prompt_scores"], output.hidden)
        return StepOutput(tokens, prompt_scores, output_scores, experts, embeddings, states)

    def warm_up(self) -> None:
        """Compiles every program, and runs each trunk on padding: a GPU loads its kernels at the first launch."""
        self.programs.compile_all()
        for tokens in self._limits.token_buckets:
            buffer = np.zeros((self._groups, sum(trunk.buffer_sizes(self._limits, tokens))), np.int32)
            jax.block_until_ready(self._run_trunk(tokens, buffer))

    def unembed(self, states: np.ndarray) -> list[np.ndarray]:
        """The logits of some final hidden states."""
        most, logits = self._limits.row_buckets[-1], list[np.ndarray]()
        for start in range(0, len(states), most):
            block = states[start : start + most]
            padded = np.zeros((self._groups, most, states.shape[1]), self._types.steering.vectors.dtype)
            padded[0, : len(block)] = block
            rows = next(size for size in self._limits.row_buckets if size >= len(block))
            logits += list(np.asarray(self._logits(rows, padded))[0, : len(block)].copy())
            self._spare.pop(("logits", rows), None)
        return logits

    def module(self, draft: bool = False) -> Any:
        """A new module over the served arrays: the target's, or the draft model's if there is one."""
        if not (weights := list(self._weights)):
            raise EngineError("The engine was shut down. Create a new one, or use jaxserve.load_model.")
        model, drafter = self._types.structure.unflatten(weights)
        return getattr(drafter, "draft", None) if draft else model

    def replace(self, module: Any, draft: bool) -> None:
        leaves = jax.tree.leaves(module)
        self._serve(self._weights[: -len(leaves)] + leaves if draft else leaves + self._weights[len(leaves) :])

    def release(self) -> None:
        """Frees the pools, which no step may be using."""
        _delete((self.state.pools, self.memory and self.memory.pools, self._tables, self._steering))
        self.released, self._tables, self._steering = True, None, None

    def resume(self) -> None:
        if self.released:
            types = self._types
            pools, self.memory = jax.block_until_ready(_zeros((types.state.pools, types.memory)))
            self.state, self.released = self.state._replace(pools=pools), False

    def close(self) -> None:
        _delete((self.state, self._last_tokens, self._tables, self._guesses, self.memory, self._steering, self._lora))
        self._spare, self._sent = {}, {}
        self._drawn.clear()
        self._weights.clear()
        self._outer.clear()
        self.programs.clear()

    def _serve(self, weights: list[jax.Array]) -> None:
        self._weights, self._outer = weights, [weights[index] for index in self._types.outer]

    def _prepare(self, step: ExtrasInput) -> tuple[Variant, Extras | None]:
        """Brings the banks of adapters and of steering vectors up to date."""
        lora, embeds = step["lora"], step["embeds"]
        if lora is not None and lora.ranks != self._ranks:
            _delete(self._lora)
            self._ranks, self._lora = lora.ranks, jax.tree.map(_zeros_from_host, self._types.lora(lora.ranks))
        for slot, adapter in lora.writes if lora else ():
            filled = as_one_slot(adapter, self._types.lora(self._ranks, 1))
            self._lora = self.programs["set_adapter", 1, Variant(self._ranks)](self._lora, np.int32(slot), filled)
        for group, slot, indices, vectors, where in step["steering_rows"]:
            bank = self._steering or jax.tree.map(_zeros_from_host, self._types.steering)
            slots = np.zeros(self._groups, np.int32)  # The other groups write to their spare slot.
            row = SteeringBank(*(np.zeros((self._groups, *like.shape[2:]), like.dtype) for like in bank))
            slots[group], row.vectors[group, indices], row.where[group, : len(where)] = slot, vectors, where
            self._steering = self.programs["set_steering", 1](bank, *jax.tree.map(self._upload, (slots, row)))
        if (variant := Variant(lora.ranks if lora else (), step["steers"], embeds is not None)) == PLAIN:
            return PLAIN, None
        return variant, Extras(
            self._upload(step["rows"]),
            self._lora if lora else None,
            self._steering if step["steers"] else None,
            None if embeds is None else self._upload(embeds),
        )

    def _upload(self, array: np.ndarray, sharding: jax.sharding.Sharding | None = None) -> Any:
        """A program uploads a NumPy argument itself, and faster, unless other hosts hold part of it."""
        if self._one_host:
            return array
        return jax.make_array_from_callback(array.shape, sharding or self._by_group, array.__getitem__)

    def _encode_images(self, slots: np.ndarray, pixels: np.ndarray) -> None:
        inputs = (self._upload(array, self._types.everywhere) for array in (slots, pixels, self._normalization))
        bank = self.programs["encode_images", len(slots)](self.state.images, *inputs, self._weights)
        self.state = self.state._replace(images=bank)

    def _run_trunk(
        self, tokens: int, buffer: np.ndarray, variant: Variant = PLAIN, extras: Extras | None = None
    ) -> trunk.TrunkOutput:
        run, drafts = self.programs["trunk", tokens, variant], self._guesses and self._guesses.drafts
        spare, sent = self._take_spare("trunk", tokens), self._send("trunk", buffer)
        self.state, output = run(self.state, spare, self._last_tokens, drafts, sent, extras, self._weights)
        self._spare["trunk", tokens] = None if spare is None else output._replace(states=None)
        return output

    def _logits(self, rows: int, hidden: Any) -> jax.Array:
        spare = self._take_spare("logits", rows)
        logits = self.programs["logits", rows](spare, hidden, self._outer)
        self._spare["logits", rows] = None if spare is None else logits
        return logits

    def _take_spare(self, name: str, size: int) -> Any:
        spare = self._spare.pop((name, size), None)
        return jax.tree.map(_zeros_from_host, self._types.recycled(name, size)) if spare is None else spare

    def _send(self, name: str, buffer: np.ndarray) -> Any:
        """A decode step is the same as the one before until a request ends or takes a page, so it is uploaded once."""
        sent, held = self._sent.get(name, (np.zeros(0), None))
        if not np.array_equal(buffer, sent):
            self._sent[name] = buffer, None
            return self._upload(buffer)
        if held is None:
            self._sent[name] = buffer, jax.make_array_from_callback(buffer.shape, self._by_group, buffer.__getitem__)
        return self._sent[name][1]

    def _slots(self) -> speculation.Slots:
        return speculation.Slots(self.state.lengths, self._last_tokens, self._guesses)

    def _keep(self, slots: speculation.Slots) -> None:
        self.state, (_, self._last_tokens, self._guesses) = self.state._replace(lengths=slots.lengths), slots

    def _run_drafter(self, name: str, size: int, step: Any) -> Any:
        return self.programs[name, size](self.memory, self._slots(), self.state.page_table, step, self._outer)

    def _adjust(self, table_rows: list[list[Any]], logits: jax.Array, controls: jax.Array) -> jax.Array:
        if self._tables is None:  # From the host, since making them on the device would be a compilation.
            self._tables = jax.tree.map(_zeros_from_host, self._types.tables)
        for group, slot, ids, *entries in table_rows:
            slots = np.zeros(self._groups, np.int32)  # The other groups write to their spare slot.
            row = sampling.Tables(*(np.zeros((self._groups, logits.shape[2]), e.dtype) for e in entries))
            slots[group], (row.history[group, ids], row.bias[group, ids]) = slot, entries
            self._tables = self.programs["set_table_row", 1](self._tables, *jax.tree.map(self._upload, (slots, row)))
        adjust = self.programs["adjust", logits.shape[1]]
        self._tables, logits = adjust(self._tables, logits, controls, self._last_tokens, self._guesses)
        return logits

    def _score_prompts(self, blocks: list[PromptInput], hidden: jax.Array) -> list[ScoreOutput]:
        queued: list[ScoreOutput] = []
        for block in blocks:
            if len(queued) > 1:  # Blocks that are queued hold their logits, so keep at most two.
                queued[-2].chosen.block_until_ready()
            taken = self.programs["take_rows", hidden.shape[1]](hidden, self._upload(block["indices"]))
            logits = self._logits(block["targets"].shape[1], taken)
            raw_mode = self._upload(np.zeros((*block["indices"].shape, sampling.CONTROLS_WIDTH), np.int32))
            targets = self._upload(block["targets"], self._types.everywhere)
            queued.append(self._score(block, logits, logits, raw_mode, targets))
        return queued

    def _score(self, wanted: ScoreInput, raw: jax.Array, final: jax.Array, controls: Any, tokens: Any) -> ScoreOutput:
        rows = raw.shape[1]
        logprobs, chosen = self.programs["normalize", rows](raw, final, controls, tokens)
        top = self.programs["top_logprobs", rows](logprobs) if wanted["top"] else None
        picked = [self.programs["pick_logprobs", rows](logprobs, self._upload(ids)) for ids in wanted["picks"]]
        jax.copy_to_host_async((chosen, top, picked))
        return ScoreOutput(tokens, chosen, top, picked)


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), types)


def _delete(arrays: Any) -> None:
    """Frees them now, even if a stored exception still refers to them."""
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()


def _zeros_from_host(like: jax.ShapeDtypeStruct) -> jax.Array:
    shape = like.sharding.shard_shape(like.shape)
    shards = [jax.device_put(np.zeros(shape, like.dtype), device) for device in like.sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)
