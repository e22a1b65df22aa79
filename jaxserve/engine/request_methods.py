"""The methods of `Engine` that run requests.

The overloads say what each form of a call returns. They assume that `n` is 1: with more, one prompt gives a list too.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Unpack, overload

from numpy.typing import ArrayLike

from jaxserve.api import checks
from jaxserve.api.request_options import (
    ChatOptions,
    ClassifyOptions,
    Each,
    EncodeOptions,
    RequestOptions,
    RerankOptions,
    ScoreOptions,
)
from jaxserve.api.results import ClassifyResult, EncodeResult, GenerateResult, RerankResult, Scores
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.engine import scoring
from jaxserve.engine.calls import Call, Stream
from jaxserve.engine.encoder.encoder import Encoder
from jaxserve.engine.generator import Generator
from jaxserve.errors import InvalidArgumentError

type Texts = str | Sequence[str] | None
type Ids = ArrayLike | None
type Sampling = Each[SamplingParams | Mapping[str, Any]]
type Conversation = Sequence[Mapping[str, Any]]

_COMPILING = ThreadPoolExecutor(4, "jaxserve-grammars")
_COMPILED = ("json_schema", "regex", "ebnf", "response_format", "stop_regex")


class RequestMethods:
    _served: Generator | Encoder

    # fmt: off
    @overload
    def generate(self, prompt: str, sampling_params: Sampling = None, input_ids: None = None,
        image_data: Any = None, *, stream: Literal[False] = False, **options: Unpack[RequestOptions],
    ) -> GenerateResult: ...
    @overload
    def generate(self, prompt: list[str], sampling_params: Sampling = None, input_ids: None = None,
        image_data: Any = None, *, stream: Literal[False] = False, **options: Unpack[RequestOptions],
    ) -> list[GenerateResult]: ...
    @overload
    def generate(self, prompt: Texts = None, sampling_params: Sampling = None, input_ids: Ids = None,
        image_data: Any = None, *, input_embeds: Any = None, stream: Literal[True], **options: Unpack[RequestOptions],
    ) -> Stream: ...
    @overload
    def generate(self, prompt: Texts = None, sampling_params: Sampling = None, input_ids: Ids = None,
        image_data: Any = None, *, input_embeds: Any = None, stream: bool = False, **options: Unpack[RequestOptions],
    ) -> Any: ...
    # fmt: on
    def generate(
        self,
        prompt: Texts = None,
        sampling_params: Sampling = None,
        input_ids: Ids = None,
        image_data: Any = None,
        *,
        input_embeds: Any = None,
        stream: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Continues a text or a list of ids, or several of either.

        Returns `{"text", "output_ids", "meta_info"}`; for several prompts or `n` > 1, a list of them ordered by prompt,
        then sample; with `stream=True`, an iterator of cumulative ones. `sampling_params` and the options, which
        docs/python.md lists, each take one value, or one for each prompt. `image_data` is a prompt's image or images;
        for several prompts, a list with an entry for each. `input_embeds` `[tokens, hidden]` stands in for a prompt.
        """
        generator = self._generator("generate")
        prompts = generator.prepare.reader.plain(prompt, input_ids, input_embeds)
        call = generator.prepare.generation(prompts, stream, sampling_params, image_data, options)
        return _outcome(generator.submit(call))

    # fmt: off
    @overload
    async def async_generate(self, prompt: str, sampling_params: Sampling = None, input_ids: None = None,
        image_data: Any = None, *, stream: Literal[False] = False, **options: Unpack[RequestOptions],
    ) -> GenerateResult: ...
    @overload
    async def async_generate(self, prompt: list[str], sampling_params: Sampling = None, input_ids: None = None,
        image_data: Any = None, *, stream: Literal[False] = False, **options: Unpack[RequestOptions],
    ) -> list[GenerateResult]: ...
    @overload
    async def async_generate(self, prompt: Texts = None, sampling_params: Sampling = None, input_ids: Ids = None,
        image_data: Any = None, *, input_embeds: Any = None, stream: Literal[True], **options: Unpack[RequestOptions],
    ) -> Stream: ...
    @overload
    async def async_generate(self, prompt: Texts = None, sampling_params: Sampling = None, input_ids: Ids = None,
        image_data: Any = None, *, input_embeds: Any = None, stream: bool = False, **options: Unpack[RequestOptions],
    ) -> Any: ...
    # fmt: on
    async def async_generate(
        self,
        prompt: Texts = None,
        sampling_params: Sampling = None,
        input_ids: Ids = None,
        image_data: Any = None,
        *,
        input_embeds: Any = None,
        stream: bool = False,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """`generate` for an event loop. Read a stream with `async for`. Cancelling the task aborts the requests."""
        generator = self._generator("generate")
        prompts = generator.prepare.reader.plain(prompt, input_ids, input_embeds)
        arguments = prompts, stream, sampling_params, image_data, options
        call = await _prepared(generator.prepare.generation, *arguments, compiles=_has_grammar(sampling_params))
        return await _async_outcome(generator.submit(call))

    # fmt: off
    @overload
    def chat(self, messages: Conversation, sampling_params: Sampling = None, *,
        stream: Literal[False] = False, **options: Unpack[ChatOptions],
    ) -> GenerateResult: ...
    @overload
    def chat(self, messages: Sequence[Conversation], sampling_params: Sampling = None, *,
        stream: Literal[False] = False, **options: Unpack[ChatOptions],
    ) -> list[GenerateResult]: ...
    @overload
    def chat(self, messages: Sequence[Any], sampling_params: Sampling = None, *,
        stream: Literal[True], **options: Unpack[ChatOptions],
    ) -> Stream: ...
    @overload
    def chat(self, messages: Sequence[Any], sampling_params: Sampling = None, *,
        stream: bool = False, **options: Unpack[ChatOptions],
    ) -> Any: ...
    # fmt: on
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Sampling = None,
        *,
        stream: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Any:
        """`generate` for one conversation of OpenAI-style messages, or a list of them.

        It runs to the end by default. Beside `text`, a result has `content`, `reasoning_content` and `tool_calls`.
        """
        generator = self._generator("chat")
        return _outcome(generator.submit(generator.prepare.chat(messages, stream, sampling_params, options)))

    # fmt: off
    @overload
    async def async_chat(self, messages: Conversation, sampling_params: Sampling = None, *,
        stream: Literal[False] = False, **options: Unpack[ChatOptions],
    ) -> GenerateResult: ...
    @overload
    async def async_chat(self, messages: Sequence[Conversation], sampling_params: Sampling = None, *,
        stream: Literal[False] = False, **options: Unpack[ChatOptions],
    ) -> list[GenerateResult]: ...
    @overload
    async def async_chat(self, messages: Sequence[Any], sampling_params: Sampling = None, *,
        stream: Literal[True], **options: Unpack[ChatOptions],
    ) -> Stream: ...
    @overload
    async def async_chat(self, messages: Sequence[Any], sampling_params: Sampling = None, *,
        stream: bool = False, **options: Unpack[ChatOptions],
    ) -> Any: ...
    # fmt: on
    async def async_chat(
        self,
        messages: Sequence[Any],
        sampling_params: Sampling = None,
        *,
        stream: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Any:
        """`chat` for an event loop."""
        generator = self._generator("chat")
        compiles = _has_grammar(sampling_params) or options.get("tools") is not None
        call = await _prepared(generator.prepare.chat, messages, stream, sampling_params, options, compiles=compiles)
        return await _async_outcome(generator.submit(call))

    @overload
    def encode(self, prompt: str, **options: Unpack[EncodeOptions]) -> EncodeResult: ...
    @overload
    def encode(self, prompt: list[str], **options: Unpack[EncodeOptions]) -> list[EncodeResult]: ...
    @overload
    def encode(self, prompt: Texts = None, input_ids: Ids = None, **options: Unpack[EncodeOptions]) -> Any: ...
    def encode(self, prompt: Texts = None, input_ids: Ids = None, **options: Unpack[EncodeOptions]) -> Any:
        """`{"embedding", "meta_info"}` for a text or a list of ids; for several, a list of them.

        The sentence-transformers files say how to pool. A decoder without them gives its last token's state,
        normalised. `dimensions` cuts the vector, and normalises it again if the model normalises.
        """
        return self._served.encode(prompt, input_ids, **options)

    @overload
    async def async_encode(self, prompt: str, **options: Unpack[EncodeOptions]) -> EncodeResult: ...
    @overload
    async def async_encode(self, prompt: list[str], **options: Unpack[EncodeOptions]) -> list[EncodeResult]: ...
    @overload
    async def async_encode(
        self, prompt: Texts = None, input_ids: Ids = None, **options: Unpack[EncodeOptions]
    ) -> Any: ...
    async def async_encode(self, prompt: Texts = None, input_ids: Ids = None, **options: Unpack[EncodeOptions]) -> Any:
        """`encode` for an event loop. Cancelling the task drops the texts that have yet to run."""
        return await self._served.async_encode(prompt, input_ids, **options)

    @overload
    def rerank(self, prompt: list[str] | tuple[str, str], **options: Unpack[RerankOptions]) -> RerankResult: ...
    @overload
    def rerank(
        self, prompt: Sequence[list[str] | tuple[str, str]], **options: Unpack[RerankOptions]
    ) -> list[RerankResult]: ...
    @overload
    def rerank(self, prompt: None = None, input_ids: Ids = None, **options: Unpack[RerankOptions]) -> Any: ...
    def rerank(self, prompt: Any = None, input_ids: Ids = None, **options: Unpack[RerankOptions]) -> Any:
        """A reranker's `{"score", "embedding", "meta_info"}` for a `[query, passage]` pair, or a list of them."""
        return self._served.rerank(prompt, input_ids, **options)

    @overload
    async def async_rerank(
        self, prompt: list[str] | tuple[str, str], **options: Unpack[RerankOptions]
    ) -> RerankResult: ...
    @overload
    async def async_rerank(
        self, prompt: Sequence[list[str] | tuple[str, str]], **options: Unpack[RerankOptions]
    ) -> list[RerankResult]: ...
    @overload
    async def async_rerank(
        self, prompt: None = None, input_ids: Ids = None, **options: Unpack[RerankOptions]
    ) -> Any: ...
    async def async_rerank(self, prompt: Any = None, input_ids: Ids = None, **options: Unpack[RerankOptions]) -> Any:
        """`rerank` for an event loop."""
        return await self._served.async_rerank(prompt, input_ids, **options)

    @overload
    def classify(self, prompt: str, **options: Unpack[ClassifyOptions]) -> ClassifyResult: ...
    @overload
    def classify(self, prompt: list[str], **options: Unpack[ClassifyOptions]) -> list[ClassifyResult]: ...
    @overload
    def classify(
        self, prompt: Sequence[Any] | None = None, input_ids: Ids = None, **options: Unpack[ClassifyOptions]
    ) -> Any: ...
    def classify(self, prompt: Any = None, input_ids: Ids = None, **options: Unpack[ClassifyOptions]) -> Any:
        """A classifier's `{"logits", "meta_info"}` for a text, a conversation or a list of ids.

        For a list of those or of pairs of texts, a list of them.
        """
        return self._served.classify(prompt, input_ids, **options)

    @overload
    async def async_classify(self, prompt: str, **options: Unpack[ClassifyOptions]) -> ClassifyResult: ...
    @overload
    async def async_classify(self, prompt: list[str], **options: Unpack[ClassifyOptions]) -> list[ClassifyResult]: ...
    @overload
    async def async_classify(
        self, prompt: Sequence[Any] | None = None, input_ids: Ids = None, **options: Unpack[ClassifyOptions]
    ) -> Any: ...
    async def async_classify(
        self, prompt: Any = None, input_ids: Ids = None, **options: Unpack[ClassifyOptions]
    ) -> Any:
        """`classify` for an event loop."""
        return await self._served.async_classify(prompt, input_ids, **options)

    def score(
        self,
        query: str | ArrayLike,
        items: str | Sequence[str] | ArrayLike,
        label_token_ids: ArrayLike,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        """For each item, the probability of each label as the next token after the query and that item.

        Both are texts, or both ids. `apply_softmax` makes an item's probabilities add up to 1.
        """
        apply_softmax, size = checks.flag("apply_softmax", apply_softmax), self._generator("score").vocab_size
        results = self.generate(**scoring.as_generate(query, items, label_token_ids, item_first, options, size))
        return scoring.probabilities(results, apply_softmax)

    async def async_score(
        self,
        query: str | ArrayLike,
        items: str | Sequence[str] | ArrayLike,
        label_token_ids: ArrayLike,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        """`score` for an event loop."""
        apply_softmax, size = checks.flag("apply_softmax", apply_softmax), self._generator("score").vocab_size
        arguments = scoring.as_generate(query, items, label_token_ids, item_first, options, size)
        return scoring.probabilities(await self.async_generate(**arguments), apply_softmax)

    def abort(self, rid: str) -> None:
        """Ends with `abort` every sample of this request, or the one with this id. Does nothing if it has ended."""
        if not isinstance(rid, str):
            raise checks.refuse("rid", rid, "a string")
        self._generator("abort").replicas.abort(rid)

    def _generator(self, method: str) -> Generator:
        if not isinstance(self._served, Generator):
            raise InvalidArgumentError(
                f"{method} needs a model that generates, and this is an encoder. Call encode or rerank."
            )
        return self._served


def _outcome(call: Call) -> Any:
    return Stream(call) if call.streams else call.results(call.wait())


async def _async_outcome(call: Call) -> Any:
    return Stream(call) if call.streams else call.results(await call.async_wait())


def _has_grammar(params: Sampling) -> bool:
    if isinstance(params, list | tuple):
        return any(map(_has_grammar, params))
    return any(params.get(key) if isinstance(params, Mapping) else getattr(params, key, None) for key in _COMPILED)


async def _prepared[T](prepare: Callable[..., T], *arguments: Any, compiles: bool) -> T:
    """New grammars take turns to compile, for up to seconds each, so they wait on threads that no other call needs."""
    return await asyncio.get_running_loop().run_in_executor(_COMPILING if compiles else None, prepare, *arguments)
