"""Cuts an encoder's input into steps, and queues each on the device without waiting for it."""

import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.engine.encoder.intake import Sequences
from jaxserve.engine.step.compile_cache import CompileCache
from jaxserve.errors import EngineError
from jaxserve.kernels.ops import Ops
from jaxserve.models.encoders.base import CrossEncoder, EncoderModel
from jaxserve.models.encoders.pooling import pool
from jaxserve.models.layers.params import parameter_types
from jaxserve.sharding.mesh import Layout


class EncoderStep(NamedTuple):
    sequences: Sequences
    bucket: int
    buffer: np.ndarray
    """The ids, the token types and the lengths, each padded with zeros."""


@dataclass(frozen=True)
class StepSizes:
    tokens: int
    rows: int

    @functools.cached_property
    def buckets(self) -> list[int]:
        return [size for size in (32 << 2 * k for k in range(13)) if size < self.tokens] + [self.tokens]

    def buffer_size(self, bucket: int) -> int:
        return 2 * bucket + min(bucket, self.rows)

    def steps(self, blocks: Iterator[Sequences]) -> Iterator[EncoderStep]:
        """Sequences go in order. A block is taken only when those in hand may not fill a step."""
        waiting = Sequences(*[np.zeros(0, np.int32)] * 4)
        while True:
            while len(waiting.ids) < self.tokens and len(waiting.lengths) < self.rows and (more := next(blocks, None)):
                waiting = Sequences(*map(np.concatenate, zip(waiting, more, strict=True)))
            if not len(ends := np.cumsum(waiting.lengths[: self.rows])):
                return
            bucket = self._bucket(int(ends[0]), int(ends[-1]))
            own, waiting = waiting.split(int(np.searchsorted(ends, bucket, "right")))
            buffer = np.zeros(self.buffer_size(bucket), np.int32)
            for place, array in enumerate((own.ids, own.types, own.lengths)):
                buffer[place * bucket : place * bucket + len(array)] = array
            yield EncoderStep(own, bucket, buffer)

    def _bucket(self, least: int, waiting: int) -> int:
        """Buckets are far apart, so a few full steps replace a mostly empty one, unless they would be tiny."""
        index = min(int(np.searchsorted(self.buckets, waiting)), len(self.buckets) - 1)
        split = (
            index and waiting < 0.7 * self.buckets[index] and self.buckets[index - 1] >= max(least, self.tokens / 16)
        )
        return self.buckets[index - 1 if split else index]


class EncoderRunner:
    """Any thread may call it."""

    def __init__(self, model: EncoderModel, declared: Declared, ops: Ops, layout: Layout, sizes: StepSizes) -> None:
        self.steps = 0
        self.programs: dict[int, jax.stages.Compiled] = {}
        self._weights: list[jax.Array] | None
        self._weights, self._structure = jax.tree.flatten(model)
        self._types, self._everywhere = parameter_types(model, layout), layout.sharding()
        self._modes, self._ops, self._sizes = declared.pooling.modes, ops, sizes
        self._description = repr((self._structure, self._types, self._modes, ops))
        self._disk = CompileCache(layout.devices)
        self._building = {bucket: threading.Lock() for bucket in sizes.buckets}
        self._dispatching = threading.Lock()

    @property
    def compilations(self) -> int:
        return self._disk.compilations

    def dispatch(self, bucket: int, buffer: np.ndarray) -> jax.Array:
        """A vector for each row, still being computed."""
        weights, program = self._live_weights(), self._program(bucket)
        with self._dispatching:
            vectors = program(buffer, weights)
            self.steps += 1
        vectors.copy_to_host_async()
        return vectors

    def warm_up(self) -> None:
        """Compiles every program, and runs each on padding: a GPU loads its kernels at the first launch."""
        self._live_weights()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "jaxserve-compile") as threads:
            list(threads.map(self._program, self._sizes.buckets))
        for bucket in self._sizes.buckets:
            self.dispatch(bucket, np.zeros(self._sizes.buffer_size(bucket), np.int32)).block_until_ready()

    def model(self) -> EncoderModel:
        return jax.tree.unflatten(self._structure, self._live_weights())

    def close(self) -> None:
        self._weights = None
        self.programs.clear()

    def _live_weights(self) -> list[jax.Array]:
        if (weights := self._weights) is None:
            raise EngineError("The engine was shut down. Create a new one.")
        return weights

    def _program(self, bucket: int) -> jax.stages.Compiled:
        with self._building[bucket]:
            if (program := self.programs.get(bucket)) is None:
                self.programs[bucket] = program = self._build(bucket)
            return program

    def _build(self, bucket: int) -> jax.stages.Compiled:
        def encoder_step(buffer: jax.Array, weights: list[jax.Array]) -> jax.Array:
            model = jax.tree.unflatten(self._structure, weights)
            ids, types, lengths = jnp.split(buffer, [bucket, 2 * bucket])
            vectors = pool(self._modes, model.packed(ids, types, lengths, self._ops), lengths)
            return model.classify(vectors) if isinstance(model, CrossEncoder) else vectors

        buffer = jax.ShapeDtypeStruct((self._sizes.buffer_size(bucket),), np.int32, sharding=self._everywhere)
        description = repr(("encoder", bucket, buffer, self._description))
        lower = functools.partial(jax.jit(encoder_step).lower, buffer, self._types)
        return self._disk.program(f"the encoder for {bucket}", description, lower, self._ops.compiler_options(bucket))
