"""An engine's programs, and when each is compiled.

On a CPU that is when a step first needs it, since the compiler would take the steps' cores. So it is on several hosts,
which must agree on every step's sizes.

Elsewhere, threads compile while steps run. The *first* programs begin while the weights load: one size for a lone
token, and one that holds a decode step of every request. They serve an engine's first request whatever its length, so a
command that asks one question compiles nothing more. From the second request on, the rest are compiled too, and until
its own size is ready a step is padded to a larger one.
"""

import bisect
import itertools
import logging
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxserve.engine.step.compile_cache import CompileCache
from jaxserve.engine.step.programs import drafting, offload, sampling, trunk, variants
from jaxserve.engine.step.programs.advance import Rounds, Switches, loop
from jaxserve.engine.step.programs.program import Program
from jaxserve.engine.step.programs.state import PLAIN, Shapes, Variant
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)

_MODULES = (drafting, variants, trunk, sampling, offload)  # The slowest to compile come first.
ALL = (
    *drafting.PROPOSE,
    *(program for module in _MODULES for program in vars(module).values() if isinstance(program, Program)),
)
_THREADS = 4
_MOST_LOOPS, _STEPS_BEFORE_A_LOOP = 32, 128
"""Each loop holds a copy of the trunk, in tens of megabytes of the host's memory, and there could be hundreds."""

type Key = tuple[Program, int, Variant | None]


def to_warm_up(shapes: Shapes) -> list[tuple[Program, int]]:
    return [(program, size) for program in ALL for size in program.sizes(shapes)]


def compiles_in_background(layout: Layout) -> bool:
    return layout.devices == layout.local_devices and layout.devices[0].platform != "cpu"


