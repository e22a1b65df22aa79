"""An engine's programs, each compiled for a size when it is first needed."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxserve.engine.step import drafting, offload, sampling, trunk, variants
from jaxserve.engine.step.compile_cache import CompileCache
from jaxserve.engine.step.program import Program
from jaxserve.engine.step.state import PLAIN, Shapes, Variant

ALL = tuple(
    program
    for module in (drafting, variants, trunk, sampling, offload)  # The slowest to compile come first.
    for program in vars(module).values()
    if isinstance(program, Program)
)


def to_warm_up(shapes: Shapes) -> list[tuple[Program, int]]:
    return [(program, size) for program in ALL for size in program.sizes(shapes)]


class CompiledPrograms:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, layout = shapes, shapes.layout
        # The structure holds every module's class and static attributes.
        self._model = repr((shapes.structure, shapes.ops, shapes.limits))
        self._disk = CompileCache(layout.devices, shapes.structure.unflatten(shapes.weights))
        self._compiled: dict[tuple[Program, int, Variant | None], jax.stages.Compiled] = {}
        # XLA would share its autotuning among hosts, and wait for ever on one that has the program on disk.
        spans_gpu_hosts = layout.devices != layout.local_devices and layout.devices[0].platform == "gpu"
        self._options = {"xla_gpu_shard_autotuning": False} if spans_gpu_hosts else {}

    @property
    def compilations(self) -> int:
        return self._disk.compilations

    def __len__(self) -> int:
        return len(self._compiled)

    def get(self, program: Program, size: int, variant: Variant = PLAIN) -> jax.stages.Compiled:
        key = (program, size, None if variant is PLAIN or variant == PLAIN else variant)
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = compiled = self._build(program, size, variant)
        return compiled

    def compile_all(self) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxserve-compile") as threads:
            list(threads.map(lambda key: self.get(*key), to_warm_up(self._shapes)))

    def clear(self) -> None:
        self._compiled.clear()

    def _build(self, program: Program, size: int, variant: Variant) -> jax.stages.Compiled:
        sized, options = program.sized(self._shapes, size, variant), self._options
        uses_ops = program.weights or self._shapes.ops.deterministic
        description = repr((program.name, size, variant, sized.arguments, uses_ops and self._model))
        if program.weights:
            rows = size * program.rows_each(self._shapes)
            options = options | self._shapes.ops.compiler_options(rows, trunk=program is trunk.TRUNK)
        return self._disk.program(f"{program.name} for {size}", description, lambda: sized.trace().lower(), options)
