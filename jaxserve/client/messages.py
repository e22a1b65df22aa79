"""From a caller's arguments to the sidecar's messages, and from its responses to results."""

import contextlib
import hashlib
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Self, TypedDict, Unpack

import numpy as np

from jaxserve.api.request_options import ChatOptions, check_names, declared_options
from jaxserve.api.results import ToolCall
from jaxserve.errors import InvalidArgumentError
from jaxserve.v1 import sidecar_pb2 as pb

type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | np.ndarray
"""A text, token ids, or OpenAI-style messages."""
type Sampling = Mapping[str, Any] | None

_UPLOAD_BYTES = 1 << 20


class Options(ChatOptions, total=False):
    """As for `Engine.chat`, with one value each. An image is a file's bytes, base64 or a data URL.

    One that the proto has no field for, such as `steering`, is refused.
    """


_FIELDS = declared_options(Options).keys() & pb.GenerateRequest.DESCRIPTOR.fields_by_name.keys()
"""The options that travel in a field of their own name."""
_AS_JSON = ("tools", "tool_choice", "chat_template_kwargs")
_OF_A_CHAT = (*_AS_JSON, "parallel_tool_calls", "reasoning_effort")
_TRANSLATED = {
    *("rid", "image_data", "return_hidden_states", *_OF_A_CHAT),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"),
}


