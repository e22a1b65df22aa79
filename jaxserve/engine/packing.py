"""From the groups' scheduled steps to plain arrays and flags: all that any host needs to run the step.

Every array is new, since on a CPU the device may alias it, and has a leading axis of groups.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxserve.engine import sampling, trunk
from jaxserve.engine.adapters import Adapters, AdapterSlots, LoraInput
from jaxserve.engine.image_bank import ImageBank, ImageBatch
from jaxserve.engine.limits import Limits
from jaxserve.engine.pages import ImageSpan
from jaxserve.engine.request import Request
from jaxserve.engine.scheduler import Row, Step

type Scored = list[list[Request | None]]
"""For each group and each row of a block of logprobs, the request that wants it."""


class ScoreInput(TypedDict):
    top: bool
    picks: list[np.ndarray]


class PromptInput(ScoreInput):
    indices: np.ndarray
    targets: np.ndarray


class ExtrasInput(TypedDict):
    rows: np.ndarray
    lora: LoraInput | None
    steers: bool
    steering_rows: list[list[Any]]
    """Group, slot, and a `Steering`'s fields."""
    embeds: np.ndarray | None


class StepInput(TypedDict):
    tokens: int
    rows: int
    buffer: np.ndarray
    page_blocks: list[np.ndarray]
    """Page updates that do not fit in the buffer, as a long cached prefix's, or that a draft needs before the trunk."""
    drafting: np.ndarray | None
    """The buffer's rows for the requests that draft."""
    table_rows: list[list[Any]]
    """Group, slot, token ids, and those ids' entries in `sampling.Tables`."""
    adjusts: bool
    masks: bool
    """Some row has a grammar. Its mask depends on the step before, so it follows later."""
    filters: bool
    top_k: bool
    greedy: bool
    experts: bool
    embeds: bool
    states: list[int]
    """The hidden states to read."""
    extras: ExtrasInput | None
    images: list[ImageBatch]
    prompt_scores: list[PromptInput]
    output_scores: ScoreInput | None


class PackedStep(NamedTuple):
    input: StepInput
    scored_prompts: list[Scored]
    scored_outputs: Scored
    sampled: list[list[Row[Request]]]
    """For each group and each row of the head, the step's row."""


