"""From the engine's deltas to the chunks of a streamed chat or completion."""

import time
from collections import Counter
from typing import Any, Protocol

from jaxserve.openai.errors import raise_if_aborted
from jaxserve.openai.responses import Responses, Result, response_id, usage
from jaxserve.openai.spelling import Place, StreamPlaces


class Streamer(Protocol):
    def feed(self, delta: Result) -> list[dict[str, Any]]:
        """The events for what is new in one request."""

    def end(self) -> list[dict[str, Any]]:
        """Those that follow once every request has ended."""


class _Chunks:
    _PREFIX: str
    _OBJECT: str

    def __init__(self, responses: Responses, *, samples: int, with_ids: bool, with_usage: bool) -> None:
        self._responses, self._samples, self._with_ids, self._with_usage = responses, samples, with_ids, with_usage
        self._head: dict[str, Any] = {}
        self._place_finders: dict[int, StreamPlaces] = {}
        self._latest: dict[int, Result] = {}
        """Of each request that has had a chunk."""

    def feed(self, delta: Result) -> list[dict[str, Any]]:
        raise_if_aborted([delta])
        if not self._head:
            self._head = {"id": response_id(self._PREFIX, delta), "object": self._OBJECT, "created": int(time.time())}
            self._head |= {"model": self._responses.model, **({"usage": None} if self._with_usage else {})}
        index = delta.get("index", 0)
        own, self._latest[index] = self._choice(index, delta, first=index not in self._latest), delta
        choice = self._responses.choice(index, delta, self._with_ids, **own)
        is_empty = not (any(own.values()) or choice["finish_reason"] or "token_ids" in choice)
        return [] if is_empty else [self._head | {"choices": [choice]}]

    def end(self) -> list[dict[str, Any]]:
        if not self._with_usage:
            return []
        last = [self._latest[index] for index in sorted(self._latest)]
        return [self._head | {"choices": [], "usage": usage(last, self._samples)}]

    def _choice(self, index: int, delta: Result, *, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _places(self, index: int, delta: Result, start: int = 0) -> list[Place]:
        """`start` is where the output begins in the request's text."""
        if index not in self._place_finders:
            self._place_finders[index] = StreamPlaces(self._responses.spelling, start)
        return self._place_finders[index].of(delta["output_ids"], delta["text"])


class ChatChunks(_Chunks):
    _PREFIX, _OBJECT = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, responses: Responses, **options: Any) -> None:
        super().__init__(responses, **options)
        self._calls = Counter[int]()

    def _choice(self, index: int, delta: Result, *, first: bool) -> dict[str, Any]:
        new: dict[str, Any] = {"role": "assistant"} if first else {}
        new |= {name: delta[name] for name in ("reasoning_content", "content") if delta[name]}
        if calls := delta["tool_calls"]:
            new["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls, self._calls[index])]
            self._calls[index] += len(calls)
        reason, logprobs = delta["meta_info"]["finish_reason"], None
        if reason and delta["content"] == "":  # Or a client would put an answer without text together as null.
            new["content"] = ""
        if "output_token_logprobs" in delta["meta_info"]:
            logprobs = self._responses.chat_logprobs(delta, self._places(index, delta))
        own = {"delta": new, "logprobs": logprobs}
        return (
            own | {"finish_reason": "tool_calls"} if reason and reason["type"] == "stop" and self._calls[index] else own
        )


class CompletionChunks(_Chunks):
    _PREFIX, _OBJECT = "cmpl-", "text_completion"

    def __init__(self, responses: Responses, *, echoes: list[Any], **options: Any) -> None:
        """`echoes` has the prompt to put before each request's text, or an empty string."""
        super().__init__(responses, **options)
        self._echoes = echoes

    def _choice(self, index: int, delta: Result, *, first: bool) -> dict[str, Any]:
        prompt = self._echoes[index // self._samples] if first else ""
        echoed, logprobs = self._responses.echo(prompt), None
        if "output_token_logprobs" in delta["meta_info"]:
            logprobs = self._responses.completion_logprobs(delta, prompt, self._places(index, delta, len(echoed)))
        return {"text": echoed + delta["text"], "logprobs": logprobs}
