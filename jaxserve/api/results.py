"""What the engine's methods return. At run time these are plain dicts."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from jaxserve.errors import AbortCode

type Logprob = tuple[float | None, int, None]
"""A logprob and its token id. The third place is SGLang's, for the token's text."""


class FinishReason(TypedDict):
    type: Literal["stop", "length", "abort"]
    matched: NotRequired[str | int | None]
    """With `stop`: the string, the pattern or the token id."""
    length: NotRequired[int]
    code: NotRequired[AbortCode]
    """With `abort`: a stable word for the cause."""
    message: NotRequired[str]


def stopped(matched: str | int | None) -> FinishReason:
    return {"type": "stop", "matched": matched}


def aborted(code: AbortCode, message: str) -> FinishReason:
    return {"type": "abort", "code": code, "message": message}


class MetaInfo(TypedDict, total=False):
    """Keys after `e2e_latency` are there only for a request, or an engine, that has their option."""

    id: str
    finish_reason: FinishReason | None
    """None in a stream, until its last chunk."""
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str | None
    e2e_latency: float
    spec_verify_ct: int
    spec_accept_length: float
    input_token_logprobs: list[Logprob]
    output_token_logprobs: list[Logprob]
    input_top_logprobs: list[list[Logprob] | None]
    output_top_logprobs: list[list[Logprob]]
    input_token_ids_logprobs: list[list[Logprob] | None]
    output_token_ids_logprobs: list[list[Logprob]]
    routed_experts: np.ndarray
    hidden_states: np.ndarray | dict[int, np.ndarray] | None
    logits: dict[int, np.ndarray]
    captured: dict[str, np.ndarray]
    hook_results: dict[str, np.ndarray]
    weight_versions: list[tuple[int, str]]
    """Only if an update paused the request: where in the output each version's tokens begin."""


class CalledFunction(TypedDict):
    name: str
    arguments: str
    """A JSON object, as text."""


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class GenerateResult(TypedDict):
    text: str
    content: NotRequired[str | None]
    """A chat has this and the next two. None if the answer is only calls."""
    reasoning_content: NotRequired[str | None]
    """None without a reasoning parser."""
    tool_calls: NotRequired[list[ToolCall]]
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]
    """In a stream of several requests, whose chunk this is."""


class EncodeMetaInfo(TypedDict):
    id: str
    finish_reason: FinishReason
    prompt_tokens: int
    truncated_tokens: int
    e2e_latency: float


class EncodeResult(TypedDict):
    embedding: list[float] | None
    """None after an abort."""
    meta_info: EncodeMetaInfo


class RerankResult(TypedDict):
    score: float | list[float] | None
    """A list if the model has several labels, and None after an abort."""
    embedding: float | list[float] | None
    """The same, under SGLang's name."""
    meta_info: EncodeMetaInfo


class ClassifyResult(TypedDict):
    logits: list[float] | None
    """One for each label. None after an abort."""
    meta_info: EncodeMetaInfo


class Scores(list[list[float]]):
    """What `score` returns: a row for each item. It also has the attributes of SGLang's result."""

    prompt_tokens = 0
    """Of all items together."""

    @property
    def scores(self) -> list[list[float]]:
        return list(self)


def brief[R: Mapping[str, Any]](result: R) -> R:
    """The same dict, with a `repr` that leaves long lists and arrays out."""
    return cast(R, _Brief(result))


class _Brief(dict[str, Any]):
    def __repr__(self) -> str:
        return _shortened(self)


def _shortened(value: Any) -> str:
    if isinstance(value, dict):
        shown = [f"{key!r}: {_shortened(item)}" for key, item in itertools.islice(value.items(), 24)]
        return f"{{{', '.join(shown + ['...'] * (len(value) > 24))}}}"
    if isinstance(value, list):
        shown = list(map(_shortened, value[:6]))
        return f"[{', '.join(shown + [f'... {len(value)} in all'] * (len(value) > 6))}]"
    return f"<{value.dtype}{list(value.shape)}>" if isinstance(value, np.ndarray) else repr(value)