class CompiledPrograms:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes, layout = shapes, shapes.layout
        self._model = _describe(shapes)
        self._disk = CompileCache(layout.devices, shapes.structure.unflatten(shapes.weights))
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self._building: dict[Key, threading.Lock] = {}
        # XLA would share its autotuning among hosts, and wait for ever on one that has the program on disk.
        spans_gpu_hosts = layout.devices != layout.local_devices and layout.devices[0].platform == "gpu"
        self._options = {"xla_gpu_shard_autotuning": False} if spans_gpu_hosts else {}

        self._lock, self._threads = threading.Lock(), list[threading.Thread]()
        self._queue, self._taken = list[Key](), set[Key]()
        self._loops, self._last_kind, self._in_a_row = set[Program](), tuple[object, ...](), 0
        self._in_background, self._wants_all = compiles_in_background(layout), False
        limits = shapes.limits
        self._largest_first, roomy = limits.token_buckets[::-1], min(max(limits.least_step, 256), limits.step_tokens)
        self.by_tokens = (trunk.TRUNK, *[drafting.REMEMBER] * bool(limits.drafts))
        self.by_rows = (sampling.LOGITS, sampling.DRAW, sampling.DRAW_GREEDY, *[drafting.ACCEPT] * bool(limits.drafts))
        """What every step runs for its bucket of tokens, and for that of its head's rows."""
        lone, roomy = (1, 1 + limits.drafts), _at_least(limits.token_buckets, roomy)[0]
        self._first = {*itertools.product(self.by_tokens, (*lone, roomy)), (drafting.PROPOSE[limits.drafts], 1)}
        self._first |= {*itertools.product(self.by_rows, (*lone, shapes.max_rows))}
        self._ask_for(key for key in to_warm_up(shapes) if key in self._first)

    @property
    def compilations(self) -> int:
        return self._disk.compilations

    @property
    def pending(self) -> int:
        """Those that are being compiled, or wait for that."""
        return len(self._queue) + max(len(self._threads), sum(lock.locked() for lock in list(self._building.values())))

    @property
    def is_compiling(self) -> bool:
        """In the background, which slows the steps' host."""
        return bool(self._threads)

    def __len__(self) -> int:
        return len(self._compiled)

    def serves(self, shapes: Shapes) -> bool:
        return (_describe(shapes), shapes.weights) == (self._model, self.shapes.weights)

    def get(self, program: Program, size: int, variant: Variant = PLAIN) -> jax.stages.Compiled:
        """Waits for the compiler if it has to."""
        key = (program, size, None if variant is PLAIN or variant == PLAIN else variant)
        return self._compiled.get(key) or self._obtain(key, patient=False)

    def is_ready(self, program: Program, size: int) -> bool:
        """If it is not, it is the next to be compiled."""
        if self._has(program, size):
            return True
        if self._wants_all:
            self._ask_for([(program, size)], urgent=True)
        return False

    def has_loop(self, switches: Switches, steps: int, rounds: Rounds | None, *, scores: bool) -> bool:
        """One is compiled only for a kind of step that lasts. Rounds cannot wait: depths are judged by them."""
        program, size = loop(switches, steps, rounds, scores=scores), switches["tokens"]
        kind = (*switches.values(), scores)
        self._last_kind, self._in_a_row = kind, 1 + self._in_a_row * (kind == self._last_kind)
        if len(self._loops) < _MOST_LOOPS and (rounds is not None or self._in_a_row >= _STEPS_BEFORE_A_LOOP):
            self._loops.add(program)
        return self.is_ready(program, size) if program in self._loops else self._has(program, size)

    def needs_no_wait(self, program: Program, size: int) -> bool:
        """Or none that could be avoided."""
        return not self._in_background or self.is_ready(program, size)

    def bucket(self, programs: Sequence[Program], buckets: list[int], count: int) -> int:
        """The smallest that holds `count` and needs no wait."""
        best, *larger = _at_least(buckets, count)
        if not self._in_background or min(self.is_ready(program, best) for program in programs):
            return best
        return next((size for size in larger if all(self._has(program, size) for program in programs)), best)

    def most_tokens(self) -> int:
        """Of a step that needs no wait."""
        ready = (size for size in self._largest_first if all(self._has(program, size) for program in self.by_tokens))
        return next(ready) if self._in_background else self._largest_first[0]

    def start_the_rest(self) -> None:
        """A few sizes far apart come first, since they spare the most padding."""
        if self._in_background and not self._wants_all:
            self._wants_all, coarse = True, (8, 64, 1024, self.shapes.limits.step_tokens)
            self._ask_for(sorted(to_warm_up(self.shapes), key=lambda key: (key[1] not in coarse, key[1])))

    def compile_all(self) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxserve-compile") as threads:
            list(threads.map(lambda key: self.get(*key), to_warm_up(self.shapes)))
        self._wants_all = self._in_background

    def clear(self) -> None:
        """Waits for those under way: XLA cannot be interrupted, and Python must not exit in the middle of it."""
        with self._lock:
            self._queue, self._in_background, threads = [], False, list(self._threads)
        for thread in threads:
            thread.join()
        self._compiled.clear()

    def _has(self, program: Program, size: int) -> bool:
        return (program, size, None) in self._compiled or (program, size) in self._first

    def _ask_for(self, wanted: Iterable[tuple[Program, int]], *, urgent: bool = False) -> None:
        with self._lock:
            keys: list[Key] = [(*pair, None) for pair in wanted if (*pair, None) not in self._taken]
            if self._in_background and keys:
                self._queue = list(dict.fromkeys([*keys, *self._queue] if urgent else [*self._queue, *keys]))
                for _ in range(min(len(self._queue), _THREADS - len(self._threads))):
                    self._threads.append(threading.Thread(target=self._work, name="jaxserve-compile", daemon=True))
                    self._threads[-1].start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads.remove(threading.current_thread())
                    return
                self._taken.add(key := self._queue.pop(0))
            try:
                self._obtain(key, patient=key[:2] not in self._first)
            except Exception as error:  # A step that cannot do without it tries again, and then raises.
                logger.warning("Could not compile %s for %d: %s", key[0].name, key[1], error)

    def _obtain(self, key: Key, *, patient: bool) -> jax.stages.Compiled:
        with self._building.setdefault(key, threading.Lock()):
            if key not in self._compiled:
                self._compiled[key] = self._build(key[0], key[1], key[2] or PLAIN, patient)
            return self._compiled[key]

    def _build(self, program: Program, size: int, variant: Variant, patient: bool) -> jax.stages.Compiled:
        sized, options = program.sized(self.shapes, size, variant), self._options
        uses_ops = program.weights or self.shapes.ops.deterministic
        description = repr((program.name, size, variant, sized.arguments, uses_ops and self._model))
        if program.weights:
            rows = size * program.rows_each(self.shapes)
            options = options | self.shapes.ops.compiler_options(rows, trunk=program is trunk.TRUNK)
        name = f"{program.name} for {size}"
        return self._disk.program(name, description, lambda: sized.trace().lower(), options, patient=patient)


def _describe(shapes: Shapes) -> str:
    """The structure holds every module's class and static attributes."""
    return repr((shapes.structure, shapes.ops, shapes.limits))


def _at_least(buckets: list[int], count: int) -> list[int]:
    return buckets[bisect.bisect_left(buckets, count) :]
