"""From the arguments of a decoder's methods to a call that is ready to run. It needs no weights and no device."""

from collections.abc import Mapping
from typing import Any

from jaxserve.api import checks
from jaxserve.api.capabilities import Capabilities
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.overrides import parse_overrides
from jaxserve.checkpoint.sentence_files import Declared, read_for_decoder
from jaxserve.checkpoint.sentence_rerankers import infer_reranker
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.calls import Call
from jaxserve.engine.encoder.intake import Method
from jaxserve.engine.intake import Intake
from jaxserve.engine.limits import Limits
from jaxserve.engine.prompts import PromptReader, Prompts
from jaxserve.engine.readout.embedder import Embedder, Finish
from jaxserve.engine.readout.scorer import Scorer
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.images.prompts import ImageProcessor
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.layers.decoder import Decoder


class Preparer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Decoder,
        limits: Limits,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        processor: ImageProcessor | None,
        options: EngineOptions,
    ) -> None:
        self.vocab_size, self.tokenizer = model.config.vocab_size, None if tokenizer is None else tokenizer.pretrained
        self.adapters = Adapters(options.max_lora_rank, limits.lora_slots)
        self.reader = PromptReader(model, tokenizer, processor, options)
        if self.reader.markup is not None:
            eos_ids = self.reader.markup.end_ids(eos_ids, model.config.vocab_size)
        self.intake = Intake(model, limits, self.reader, tokenizer, eos_ids, self.adapters, options)
        self.declared: Declared | None = None
        self._embedder: Embedder | None = None
        self._scorer: Scorer | None = None
        self._unsupported, classifies = "", isinstance(model, DecoderClassifier)
        overridden = parse_overrides(options.json_model_override_args)
        parts = options.context_length, tokenizer, self.reader
        try:
            self.declared = read_for_decoder(checkpoint.source, model, overridden)
            if not classifies and not (self.declared and self.declared.activation):
                self._embedder = Embedder(model, self.declared, *parts)
            scoring = self.declared or infer_reranker(checkpoint.source, model, tokenizer, overridden)
            if scoring and scoring.activation:
                self._scorer = Scorer(model, scoring, *parts)
        except CheckpointError as error:
            if model.headless:
                raise
            self._unsupported = str(error)  # It can still generate.
        self.text_length = self.declared and (options.context_length or self.declared.max_length)
        """Where texts are cut, for a model that is made to embed or to score them."""
        if self._scorer and not self._embedder:
            self.text_length = self._scorer.limit
        self.capabilities = Capabilities(
            generates=not model.headless,
            encodes=self._embedder is not None,
            reranks=self._scorer is not None,
            classifies=classifies,
            reads_images=processor is not None,
            schedules=True,
        )

    def generation(
        self, prompts: Prompts, stream: bool, sampling_params: Any, image_data: Any, options: Mapping[str, Any]
    ) -> Call:
        self._check_generates()
        return self._call(prompts, stream, sampling_params, image_data, options)

    def chat(self, messages: Any, stream: bool, sampling_params: Any, options: Mapping[str, Any]) -> Call:
        self._check_generates()
        prompts = self.reader.chat(messages, rest := dict(options))
        return self._call(prompts, stream, sampling_params, rest.pop("image_data", None), rest)

    def readout(self, method: Method, prompt: Any, input_ids: Any, options: Mapping[str, Any]) -> tuple[Call, Finish]:
        """Also the function that makes results of the call's news."""
        if method == "classify" and not self.capabilities.classifies:
            raise InvalidArgumentError(
                "classify needs a model with a classifier, whose architecture ends in ForSequenceClassification."
            )
        if method == "encode" and self._embedder:
            return self._embedder.prepare(prompt, input_ids, options, self._call)
        if method != "encode" and self._scorer:
            return self._scorer.prepare(method, prompt, input_ids, options, self._call)
        if self._unsupported:
            raise CheckpointError(self._unsupported)
        if method == "encode":
            remedy = "rerank or classify" if self.capabilities.classifies else "rerank"
            raise InvalidArgumentError(f"encode needs an embedding model, and this one gives scores. Call {remedy}.")
        raise InvalidArgumentError(
            "rerank needs a cross-encoder, a decoder with a classifier, or one that answers yes or no to a pair, "
            "with its tokenizer. docs/embeddings.md lists them."
        )

    def _check_generates(self) -> None:
        if self.capabilities.classifies:
            raise InvalidArgumentError(
                "This model has a classifier in place of a head, so it cannot generate or score. Call classify."
            )
        if not self.capabilities.generates:
            raise InvalidArgumentError(
                "This model was saved without a head, so it cannot generate or score. Call encode."
            )

    def _call(
        self, prompts: Prompts, stream: bool, sampling_params: Any, image_data: Any, options: Mapping[str, Any]
    ) -> Call:
        collectors = self.intake.requests(prompts, checks.flag("stream", stream), sampling_params, image_data, options)
        return Call(collectors, single=prompts.single and len(collectors) == 1, streams=stream)