@dataclass(frozen=True)
class Completion:
    """One sample, put together from its pieces."""

    text: str
    reasoning_content: str
    content: str
    tool_calls: list[ToolCall]
    output_ids: list[int]
    input_logprobs: list[pb.TokenLogprobs]
    output_logprobs: list[pb.TokenLogprobs]
    hidden_states: np.ndarray | dict[int, np.ndarray] | None
    routed_experts: np.ndarray | None
    finish: pb.Finish

    @classmethod
    def join(cls, responses: Iterable[pb.GenerateResponse]) -> list[Self]:
        """The samples of one request, in order."""
        samples = defaultdict(list)
        for response in responses:
            samples[response.sample].append(response)
        return [
            cls(
                text="".join(piece.text for piece in pieces),
                reasoning_content="".join(piece.reasoning_content for piece in pieces),
                content="".join(piece.content for piece in pieces),
                tool_calls=[
                    {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                    for piece in pieces
                    for call in piece.tool_calls
                ],
                output_ids=[token for piece in pieces for token in piece.output_ids[:]],
                input_logprobs=[entry for piece in pieces for entry in piece.input_logprobs],
                output_logprobs=[entry for piece in pieces for entry in piece.output_logprobs],
                hidden_states=_arrays((piece.hidden_states for piece in pieces), "<f4"),
                routed_experts=_arrays((piece.routed_experts for piece in pieces), "<i4"),
                finish=pieces[-1].finish,
            )
            for _, pieces in sorted(samples.items())
        ]


def request(prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]) -> pb.GenerateRequest:
    """The message for `Client.generate_many`."""
    given: Mapping[str, Any] = options
    check_names(given, _FIELDS | _TRANSLATED, "option")
    try:
        return pb.GenerateRequest(
            **_input(prompt, _given(**{name: given.get(name) for name in _OF_A_CHAT})),
            sampling_params=_sampling(dict(sampling_params or {})),
            request_id=given.get("rid"),
            images=map(_image, _listed(given.get("image_data"))),
            logprobs=_logprobs(given),
            hidden_states=_hidden_states(given.get("return_hidden_states")),
            **_given(**{name: given.get(name) for name in _FIELDS}),
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The request cannot be sent: {error}") from None


class RerankOptions(TypedDict, total=False):
    truncate: bool | None
    prompt_name: str | None


class EmbedOptions(RerankOptions, total=False):
    dimensions: int | None
    cache_salt: str | None


def embedding(inputs: str | Sequence[str] | Sequence[Sequence[int]], options: EmbedOptions) -> pb.EmbedRequest:
    check_names(options, EmbedOptions.__optional_keys__, "option")
    message = pb.EmbedRequest(**_given(**options))
    for item in _listed(inputs):
        message.texts.append(item) if isinstance(item, str) else message.input_ids.add(ids=item)
    return message


def reranking(query: str, passages: Sequence[str], options: RerankOptions) -> pb.RerankRequest:
    check_names(options, RerankOptions.__optional_keys__, "option")
    return pb.RerankRequest(query=query, passages=_listed(passages), **_given(**options))


class Many:
    """One call of GenerateMany."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[pb.GenerateResponse]] = defaultdict(list)
        self._failure: Exception | None = None

    def source(self, requests: Iterable[pb.GenerateRequest]) -> Iterator[pb.GenerateRequest]:
        with self.keeping_failure():
            yield from map(self.checked, requests)

    @contextlib.contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """gRPC would hide an error of the caller's iterator, and cancel the requests that were already sent."""
        try:
            yield
        except Exception as error:
            self._failure = error

    def checked(self, message: object) -> pb.GenerateRequest:
        if not isinstance(message, pb.GenerateRequest):
            raise InvalidArgumentError(f"generate_many got a {type(message).__name__}. Use request().")
        return message

    def add(self, news: pb.GenerateManyResponse) -> list[Completion] | pb.Error | None:
        """A request's outcome, once it is done."""
        self._pieces[news.item].append(news.response)
        if not news.done:
            return None
        whole = self._pieces.pop(news.item)
        return news.error if news.HasField("error") else Completion.join(whole)

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


class Rows:
    """Cuts a job's results into rows, each with the offset after it."""

    def __init__(self, offset: int) -> None:
        self._offset, self._rest = offset, b""

    def add(self, data: bytes) -> Iterator[tuple[dict[str, Any], int]]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            yield json.loads(line), self._offset


def opened(file: str | os.PathLike[str] | bytes) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb")


def job_header(source: Any, key: str | None) -> pb.SubmitJobRequest:
    digest = hashlib.file_digest(source, "sha256").hexdigest()
    return pb.SubmitJobRequest(idempotency_key=digest if key is None else key, sha256=digest)


def upload(header: pb.SubmitJobRequest, source: BinaryIO, offset: int) -> Iterator[pb.SubmitJobRequest]:
    yield pb.SubmitJobRequest(idempotency_key=header.idempotency_key, sha256=header.sha256, offset=source.seek(offset))
    while data := source.read(_UPLOAD_BYTES):
        yield pb.SubmitJobRequest(data=data)
    yield pb.SubmitJobRequest(last=True)


def _arrays(pieces: Iterable[pb.TensorPiece], dtype: str) -> Any:
    layers = defaultdict(list)
    for piece in pieces:
        if piece.shape:
            layers[piece.layer if piece.HasField("layer") else None].append(piece)
    arrays = {
        layer: np.frombuffer(bytearray().join(piece.data for piece in own), dtype).reshape(own[0].shape[:])
        for layer, own in layers.items()
    }
    return arrays.get(None, arrays or None)


def _input(prompt: Any, of_a_chat: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(prompt, str) and len(prompt) and isinstance(prompt[0], Mapping):
        texts: dict[str, Any] = {
            f"{name}_json": json.dumps(of_a_chat.pop(name)) for name in of_a_chat.keys() & _AS_JSON
        }
        return {"chat": pb.Chat(messages=map(_message, prompt), **texts, **of_a_chat)}
    if used := [name for name, value in of_a_chat.items() if value not in ([], {})]:
        raise ValueError(f"options such as {used[0]} need messages, and the prompt is not a list of them.")
    return {"prompt": prompt} if isinstance(prompt, str) else {"input_ids": pb.TokenIds(ids=prompt)}


def _message(given: Mapping[str, Any]) -> pb.ChatMessage:
    extra = dict(given)
    role, content = extra.pop("role", None), extra.pop("content", None)
    body: dict[str, Any] = {"parts": map(_part, content)} if isinstance(content, list) else {"content": content}
    return pb.ChatMessage(role=role, extra_json=json.dumps(extra) if extra else None, **body)


def _part(part: object) -> pb.ContentPart:
    match part:
        case {"type": "text", "text": text}:
            return pb.ContentPart(text=text)
        case {"type": "image_url", "image_url": {"detail": detail}} if detail not in (None, "auto"):
            raise ValueError("an image's detail must be auto. pan_and_scan gives more.")
        case {"type": "image_url", "image_url": {"url": source} | source} | {"type": "image", "image": source}:
            return pb.ContentPart(image=_image(source))
    raise ValueError(f"{part!r:.200} is not a text part, an image_url part or an image part.")


def _image(source: object) -> pb.Image:
    if not isinstance(source, bytes | str):
        raise TypeError(f"an image is a {type(source).__name__}, but must be a file's bytes, base64 or a data URL.")
    return pb.Image(data=source) if isinstance(source, bytes) else pb.Image(data_url=source)


def _sampling(given: dict[str, Any]) -> pb.SamplingParams:
    if given.get("max_new_tokens", 0) is None:
        given["max_new_tokens"] = -1
    params = _given(**given)
    if len(params.keys() & {"json_schema", "regex", "ebnf", "response_format"}) > 1:
        raise ValueError("pass only one of json_schema, regex, ebnf and response_format.")
    if len(seeds := {params.pop(name) for name in ("seed", "sampling_seed") if name in params}) > 1:
        raise ValueError("seed and sampling_seed are one parameter, but differ.")
    params["seed"] = next((seed + 2**64 if seed < 0 else seed for seed in seeds), None)
    params |= {name: _listed(params.get(name)) for name in ("stop", "stop_regex")}
    params["logit_bias"] = {int(token): bias for token, bias in params.get("logit_bias", {}).items()}
    if isinstance(params.get("json_schema"), Mapping):
        params["json_schema"] = json.dumps(params["json_schema"])
    if "response_format" in params:
        params["response_format_json"] = json.dumps(params.pop("response_format"))
    message = pb.SamplingParams()
    for name, value in params.items():
        try:
            message.MergeFrom(pb.SamplingParams(**{name: value}))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the sampling parameter {name} is {value!r:.200}: {error}") from None
    return message


def _logprobs(options: Mapping[str, Any]) -> pb.LogprobOptions | None:
    start = options.get("logprob_start_len")
    asked = pb.LogprobOptions(
        prompt_start=None if start == -1 else start,
        top=options.get("top_logprobs_num"),
        token_ids=options.get("token_ids_logprob"),
    )
    if asked.ByteSize() and not options.get("return_logprob"):
        raise ValueError("logprob_start_len, top_logprobs_num and token_ids_logprob need return_logprob=True.")
    return asked if options.get("return_logprob") else None


def _hidden_states(asked: Any) -> pb.HiddenStateOptions | None:
    match asked:
        case None | False:
            return None
        case True | "last":
            return pb.HiddenStateOptions(last_token=asked == "last")
        case [_, *_]:
            return pb.HiddenStateOptions(layers=asked)
    raise ValueError(f"return_hidden_states is {asked!r}, but must be True, 'last' or a list of indices.")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _listed(value: Any) -> Sequence[Any]:
    return [] if value is None else [value] if isinstance(value, str | bytes) else value