class Packer:
    def __init__(self, limits: Limits, vocab_size: int, adapters: Adapters) -> None:
        self._limits, self._vocab_size = limits, vocab_size
        self.images, self._adapters = ImageBank(limits.image_slots), AdapterSlots(limits.lora_slots, adapters)
        self._token_buckets, self._row_buckets = limits.token_buckets, limits.row_buckets

    def pack(self, steps: Sequence[Step[Request]]) -> PackedStep:
        """All groups are padded to the sizes of the busiest."""
        tokens = _bucket(self._token_buckets, (sum(row.size for row in step.rows) for step in steps))
        sampled = [_sampled(step) if self._limits.drafts else step.rows for step in steps]
        rows = _bucket(self._row_buckets, map(len, sampled))
        drafts = any(len(own) > len(step.rows) for own, step in zip(sampled, steps, strict=True))
        buffer = np.zeros((len(steps), sum(trunk.buffer_sizes(self._limits, tokens))), np.int32)
        images = []
        if self._limits.image_slots:
            images = self.images.hold([image for step in steps for row in step.rows for image in _images_in(row)])
        overflow = [self._fill(*pair, tokens, drafts) for pair in zip(buffer, steps, strict=True)]
        requests = [row.sequence for step in steps for row in step.rows]
        # Samples of one call mostly share their parameters, so look at each set once.
        params = {id(request.params): request.params for request in requests}.values()
        adjusts = any(p.adjusts for p in params)

        prompts: list[tuple[PromptInput, Scored]] = []
        outputs: Scored = []
        if any(request.logprobs for request in requests):
            prompts = self._prompt_blocks(steps)
            outputs = [[r.sequence if r.yields_token and r.sequence.logprobs else None for r in own] for own in sampled]
        step = StepInput(
            tokens=tokens,
            rows=rows,
            buffer=buffer,
            page_blocks=[_padded(block, trunk.PAGE_BLOCK, 4) for block in _blocks(overflow, trunk.PAGE_BLOCK)],
            drafting=self._drafting(buffer, tokens) if drafts else None,
            table_rows=[self._table_row(r) for s in steps for r in s.rows if adjusts and _starts_adjusting(r)],
            adjusts=adjusts,
            masks=any(p.grammar for p in params),
            filters=any(p.filters for p in params),
            top_k=any(p.filters and p.top_k > 0 for p in params),
            greedy=all(p.greedy for p in params),
            experts=any(request.routed for request in requests),
            embeds=any(request.embeds for request in requests),
            states=sorted({index for request in requests if request.looking for index in request.looking.states}),
            extras=self._extras(steps, tokens)
            if any(r.adapter or r.steering or r.input_embeds is not None for r in requests)
            else None,
            images=images,
            prompt_scores=[block for block, _ in prompts],
            output_scores=_score_input(outputs, rows) if any(map(any, outputs)) else None,
        )
        return PackedStep(step, [scored for _, scored in prompts], outputs, sampled)

    def _fill(
        self, buffer: np.ndarray, step: Step[Request], tokens: int, drafts: bool
    ) -> list[tuple[int, int, int, int]]:
        """Writes one group's buffer. Returns its page updates if they have to be made before the trunk runs."""
        if not step.rows:
            return []
        views = trunk.split_buffer(buffer, self._limits, tokens)
        heads: list[int] = []
        offset = 0
        for row in step.rows:
            request, start, size, _ = row
            if prefills := start < request.prefill_end:
                views.ids[offset : offset + size] = request.tokens[start : start + size]
                for image in _images_in(row):
                    first, count = offset + image.start - start, image.end - image.start
                    views.ids[first : first + count] = ~(self.images[image] * count + np.arange(count))
            after = request.tokens[start + size] if start + size < request.prefill_end else trunk.FROM_SLOT
            heads += (request.slot, size, start if prefills else trunk.FROM_SLOT, request.rope_length, after)
            offset += size
        views.rows[: len(step.rows), :5] = np.reshape(heads, (-1, 5))
        views.rows[: len(step.rows), 5:] = [row.sequence.settings for row in step.rows]
        if drafts or len(step.page_updates) > len(views.page_updates):
            return step.page_updates
        if step.page_updates:
            views.page_updates[: len(step.page_updates)] = step.page_updates
        return []

    def _drafting(self, buffer: np.ndarray, tokens: int) -> np.ndarray:
        rows = [trunk.split_buffer(own, self._limits, tokens).rows for own in buffer]
        chosen = [own[(own[:, 1] > 1) & (own[:, 2] == trunk.FROM_SLOT)].tolist() for own in rows]
        return _padded(chosen, _bucket(self._limits.drafting_buckets, map(len, chosen)), trunk.ROW_WIDTH)

    def _extras(self, steps: Sequence[Step[Request]], tokens: int) -> ExtrasInput:
        requests = [row.sequence for step in steps for row in step.rows]
        adapters = list(dict.fromkeys(request.adapter for request in requests if request.adapter))
        lora, embeds = self._adapters.hold(adapters) if adapters else None, None
        for group, step in enumerate(steps):
            offset = 0
            for request, start, size, _ in step.rows:
                if request.input_embeds is not None and len(given := request.input_embeds[start : start + size]):
                    embeds = np.zeros((len(steps), tokens, given.shape[1]), np.float32) if embeds is None else embeds
                    embeds[group, offset : offset + len(given)] = given
                offset += size
        rows = [[(self._adapters[r.adapter], r.steering is not None) for r, *_ in step.rows] for step in steps]
        starting = [row.sequence for step in steps for row in step.rows if row.fresh]
        return ExtrasInput(
            rows=_padded(rows, min(tokens, self._limits.max_running), 2),
            lora=lora,
            steers=any(request.steering for request in requests),
            steering_rows=[[r.group, r.slot, *r.steering] for r in starting if r.steering],
            embeds=embeds,
        )

    def _table_row(self, row: Row[Request]) -> list[Any]:
        r = row.sequence
        history, bias = sampling.table_row(r.params, r.tokens, r.prompt_length, r.stop_ids, self._vocab_size)
        ids = np.flatnonzero((history != 0) | (bias != 0))
        return [r.group, r.slot, ids, history[ids], bias[ids]]

    def _prompt_blocks(self, steps: Sequence[Step[Request]]) -> list[tuple[PromptInput, Scored]]:
        """In blocks of rows, so that a long prompt never has a tokens x vocabulary array."""
        wanted: list[list[tuple[Request, int, int]]] = [[] for _ in steps]
        for own, step in zip(wanted, steps, strict=True):
            offset = 0
            for request, start, size, _ in step.rows:
                positions = request.positions_to_score(start + size)
                own += [(request, offset + p - start, request.tokens[p + 1]) for p in positions]
                offset += size
        most, blocks = self._row_buckets[-1], []
        for block in _blocks(wanted, most):
            size = _bucket(self._row_buckets, map(len, block))
            requests, indices, targets = ([[entry[n] for entry in own] for own in block] for n in range(3))
            scores = _score_input(requests, size)
            blocks.append(
                (PromptInput(**scores, indices=_padded(indices, most), targets=_padded(targets, size)), requests)
            )
        return blocks


def _sampled(step: Step[Request]) -> list[Row[Request]]:
    return [row for row in step.rows for _ in range(row.size if row.decodes else 1)]


def _images_in(row: Row[Request]) -> list[ImageSpan]:
    return [image for image in row.sequence.images if row.start <= image.start < row.start + row.size]


def _starts_adjusting(row: Row[Request]) -> bool:
    return row.fresh and row.sequence.params.adjusts


def _score_input(scored: Scored, rows: int) -> ScoreInput:
    options = {(g, i): r.logprobs for g, own in enumerate(scored) for i, r in enumerate(own) if r and r.logprobs}
    count = -(-max(len(option.ids) for option in options.values()) // sampling.PICK_WIDTH)
    ids = np.zeros((len(scored), rows, count * sampling.PICK_WIDTH), np.int32)
    for place, option in options.items():
        ids[*place, : len(option.ids)] = option.ids
    return ScoreInput(top=any(o.top for o in options.values()), picks=np.split(ids, count, -1) if count else [])


def _bucket(buckets: list[int], sizes: Iterable[int]) -> int:
    return buckets[bisect.bisect_left(buckets, max(sizes))]


def _blocks(groups: Sequence[Sequence[Any]], size: int) -> Iterable[tuple[Sequence[Any], ...]]:
    """The first `size` entries of every group, then the next, until the longest is done."""
    return itertools.zip_longest(*(itertools.batched(own, size) for own in groups), fillvalue=())


def _padded(groups: Sequence[Sequence[Any]], *shape: int) -> np.ndarray:
    array = np.zeros((len(groups), *shape), np.int32)
    for target, own in zip(array, groups, strict=True):
        if own:
            target[: len(own)] = own
    return array
