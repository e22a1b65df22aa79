"""Serves a bidirectional encoder. It has no cache: a text runs once, whole, in a step that other calls may share."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Mapping
from concurrent import futures
from typing import Any

import numpy as np

from jaxserve.api import checks
from jaxserve.api.capabilities import Capabilities
from jaxserve.api.options import EngineOptions
from jaxserve.api.results import aborted, brief, stopped
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.overrides import parse_overrides
from jaxserve.checkpoint.sentence_files import Declared, read_declared
from jaxserve.engine.encoder.intake import EncoderIntake, Items, Method, Sequences, TextSizes
from jaxserve.engine.encoder.runner import EncoderRunner, StepSizes
from jaxserve.engine.encoder.worker import EncoderCall, EncoderWorker
from jaxserve.engine.requests.timings import report
from jaxserve.engine.startup import load_tokenizer
from jaxserve.errors import CheckpointError, InvalidArgumentError, gigabytes
from jaxserve.kernels.ops import choose_ops
from jaxserve.models.encoders.base import EncoderModel
from jaxserve.models.encoders.pooling import SCORE_ACTIVATIONS
from jaxserve.models.layers.params import weight_bytes
from jaxserve.sharding.devices import find_devices, memory_of
from jaxserve.sharding.hosts import Hosts
from jaxserve.sharding.mesh import Layout

_HONOURED = {
    *("model_path", "revision", "tokenizer_path", "skip_tokenizer_init", "dtype", "load_format", "context_length"),
    *("json_model_override_args", "max_running_requests", "max_queued_requests", "chunked_prefill_size", "device"),
    *("kernel_backend", "log_level", "disable_radix_cache", "served_model_name"),
}
"""Any other option must have its default, so one that is added later is refused until it is listed here."""
NOT_FINITE_OUTPUT = "The model's output is not finite. Check the weights; with float16, use bfloat16 or float32."


class Encoder:
    """What `Engine` delegates to for an encoder. Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        """All that can be refused is settled before the weights are downloaded."""
        _refuse_unused(options)
        [device] = find_devices(options.device)
        layout, on_cpu = Layout.of(options.sizes, [device]), device.platform == "cpu"
        model, declared, limit = describe_encoder(checkpoint, options, on_cpu=on_cpu)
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
        self._intake = EncoderIntake(TextSizes.of(model), declared, limit, self._tokenizer)

        fingerprint = checkpoint.load(model, layout, options.load_format, identify=Hosts())
        self.files = checkpoint.files
        self._sizes = StepSizes(tokens, options.max_running_requests or (256 if on_cpu else 1024))
        self._runner = EncoderRunner(model, declared, ops, layout, self._sizes)
        self._scores, self._declared = declared.activation is not None, declared
        self.capabilities = Capabilities(encodes=not self._scores, reranks=self._scores, classifies=self._scores)
        self._worker = EncoderWorker(self._runner, self._sizes, options.max_queued_requests)
        self._facts = dataclasses.asdict(options) | {
            "dtype": str(model.dtype),
            "commit": checkpoint.source.commit,
            "fingerprint": fingerprint,
            "kernels": ops.report(model.kernel_needs),
            "device": f"{device.platform}:{device.id}",
            "device_kind": device.device_kind,
            "context_length": limit,
            "max_running_requests": self._sizes.rows,
            "chunked_prefill_size": tokens,
            "pooling": list(declared.pooling.modes),
            "normalize": declared.pooling.normalizes,
            "activation": declared.activation,
        }

    def encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"embedding", "meta_info"}` for a text or a list of ids; for several, a list of them."""
        return self._run(self._prepare("encode", prompt, input_ids, options))

    def rerank(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"score", "embedding", "meta_info"}` for a `[query, passage]` pair; for several, a list of them."""
        return self._run(self._prepare("rerank", prompt, input_ids, options))

    def classify(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"logits", "meta_info"}` for a text; for a list of texts or pairs, a list of them."""
        return self._run(self._prepare("classify", prompt, input_ids, options))

    async def async_encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        call = await asyncio.to_thread(self._prepare, "encode", prompt, input_ids, options)
        return await asyncio.wrap_future(self._worker.submit(call))

    async def async_rerank(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        call = await asyncio.to_thread(self._prepare, "rerank", prompt, input_ids, options)
        return await asyncio.wrap_future(self._worker.submit(call))

    async def async_classify(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        call = await asyncio.to_thread(self._prepare, "classify", prompt, input_ids, options)
        return await asyncio.wrap_future(self._worker.submit(call))

    def warmup(self) -> dict[str, Any]:
        started = time.perf_counter()
        self._runner.warm_up()
        return {"programs": len(self._runner.programs), "seconds": time.perf_counter() - started}

    def info(self) -> dict[str, Any]:
        runner = self._runner
        return {
            **self._facts,
            "running_requests": self._worker.running,
            "queued_requests": self._worker.queued,
            **report([self._worker.timings]),
            "steps": runner.steps,
            "programs": len(runner.programs),
            "compilations": runner.compilations,
        }

    def shutdown(self) -> None:
        """Frees the weights. A call that still has steps to queue raises `EngineError`."""
        self._runner.close()

    @property
    def model(self) -> EncoderModel:
        """A new module over the served arrays."""
        return self._runner.model()

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None with `skip_tokenizer_init`."""
        return None if self._tokenizer is None else self._tokenizer.pretrained

    def _prepare(self, method: Method, prompt: Any, input_ids: Any, options: Mapping[str, Any]) -> EncoderCall:
        if self._scores and method == "encode":
            raise InvalidArgumentError(
                "encode needs an embedding model, and this is a cross-encoder. Call rerank or classify."
            )
        if not self._scores and method != "encode":
            raise InvalidArgumentError(
                f"{method} needs a cross-encoder, and this is an embedding model. Call encode, and compare the vectors."
            )
        started, items = time.perf_counter(), self._intake.items(prompt, input_ids, options, method)
        return EncoderCall(items, functools.partial(self._results, method, items, started))

    def _run(self, call: EncoderCall) -> Any:
        future = self._worker.submit(call)
        try:
            while not futures.wait([future], 0.25).done:  # A timed wait can be interrupted in a notebook.
                pass
        finally:
            future.cancel()
        return future.result()

    def _results(
        self, method: Method, items: Items, started: float, first: int, sequences: Sequences, pooled: np.ndarray
    ) -> list[dict[str, Any]]:
        rids, vectors = items.rids[first : first + len(pooled)], self._declared.pooling.finish(pooled, items.dimensions)
        values = as_values(method, vectors, self._declared)
        latency, results = time.perf_counter() - started, list[dict[str, Any]]()
        columns = (sequences.lengths, sequences.dropped, np.isfinite(vectors).all(axis=1))
        for rid, value, length, dropped, finite in zip(rids, values, *(each.tolist() for each in columns), strict=True):
            reason = stopped(None)
            if not finite:
                value, reason = None, aborted("not_finite", NOT_FINITE_OUTPUT)
            meta_info = {
                "id": rid,
                "prompt_tokens": length,
                "truncated_tokens": dropped,
                "e2e_latency": latency,
                "finish_reason": reason,
            }
            results.append(as_result(method, value, meta_info))
        return results


def as_values(method: Method, vectors: np.ndarray, declared: Declared) -> list[Any]:
    """From embeddings or logits `[rows, size]`."""
    if method != "rerank" or declared.activation is None:
        return vectors.tolist()
    scores = SCORE_ACTIVATIONS[declared.activation](vectors)
    return (scores[:, 0] if scores.shape[1] == 1 else scores).tolist()


def as_result(method: Method, value: Any, meta_info: Mapping[str, Any]) -> dict[str, Any]:
    keys = {"encode": ("embedding",), "rerank": ("score", "embedding"), "classify": ("logits",)}[method]
    return brief(dict.fromkeys(keys, value) | {"meta_info": meta_info})


def describe_encoder(
    checkpoint: Checkpoint, options: EngineOptions, *, on_cpu: bool
) -> tuple[EncoderModel, Declared, int]:
    """The model with shapes in place of weights, what its files declare, and the most tokens in a text."""
    model = checkpoint.build_encoder(options.dtype, on_cpu)
    declared = read_declared(checkpoint.source, model, parse_overrides(options.json_model_override_args))
    if (limit := options.context_length or declared.max_length) > model.max_length:
        raise checks.refuse("context_length", limit, f"at most the model's {model.max_length} positions")
    return model, declared, limit


def _refuse_unused(options: EngineOptions) -> None:
    for spec in dataclasses.fields(options):
        if spec.name not in _HONOURED and (value := getattr(options, spec.name)) != spec.default:
            raise InvalidArgumentError(
                f"{spec.name}={value!r} has no use with an encoder, which runs on one device, caches nothing and "
                "generates nothing. Leave it out."
            )
