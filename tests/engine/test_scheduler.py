"""The scheduler and the page cache as a state machine, against a model of what the device would hold. No JAX."""

import random
from collections import Counter, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxserve.engine.scheduling.pages import Holder, PageCache, PoolKind, window_pages
from jaxserve.engine.scheduling.scheduler import Drafting, Scheduler, Sequence
from jaxserve.engine.scheduling.snapshots import SnapshotCache
from jaxserve.images.prompts import ImageSpan
from jaxserve.kernels.states import MOST_SAVES


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.integers(1, 4),
        pages=st.integers(3, 14),
        windows=st.sampled_from([[None], [None, 5], [3], [None, 1, 8]]),
        chunk=st.integers(1, 9),
        max_running=st.integers(1, 4),
        reuse=st.sampled_from([True, True, False]),
        image=st.sampled_from([0, 0, 2, 3]),
        drafting=st.sampled_from([(0, 0, 0), (0, 0, 0), (1, 4, 4), (3, 2, 6), (6, 4, 9)]),
        ahead=st.booleans(),
        snapshots=st.sampled_from([None, None, None, 0, 1, 3, 9]),
    )
    def build(self, page_size, pages, windows, chunk, max_running, reuse, image, drafting, ahead, snapshots):
        self.image, chunk = image, max(chunk, image)
        self.ahead, self.step_tokens = ahead and not image, max(chunk, max_running + image + drafting[2])
        self.lengths, self.luck = {}, random.Random(pages)
        self.depths = [*range(drafting[0] + 1), drafting[0]]
        kinds = [PoolKind(pages if w is None else min(pages, window_pages(w, chunk, page_size)), w) for w in windows]
        self.cache, self.states = PageCache(kinds, page_size, reuse, self.ahead), {}
        if snapshots is not None:
            self.cache = SnapshotCache(kinds, page_size, snapshots, reuse, self.ahead)
        self.scheduler = Scheduler(self.cache, max_running, chunk, self.step_tokens, Drafting(*drafting))
        self.capacity, self.chunk, self.max_running = pages * page_size, chunk, max_running
        self.sequences, self.in_flight = [], deque()
        self.table, self.memory = {}, {}  # What the device holds. A token's entry stands for all that it depends on.

    @rule(data=st.data(), salt=st.sampled_from([b"", b"", b"x"]))
    def arrive(self, data, salt):
        shared = data.draw(st.sampled_from([[], *(s.tokens for s in self.sequences)]))
        tokens = (
            shared[: data.draw(st.integers(0, 60))] + data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=20))
        )[: self.capacity]
        max_length = data.draw(st.integers(len(tokens), self.capacity))
        starts = range(0, len(tokens) - self.image, self.image + 1) if self.image else ()
        images = [
            ImageSpan(s, s + self.image, data.draw(st.sampled_from([b"a", b"a", b"b"]))) for s in starts if tokens[s]
        ]
        priority = data.draw(st.sampled_from([0, 0, 0, 1, -1]))
        restart_at = data.draw(st.none() | st.integers(len(tokens), self.capacity))
        lengths = {"max_length": max_length, "reach": data.draw(st.sampled_from([0, self.capacity]))}
        self.sequences.append(
            Sequence(tokens, salt, images=images, restart_at=restart_at, priority=priority, **lengths)
        )
        self.scheduler.add(self.sequences[-1])

    @precondition(lambda self: any(not s.ended for s in self.sequences))
    @rule(data=st.data())
    def abort(self, data):
        sequence = data.draw(st.sampled_from([s for s in self.sequences if not s.ended]))
        if data.draw(st.booleans()):
            self.cache.retract(sequence)
        self.scheduler.end(sequence, aborted=True)

    @rule()
    def flush(self):
        self.cache.flush()

    @rule(turns=st.integers(1, 8), stop=st.booleans())
    def run(self, turns, stop):
        for turn in range(turns):
            self.turn(stop and turn == 0)
            self.pages_are_accounted_for()

    def turn(self, stop=False):
        """As the worker does: dispatch one step, then read the one before."""
        step, steps = self.scheduler.schedule(None, self.luck.choice(self.depths)), self.luck.choice([1, 2, 4])
        if step is not None and steps > 1:
            step = self.scheduler.lengthened(step, steps if self.scheduler.has_room_for(step, steps) else 1)
        earlier = self.in_flight.popleft() if self.in_flight else None
        if step is not None:
            kept = [self.execute(step, turn) for turn in range(step.steps)]
            self.in_flight.append((step, list(map(sum, zip(*kept, strict=True)))))
        if earlier is not None:
            earlier, accepted = earlier
            for row in (row for row, count in zip(earlier.rows, accepted, strict=True) for _ in range(count)):
                sequence = row.sequence
                if not sequence.ended and row.start + row.size >= sequence.prefill_end:
                    if row.yields_token:
                        sequence.tokens.append(len(sequence.tokens) % 2)
                    if stop or len(sequence.tokens) == sequence.max_length:
                        self.scheduler.end(sequence)
            self.scheduler.complete(earlier)
        return step is not None or earlier is not None

    def execute(self, step, turn):
        """Returns how many tokens each row gives. Drafts past those are wrong, and so is what they store."""
        assert sum(row.size for row in step.rows) <= self.step_tokens
        assert sum(row.size for row in step.rows if not row.decodes) <= self.chunk
        assert len({row.sequence.slot for row in step.rows}) == len(step.rows) <= self.max_running
        self.table |= {(kind, slot, index): page for kind, slot, index, page in step.page_updates}
        size = self.cache.page_size
        starts = [self.lengths[row.sequence.slot] if row.decodes else row.start for row in step.rows]
        kept = [self.luck.randint(1, row.size) if row.decodes else row.size for row in step.rows]
        written = [snapshot for moves in step.moves for _, snapshot in moves.saves]
        assert len(set(written)) == len(written) and not {moves.restores for moves in step.moves} & {*written}
        for reading in (False, True):
            for number, (sequence, bound, count, _) in enumerate(step.rows):
                start, right = starts[number], kept[number]
                assert count > 0 and not sequence.ended and start <= bound + turn * count
                assert all(sequence.cut_before(edge) == edge for edge in (start, start + count))
                assert start + count <= min(sequence.restart_at or 10**9, sequence.reach or sequence.max_length)
                self.lengths[sequence.slot] = start + right
                tokens = [*sequence.tokens, *(place % 2 for place in range(len(sequence.tokens), start + count + 1))]
                for image in sequence.images:
                    tokens[image.start] = (tokens[image.start], image.digest)
                if step.moves and reading:
                    self.advance_state(sequence, step.moves[number], tokens, start, right, count)
                for kind, pool in enumerate(self.cache.pools):
                    first = max(start - (pool.window or 10**9) + 1, 0) if reading else start
                    for position in range(first, start + count):
                        address = (kind, self.table[kind, sequence.slot, position // size], position % size)
                        entry = (sequence.salt, tokens[: position + 1 + self.ahead]) if position < start + right else 0
                        if not reading:
                            assert pool.holders[address[1]] == 1 and address[1] not in pool.key_of
                            self.memory[address] = entry
                        assert self.memory[address] == entry
        return [right if row.decodes else 1 for row, right in zip(step.rows, kept, strict=True)]

    def advance_state(self, sequence, moves, tokens, start, right, count):
        """A state stands for the tokens that went into it."""
        source = moves.restores or f"slot {sequence.slot}"
        assert start == 0 or self.states[source] == (sequence.salt, tokens[:start])
        assert len(moves.saves) <= MOST_SAVES
        self.states[f"slot {sequence.slot}"] = (sequence.salt, tokens[: start + right])
        for length, snapshot in moves.saves:
            assert snapshot not in self.cache.snapshots.key_of
            if start < length <= start + count:
                self.states[snapshot] = (sequence.salt, tokens[:length]) if length <= start + right else "wrong drafts"

    @invariant()
    def pages_are_accounted_for(self):
        assert all(row.sequence.slot > 0 for step, _ in self.in_flight for row in step.rows)
        for kind, pool in enumerate(self.cache.pools):
            held = Counter(page for s in self.sequences if s.pages for page in s.pages[kind] if page)
            assert sorted([*pool.free, *pool.evictable, *held]) == list(range(1, pool.size + 1))
            assert all(pool.holders[page] == held[page] for page in range(1, pool.size + 1))

    def teardown(self):
        if hasattr(self, "scheduler"):
            assert not all(self.turn() for _ in range(20_000))
            assert all(sequence.ended for sequence in self.sequences)
            pools = self.cache.pools + ([self.cache.snapshots] if isinstance(self.cache, SnapshotCache) else [])
            assert all(pool.available == pool.size and not any(pool.holders) for pool in pools)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=400, stateful_step_count=30, deadline=None, derandomize=True)


def stored(cache, tokens):
    """Runs `tokens` through the cache, and returns how many were there already."""
    holder = Holder(tokens)
    hit = cache.attach(holder, len(tokens), len(tokens), reserve=0)
    assert cache.grow(holder, len(tokens))
    cache.confirm(holder, len(tokens))
    cache.detach(holder)
    return hit


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    cache = PageCache([PoolKind(4)], 2)
    a, b = [1, 2, 3, 4], [5, 6, 7, 8]
    assert [stored(cache, tokens) for tokens in (a, b, a, [9, 9], a, b)] == [0, 0, 4, 0, 4, 2]


def test_a_hit_is_shortened_to_where_the_window_pages_are_there():
    cache, tokens = PageCache([PoolKind(8), PoolKind(8, window=3)], 2), list(range(12))
    stored(cache, tokens)
    window = cache.pools[1]
    keys = list(window.page_of)
    window.forget(keys[0])
    assert cache.attach(Holder(tokens), 12, 4, reserve=0) == 12
    window.forget(keys[5])
    window.forget(keys[4])
    assert cache.attach(Holder(tokens), 12, 4, reserve=0) == 8
