"""From the groups' batches to plain arrays and flags: all that any host needs to run the step.

Every array is new, since on a CPU the device may alias it, and has a leading axis of groups.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxserve.engine.adapters import Adapters
from jaxserve.engine.hooks import LoadedHooks
from jaxserve.engine.requests.collector import Collector
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.pacing import Kind
from jaxserve.engine.scheduling.scheduler import Batch, Row
from jaxserve.engine.step.banks import AdapterSlots, ImageBatch, ImageRows, LoraInput
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.programs import drafting, sampling, trunk
from jaxserve.engine.step.programs.advance import LogitHook, Rounds, Switches
from jaxserve.models.layers.decoder import HEAD
from jaxserve.models.sites import LOGITS
from jaxserve.text.grammars import Constraint

type Scored = list[list[Sample | None]]
"""For each group and each row of a block of logprobs, the request that wants it."""


class ScoreInput(TypedDict):
    top: bool
    picks: list[np.ndarray]


class PromptInput(ScoreInput):
    indices: np.ndarray
    targets: np.ndarray
    logit_hooks: list[LogitHook]


class VariantInput(TypedDict):
    rows: np.ndarray
    lora: LoraInput | None
    steers: bool
    steering_rows: list[list[Any]]
    """Group, slot, and a `Steering`'s fields."""
    embeds: np.ndarray | None
    """Given in place of ids."""
    hooks: list[LoadedHooks]
    """Only on one host."""
    captured: list[str]


class StepInput(Switches):
    steps: int
    """Above 1, it is a `loop`."""
    upload: np.ndarray
    page_blocks: list[np.ndarray]
    """Page updates that do not fit in the upload, as a long cached prefix's, or that a draft needs before the trunk."""
    drafting: np.ndarray | None
    """For each request that has drafts, its row of the upload and then what its grammar forces."""
    depth: int
    """The tokens that the drafter guesses for those."""
    penalty_rows: list[list[Any]]
    """Group, slot, token ids, and those ids' entries in `PenaltyTables`."""
    experts: bool
    embeddings: bool
    """Whether some request wants its routed experts, or its last state as an embedding."""
    states: list[int]
    """The hidden states to read."""
    variant: VariantInput | None
    logit_hooks: list[LogitHook]
    images: list[ImageBatch]
    prompt_scores: list[PromptInput]
    output_scores: ScoreInput | None


class PackedStep(NamedTuple):
    input: StepInput
    scored_prompts: list[Scored]
    scored_outputs: Scored
    sampled: list[list[Row[Sample]]]
    """For each group and each row of the head, the step's row."""
    is_stopgap: bool
    """It is padded to a larger bucket, since its own is not compiled yet."""

    def constraints(self, proposed: Any) -> tuple[dict[tuple[int, int], Constraint], dict[Sample, Constraint]]:
        """The state of the grammar for each group and row of the head that has one, and each request's own.

        It waits for the drafts that were `proposed` only if a grammar needs them.
        """
        by_place, owners = dict[tuple[int, int], Constraint](), {}
        for group, rows in enumerate(self.sampled):
            drafted = 0
            for place, row in enumerate(rows):
                if place and row is rows[place - 1]:
                    continue
                sample, has_drafts = row.sequence, row.decodes and row.size > 1
                if (own := sample.collector.constraint) and row.yields_token and not sample.ended:
                    owners[sample] = own
                    drafts = np.asarray(proposed)[group, drafted, : row.size - 1].tolist() if has_drafts else []
                    by_place |= {(group, n): each for n, each in enumerate((own, *own.after_each(drafts)), place)}
                drafted += has_drafts
        return by_place, owners


