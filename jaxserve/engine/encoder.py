"""Serves a bidirectional encoder. It has no cache and no scheduler: each call runs its own steps, on its own thread."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.overrides import parse_overrides
from jaxserve.checkpoint.sentence_files import read_declared
from jaxserve.engine import checks
from jaxserve.engine.encoder_intake import EncoderIntake, Sequences
from jaxserve.engine.encoder_runner import EncoderRunner, StepSizes
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.request import Result
from jaxserve.engine.startup import load_tokenizer
from jaxserve.errors import CheckpointError, InvalidArgumentError, QueueFullError, gigabytes
from jaxserve.kernels.ops import choose_ops
from jaxserve.models.bert import BertModel
from jaxserve.models.layers.params import weight_bytes
from jaxserve.sharding.devices import find_devices, memory_of
from jaxserve.sharding.mesh import Layout

_HONOURED = {
    *("model_path", "revision", "tokenizer_path", "skip_tokenizer_init", "dtype", "load_format", "context_length"),
    *("json_model_override_args", "max_running_requests", "max_queued_requests", "chunked_prefill_size", "device"),
    *("kernel_backend", "log_level", "disable_radix_cache"),
}
"""Any other option must have its default, so one that is added later is refused until it is listed here."""
_STEPS_AHEAD = 3  # Queued while an earlier one is read, which rides out a pause of the garbage collector.


class Encoder:
    """What `Engine` delegates to for an encoder. Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        """All that can be refused is settled before the weights are downloaded."""
        _refuse_unused(options)
        [device] = find_devices(options.device)
        layout, on_cpu = Layout.of(options.sizes, [device]), device.platform == "cpu"
        model = checkpoint.build_encoder(options.dtype, on_cpu)
        declared = read_declared(checkpoint.source, model, parse_overrides(options.json_model_override_args))
        limit = options.context_length or declared.max_length
        if limit > model.max_length:
            raise checks.refuse("context_length", limit, f"at most the model's {model.max_length} positions")
        tokens = options.chunked_prefill_size or max(2048 if on_cpu else 32768, limit)
        if tokens < limit:
            expected = f"at least context_length ({limit}), since an encoder reads a text whole"
            raise checks.refuse("chunked_prefill_size", tokens, expected)
        if (needed := weight_bytes(model)) > (free := memory_of([device]).free):
            raise CheckpointError(
                f"{checkpoint.source.name} needs {gigabytes(needed)} for its weights, but {device.device_kind} has "
                f"{gigabytes(free)} free. Free some memory, or use a smaller dtype."
            )
        ops = choose_ops(model.kernel_needs, device, options.kernel_backend)
        self._tokenizer = load_tokenizer(checkpoint, options)
        self._intake = EncoderIntake(model, declared, limit, self._tokenizer)

        checkpoint.load(model, layout, options.load_format)
        self._sizes = StepSizes(tokens, options.max_running_requests or (256 if on_cpu else 1024))
        self._runner = EncoderRunner(model, declared, ops, layout, self._sizes)
        self._scores, self._max_queued = declared.activation is not None, options.max_queued_requests
        self._lock, self._queued, self._running = threading.Lock(), 0, 0
        self._facts = dataclasses.asdict(options) | {
            "dtype": str(model.dtype),
            "commit": checkpoint.source.commit,
            "kernels": ops.report(model.kernel_needs),
            "device": f"{device.platform}:{device.id}",
            "device_kind": device.device_kind,
            "context_length": limit,
            "max_running_requests": self._sizes.rows,
            "chunked_prefill_size": tokens,
            "pooling": list(declared.pooling.modes),
            "normalize": declared.pooling.normalize,
            "activation": declared.activation,
        }

    def encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"embedding", "meta_info"}` for a text or a list of ids; for several, a list of them."""
        if self._scores:
            raise InvalidArgumentError("encode needs an embedding model, and this is a cross-encoder. Call rerank.")
        return self._call(prompt, input_ids, options)

    def rerank(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"score", "embedding", "meta_info"}` for a `[query, passage]` pair; for several, a list of them."""
        if not self._scores:
            raise InvalidArgumentError(
                "rerank needs a cross-encoder (BertForSequenceClassification), and this is an embedding model. "
                "Call encode, and compare the embeddings."
            )
        return self._call(prompt, input_ids, options)

    def warmup(self) -> dict[str, Any]:
        started = time.perf_counter()
        self._runner.warm_up()
        return {"programs": len(self._runner.programs), "seconds": time.perf_counter() - started}

    def info(self) -> dict[str, Any]:
        runner = self._runner
        return {
            **self._facts,
            "running_requests": self._running,
            "queued_requests": self._queued,
            "steps": runner.steps,
            "programs": len(runner.programs),
            "compilations": runner.compilations,
        }

    def shutdown(self) -> None:
        """Frees the weights. A call that still has steps to queue raises `EngineError`."""
        self._runner.close()

    @property
    def model(self) -> BertModel:
        """A new module over the served arrays."""
        return self._runner.model()

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None with `skip_tokenizer_init`."""
        return None if self._tokenizer is None else self._tokenizer.pretrained

    def _call(self, prompt: Any, input_ids: Any, options: Mapping[str, Any]) -> Any:
        started = time.perf_counter()
        items = self._intake.items(prompt, input_ids, options)
        total, dispatched = len(items.rids), 0
        self._admit(total)
        results: list[dict[str, Any]] = []
        ahead: deque[tuple[Sequences, jax.Array]] = deque()
        try:
            for step in self._sizes.steps(items.blocks):
                ahead.append((step.sequences, self._runner.dispatch(step.bucket, step.buffer)))
                dispatched += (count := len(step.sequences.lengths))
                self._count(-count, count)
                while len(ahead) > (_STEPS_AHEAD if dispatched < total else 0):
                    sequences, vectors = ahead.popleft()
                    rids = items.rids[len(results) : len(results) + len(sequences.lengths)]
                    results += self._results(rids, sequences, np.asarray(vectors)[: len(rids)], started)
                    self._count(0, -len(rids))
        finally:
            self._count(dispatched - total, len(results) - dispatched)
        return results[0] if items.single else results

    def _admit(self, count: int) -> None:
        with self._lock:
            if self._max_queued is not None and self._queued >= self._max_queued:
                raise QueueFullError(
                    f"{self._queued} requests are waiting, and max_queued_requests is {self._max_queued}. "
                    "Try again later."
                )
            self._queued += count

    def _count(self, queued: int, running: int) -> None:
        with self._lock:
            self._queued += queued
            self._running += running

    def _results(self, rids: list[str], sequences: Sequences, vectors: np.ndarray, started: float) -> list[Result]:
        values = (vectors[:, 0] if self._scores and vectors.shape[1] == 1 else vectors).tolist()
        latency, results = time.perf_counter() - started, list[Result]()
        columns = (sequences.lengths, sequences.dropped, np.isfinite(vectors).all(axis=1))
        for rid, value, length, dropped, finite in zip(rids, values, *(each.tolist() for each in columns), strict=True):
            reason: dict[str, Any] = {"type": "stop", "matched": None}
            if not finite:
                message = "The model's output is not finite. Check the weights; with float16, use bfloat16 or float32."
                value, reason = None, {"type": "abort", "message": message}
            meta_info = {
                "id": rid,
                "prompt_tokens": length,
                "truncated_tokens": dropped,
                "e2e_latency": latency,
                "finish_reason": reason,
            }
            results.append(Result({"score": value} if self._scores else {}, embedding=value, meta_info=meta_info))
        return results


def _refuse_unused(options: EngineOptions) -> None:
    for spec in dataclasses.fields(options):
        if spec.name not in _HONOURED and (value := getattr(options, spec.name)) != spec.default:
            raise InvalidArgumentError(
                f"{spec.name}={value!r} has no use with an encoder, which runs on one device, caches nothing and "
                "generates nothing. Leave it out."
            )