class Packer:
    def __init__(self, programs: CompiledPrograms, adapters: Adapters) -> None:
        self._programs, self._vocab_size = programs, programs.shapes.config.vocab_size
        self._limits = limits = programs.shapes.limits
        self.images = ImageRows(limits.images, limits.image_rows)
        self._adapters = AdapterSlots(limits.lora_slots, adapters)
        self._hooks, self._captured = list[LoadedHooks](), list[str]()
        self._token_buckets, self._row_buckets = limits.token_buckets, limits.row_buckets
        self._depths, self._drafting_buckets = limits.depths, limits.drafting_buckets

    def ready_depths(self, requests: int, most: int) -> tuple[int, list[int]]:
        """The bucket of so many requests, and the depths up to `most` that they can draft to without a wait."""
        rows = _bucket(self._drafting_buckets, [requests])
        ready = [n for n in self._depths if n <= most and self._programs.needs_no_wait(drafting.PROPOSE[n], rows)]
        return _bucket(self._token_buckets, [requests]), ready

    def kind_of(self, batches: Sequence[Batch[Sample]], depth: int) -> Kind | None:
        """None unless every row decodes, and the longest has drafts to that depth."""
        if not all(batch.rows[-1].decodes for batch in batches if batch.rows):  # Prompts' rows come last.
            return None
        if self._depths and max(row.size for batch in batches for row in batch.rows) != 1 + depth:
            return None
        return Kind(_bucket(self._token_buckets, (len(batch.rows) for batch in batches)), depth)

    def has_loop(self, batches: Sequence[Batch[Sample]], steps: int, depth: int) -> bool:
        """Whether these decode rows can take so many steps in one dispatch, and the program for that is ready.

        A loop is one program, and in deterministic mode a drafter cannot be a part of that.
        """
        rows = [row for batch in batches for row in batch.rows]
        if self._depths and self._programs.shapes.ops.deterministic:
            return False
        if not all(row.sequence.is_plain and row.size == 1 + depth for row in rows):
            return False
        samples, requests = [row.sequence for row in rows], max(len(batch.rows) for batch in batches)
        buckets = (_bucket(each, [requests * (1 + depth)]) for each in (self._token_buckets, self._row_buckets))
        switches, scores = _switches(samples, *buckets), any(sample.request.logprobs for sample in samples)
        rounds = Rounds(depth, _bucket(self._drafting_buckets, [requests]) if depth else 0) if self._depths else None
        return self._programs.has_loop(switches, steps, rounds, scores=scores)

    def pack(self, batches: Sequence[Batch[Sample]], depth: int = 0) -> PackedStep:
        """All groups are padded to the sizes of the busiest."""
        samples, steps = [row.sequence for batch in batches for row in batch.rows], batches[0].steps
        special = [sample for sample in samples if not sample.is_plain]
        requests, collectors = [sample.request for sample in special], [sample.collector for sample in special]
        tapped = [collector for collector in collectors if collector.sites]
        self._choose_taps(tapped)
        varies = tapped or any(r.adapter or r.steering or r.input_embeds is not None for r in requests)

        sampled = [_sampled(batch.rows) if self._limits.drafts else batch.rows for batch in batches]
        tokens = least = _bucket(self._token_buckets, (sum(row.size for row in batch.rows) for batch in batches))
        rows = _bucket(self._row_buckets, map(len, sampled))
        if steps == 1:
            tokens = tokens if varies else self._programs.bucket(self._programs.by_tokens, self._token_buckets, tokens)
            rows = self._programs.bucket(self._programs.by_rows, self._row_buckets, rows)
        switches = _switches(samples, tokens, rows)
        drafts = any(len(own) > len(batch.rows) for own, batch in zip(sampled, batches, strict=True))
        upload = np.zeros((len(batches), sum(trunk.upload_sizes(self._limits, tokens))), np.int32)
        images = []
        if self._limits.images is not None:
            images = self.images.hold([image for batch in batches for row in batch.rows for image in row.images])
        overflow = [self._fill(*pair, tokens, drafts) for pair in zip(upload, batches, strict=True)]
        if drafts and steps > 1:  # Each round is a row of its own.
            sampled = [_sampled([Row(*row) for row in batch.rows for _ in range(steps)]) for batch in batches]
        elif steps > 1:
            sampled = [[row for row in own for _ in range(steps)] for own in sampled]

        prompts: list[tuple[PromptInput, Scored]] = []
        outputs: Scored = []
        if any(sample.request.logprobs for sample in samples):
            prompts = self._prompt_blocks(batches)
            outputs = [[row.sequence if _scores_output(row) else None for row in own] for own in sampled]
        step = StepInput(
            **switches,
            steps=steps,
            upload=upload,
            page_blocks=[_padded(block, trunk.PAGE_BLOCK, 4) for block in _blocks(overflow, trunk.PAGE_BLOCK)],
            drafting=self._drafting(batches, upload, tokens) if drafts else None,
            depth=depth * drafts,
            penalty_rows=[
                self._penalty_row(r)
                for batch in batches
                for r in batch.rows
                if switches["adjusts"] and _starts_adjusting(r)
            ],
            experts=any(collector.routed for collector in collectors),
            embeddings=any(request.returns_embedding for request in requests),
            states=sorted({index for each in collectors if each.captures for index in each.captures.states}),
            variant=self._variant(batches, tokens) if varies else None,
            logit_hooks=_logit_hooks([[row.sequence for row in own] for own in sampled], rows) if varies else [],
            images=images,
            prompt_scores=[block for block, _ in prompts],
            output_scores=_score_input(outputs, rows * steps) if any(map(any, outputs)) else None,
        )
        return PackedStep(step, [scored for _, scored in prompts], outputs, sampled, tokens > least)

    def _choose_taps(self, tapped: list[Collector]) -> None:
        """Each choice is a program, so a step keeps the last one's for as long as that has all that it needs."""
        hooks = dict.fromkeys(each.request.hooks for each in tapped if each.request.hooks)
        captured = {site for each in tapped if each.sites for site in each.sites.from_trunk}
        if not (tapped and hooks.keys() <= {*self._hooks} and captured <= {*self._captured}):
            self._hooks, self._captured = sorted(hooks, key=lambda each: each.code.digest), sorted(captured)

    def _fill(
        self, upload: np.ndarray, batch: Batch[Sample], tokens: int, drafts: bool
    ) -> list[tuple[int, int, int, int]]:
        """Writes one group's upload. Returns its page updates if they have to be made before the trunk runs."""
        if not batch.rows:
            return []
        views = trunk.split_upload(upload, self._limits, tokens)
        heads: list[int] = []
        offset = 0
        for row in batch.rows:
            sample, start, size, _ = row
            if prefills := start < sample.prefill_end:
                views.ids[offset : offset + size] = sample.tokens[start : start + size]
            shift = self._place_images(views, offset, row) if sample.images else 0
            after = sample.tokens[start + size] if start + size < sample.prefill_end else trunk.FROM_SLOT
            heads += (sample.slot, size, start if prefills else trunk.FROM_SLOT, sample.rope_length, shift, after)
            offset += size
        views.rows[: len(batch.rows), : trunk.ROW_HEAD] = np.reshape(heads, (-1, trunk.ROW_HEAD))
        views.rows[: len(batch.rows), trunk.ROW_HEAD :] = [row.sequence.request.settings for row in batch.rows]
        for index, (restores, saves) in enumerate(batch.moves):
            if restores or saves:
                views.moves[index, : 1 + 2 * len(saves)] = (restores, *itertools.chain(*saves))
        if drafts or len(batch.page_updates) > len(views.page_updates):
            return batch.page_updates
        if batch.page_updates:
            views.page_updates[: len(batch.page_updates)] = batch.page_updates
        return []

    def _place_images(self, views: trunk.Upload[np.ndarray], offset: int, row: Row[Sample]) -> int:
        """For a row that begins at `offset` in the step. Returns its `RowColumns.rope_shifts`."""
        sample, start, size, _ = row
        for image in row.images:
            first, end = max(image.start, start), min(image.end, start + size)
            span = slice(offset + first - start, offset + end - start)
            views.ids[span] = ~self.images[image][first - image.start : end - image.start]
            if image.whole:
                views.offsets[span, 0] = np.arange(end - first)[::-1]
        if (offsets := sample.rope_offsets) is None:
            return 0
        views.offsets[offset : offset + size] = offsets.take(range(start, start + size), 0, mode="clip")
        return offsets[-1, 0]

    def _drafting(self, batches: Sequence[Batch[Sample]], upload: np.ndarray, tokens: int) -> np.ndarray:
        chosen = [[n for n, row in enumerate(batch.rows) if row.size > 1 and row.decodes] for batch in batches]
        width, head = drafting.row_width(self._limits), trunk.ROW_WIDTH
        array = np.zeros((len(batches), _bucket(self._drafting_buckets, map(len, chosen)), width), np.int32)
        for target, batch, own, numbers in zip(array, batches, upload, chosen, strict=True):
            target[: len(numbers), :head] = trunk.split_upload(own, self._limits, tokens).rows[numbers]
            for place, sample in enumerate(batch.rows[number].sequence for number in numbers):
                if forced := sample.forced[: width - head - 2]:
                    target[place, head : head + 2 + len(forced)] = (len(sample.tokens), len(forced), *forced)
        return array

    def _variant(self, batches: Sequence[Batch[Sample]], tokens: int) -> VariantInput:
        requests = [row.sequence.request for batch in batches for row in batch.rows]
        adapters = list(dict.fromkeys(request.adapter for request in requests if request.adapter))
        lora, embeds = self._adapters.hold(adapters) if adapters else None, None
        for group, batch in enumerate(batches):
            offset = 0
            for sample, start, size, _ in batch.rows:
                whole = sample.request.input_embeds
                if whole is not None and len(given := whole[start : start + size]):
                    embeds = np.zeros((len(batches), tokens, given.shape[1]), np.float32) if embeds is None else embeds
                    embeds[group, offset : offset + len(given)] = given
                offset += size
        numbers: dict[LoadedHooks | None, int] = {hooks: number for number, hooks in enumerate(self._hooks)}
        rows = [
            [
                (self._adapters[s.adapter], bool(s.request.steering), numbers.get(s.request.hooks, -1))
                for s, *_ in batch.rows
            ]
            for batch in batches
        ]
        starting = [row.sequence for batch in batches for row in batch.rows if row.fresh]
        return VariantInput(
            rows=_padded(rows, min(tokens, self._limits.max_running), 3),
            lora=lora,
            steers=any(request.steering for request in requests),
            steering_rows=[[s.group, s.slot, *s.request.steering] for s in starting if s.request.steering],
            embeds=embeds,
            hooks=self._hooks,
            captured=self._captured,
        )

    def _penalty_row(self, row: Row[Sample]) -> list[Any]:
        sample, request = row.sequence, row.sequence.request
        history, bias = sampling.penalty_row(
            request.params, sample.tokens, len(request.prompt), request.stop_ids, self._vocab_size
        )
        ids = np.flatnonzero((history != 0) | (bias != 0))
        return [sample.group, sample.slot, ids, history[ids], bias[ids]]

    def _prompt_blocks(self, batches: Sequence[Batch[Sample]]) -> list[tuple[PromptInput, Scored]]:
        """In blocks of rows, so that a long prompt never has a tokens x vocabulary array."""
        wanted: list[list[tuple[Sample, int, int]]] = [[] for _ in batches]
        for own, batch in zip(wanted, batches, strict=True):
            offset = 0
            for sample, start, size, _ in batch.rows:
                positions = sample.positions_to_score(start + size)
                own += [(sample, offset + p - start, sample.tokens[p + 1]) for p in positions]
                offset += size
        most, blocks = self._row_buckets[-1], []
        for block in _blocks(wanted, most):
            size = _bucket(self._row_buckets, map(len, block))
            samples, indices, targets = ([[entry[n] for entry in own] for own in block] for n in range(3))
            scores = _score_input(samples, size)
            blocks.append(
                (
                    PromptInput(
                        **scores,
                        indices=_padded(indices, most),
                        targets=_padded(targets, size),
                        logit_hooks=_logit_hooks(samples, size),
                    ),
                    samples,
                )
            )
        return blocks


def _switches(samples: list[Sample], tokens: int, rows: int) -> Switches:
    # Samples of one call mostly share their parameters, so look at each set once.
    params = {id(sample.request.params): sample.request.params for sample in samples}.values()
    return Switches(
        tokens=tokens,
        rows=rows,
        adjusts=any(p.adjusts for p in params),
        masks=any(sample.collector.constraint for sample in samples),
        filters=any(p.filters for p in params),
        top_k=any(p.filters and p.top_k > 0 for p in params),
        greedy=all(p.greedy for p in params),
    )


def _sampled(rows: list[Row[Sample]]) -> list[Row[Sample]]:
    return [row for row in rows for _ in range(row.size if row.decodes else 1)]


def _logit_hooks(samples: Sequence[Sequence[Sample]], rows: int) -> list[LogitHook]:
    """Adapters' own heads come first."""
    requests = [sample.request for own in samples for sample in own]
    found: list[Any] = [request.adapter for request in requests if request.adapter and HEAD in request.adapter.own]
    found += [request.hooks for request in requests if request.hooks and LOGITS in request.hooks.code.at]
    return [
        (each, _padded([[each in (s.request.adapter, s.request.hooks) for s in own] for own in samples], rows))
        for each in dict.fromkeys(found)
    ]


def _starts_adjusting(row: Row[Sample]) -> bool:
    return row.fresh and row.sequence.request.params.adjusts


def _scores_output(row: Row[Sample]) -> bool:
    return row.yields_token and row.sequence.request.logprobs is not None


def _score_input(scored: Scored, rows: int) -> ScoreInput:
    options = {
        (group, row): sample.request.logprobs
        for group, own in enumerate(scored)
        for row, sample in enumerate(own)
        if sample and not sample.is_plain and sample.request.logprobs
    }
    count = -(-max((len(option.ids) for option in options.values()), default=0) // sampling.PICK_WIDTH)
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
