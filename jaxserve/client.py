"""A client for `python -m jaxserve.sidecar`. It needs grpcio, protobuf and NumPy, and never imports JAX.

A call that fails raises `grpc.RpcError`, whose `code()` and `details()` say why.
"""

import hashlib
import io
import json
import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, Self, TypedDict, Unpack

import grpc
import numpy as np

from jaxserve.errors import InvalidArgumentError
from jaxserve.v1 import sidecar_pb2 as pb
from jaxserve.v1 import sidecar_pb2_grpc as stubs

__all__ = ["Client", "Completion", "Options", "request"]

type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | np.ndarray
"""A text, token ids, or OpenAI-style messages."""
type Sampling = Mapping[str, Any] | None

_UPLOAD_BYTES = 1 << 20


class Options(TypedDict, total=False):
    """As for `Engine.generate` and `Engine.chat`. An image is a file's bytes, base64 or a data URL."""

    rid: str
    image_data: Sequence[bytes | str]
    pan_and_scan: bool
    tools: Sequence[Mapping[str, Any]]
    chat_template_kwargs: Mapping[str, Any]
    return_logprob: bool
    logprob_start_len: int
    top_logprobs_num: int
    token_ids_logprob: Sequence[int]
    return_hidden_states: bool | Literal["last"] | Sequence[int]
    return_routed_experts: bool
    lora_path: str
    priority: int


@dataclass(frozen=True)
class Completion:
    """One sample, put together from its pieces."""

    text: str
    reasoning_content: str
    content: str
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
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidArgumentError(
            f"Unknown option {min(unknown)!r}. The known ones are {', '.join(Options.__annotations__)}."
        )
    try:
        return pb.GenerateRequest(
            **_input(prompt, options.get("tools"), options.get("chat_template_kwargs")),
            sampling_params=_sampling(dict(sampling_params or {})),
            request_id=options.get("rid"),
            images=map(_image, _listed(options.get("image_data"))),
            logprobs=_logprobs(options),
            hidden_states=_hidden_states(options.get("return_hidden_states")),
            return_routed_experts=options.get("return_routed_experts", False),
            **_given(pan_and_scan=options.get("pan_and_scan")),
            lora_path=options.get("lora_path"),
            priority=options.get("priority"),
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The request cannot be sent: {error}") from None


class Client:
    """Any thread may use it. `tls` is True for the usual authorities, or the PEM of the one to trust.

    `timeout` is each call's deadline, in seconds. `inference` and `jobs` are the plain stubs.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | bytes = False,
        timeout: float | None = None,
        channel_options: Mapping[str, int | str] | None = None,
    ) -> None:
        options = list({"grpc.max_reconnect_backoff_ms": 2000, **(channel_options or {})}.items())
        if tls is False:
            self.channel = grpc.insecure_channel(address, options)
        else:
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(None if tls is True else tls), options
            )
        self.inference, self.jobs = stubs.InferenceStub(self.channel), stubs.JobsStub(self.channel)
        metadata = None if token is None else [("authorization", f"Bearer {token}")]
        self._call: dict[str, Any] = {"timeout": timeout, "metadata": metadata}

    def wait_until_ready(self, seconds: float = 600) -> pb.ModelInfo:
        """Waits for the server to start and load its model."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.model_info()
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def model_info(self) -> pb.ModelInfo:
        return self.inference.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    def generate(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """The `n` samples."""
        message = request(prompt, sampling_params, **options)
        return Completion.join(_read(self.inference.Generate(message, **self._call)))

    def stream(
        self, prompt: Prompt, sampling_params: Sampling = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse]:
        """Each piece holds only what is new. Closing or dropping the iterator cancels the request."""
        message = request(prompt, sampling_params, **options)
        message.stream = True
        return _read(self.inference.Generate(message, **self._call))

    def generate_many(
        self, requests: Iterable[pb.GenerateRequest]
    ) -> Generator[tuple[int, list[Completion] | pb.Error]]:
        """Each request's place and outcome, as they end. `requests` is read only as the server makes room."""
        failures: list[Exception] = []

        def source() -> Iterator[pb.GenerateRequest]:
            try:
                for message in requests:
                    if not isinstance(message, pb.GenerateRequest):
                        raise InvalidArgumentError(f"generate_many got a {type(message).__name__}. Use request().")
                    yield message
            except Exception as error:  # gRPC would hide it, and cancel the requests that were already sent.
                failures.append(error)

        pieces = defaultdict(list)
        for news in _read(self.inference.GenerateMany(source(), **self._call)):
            pieces[news.item].append(news.response)
            if news.done:
                whole = pieces.pop(news.item)
                yield news.item, news.error if news.HasField("error") else Completion.join(whole)
        if failures:
            raise failures[0]

    def embed(
        self,
        inputs: str | Sequence[str] | Sequence[Sequence[int]],
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
    ) -> list[pb.Embedding]:
        message = pb.EmbedRequest(**_given(truncate=truncate, prompt_name=prompt_name))
        for item in _listed(inputs):
            message.texts.append(item) if isinstance(item, str) else message.input_ids.add(ids=item)
        return [vector for piece in _read(self.inference.Embed(message, **self._call)) for vector in piece.embeddings]

    def rerank(
        self, query: str, passages: Sequence[str], *, truncate: bool | None = None, prompt_name: str | None = None
    ) -> list[pb.PassageScore]:
        message = pb.RerankRequest(
            query=query, passages=_listed(passages), **_given(truncate=truncate, prompt_name=prompt_name)
        )
        return list(self.inference.Rerank(message, **self._call).scores)

    def abort(self, rid: str) -> bool:
        """Whether such a request was running."""
        return self.inference.Abort(pb.AbortRequest(request_id=rid), **self._call).found

    def submit_job(self, file: str | os.PathLike[str] | bytes, key: str | None = None) -> pb.Job:
        """Uploads a file of this machine, or its bytes. Calling it again continues a cut upload, or finds the job.

        `key` is the content's SHA-256 by default.
        """
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as source:
            digest = hashlib.file_digest(source, "sha256").hexdigest()
            header = pb.SubmitJobRequest(idempotency_key=digest if key is None else key, sha256=digest)
            job = self.jobs.SubmitJob(iter([header]), **self._call)
            if job.state != pb.JOB_STATE_UPLOADING:
                return job
            return self.jobs.SubmitJob(_upload(header, source, job.input_bytes), **self._call)

    def get_job(self, job_id: str) -> pb.Job:
        return self.jobs.GetJob(pb.GetJobRequest(job_id=job_id), **self._call)

    def list_jobs(self) -> list[pb.Job]:
        pages = [self.jobs.ListJobs(pb.ListJobsRequest(), **self._call)]
        while token := pages[-1].next_page_token:
            pages.append(self.jobs.ListJobs(pb.ListJobsRequest(page_token=token), **self._call))
        return [job for page in pages for job in page.jobs]

    def cancel_job(self, job_id: str) -> pb.Job:
        return self.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id), **self._call)

    def resume_job(self, job_id: str) -> pb.Job:
        return self.jobs.ResumeJob(pb.ResumeJobRequest(job_id=job_id), **self._call)

    def delete_job(self, job_id: str) -> None:
        self.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job_id), **self._call)

    def results(self, job_id: str, offset: int = 0, *, follow: bool = False) -> Generator[tuple[dict[str, Any], int]]:
        """Each output row, with the offset from which to go on after it. `follow` waits for the job to end."""
        message, rest = pb.ReadResultsRequest(job_id=job_id, offset=offset, follow=follow), b""
        for piece in _read(self.jobs.ReadResults(message, **self._call)):
            *lines, rest = (rest + piece.data).split(b"\n")
            for line in lines:
                offset += len(line) + 1
                yield json.loads(line), offset

    def close(self) -> None:
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(call: Any) -> Generator[Any]:
    try:
        yield from call
    finally:
        call.cancel()


def _upload(header: pb.SubmitJobRequest, source: BinaryIO, offset: int) -> Iterator[pb.SubmitJobRequest]:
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


def _input(prompt: Any, tools: Any, variables: Any) -> dict[str, Any]:
    if not isinstance(prompt, str) and len(prompt) and isinstance(prompt[0], Mapping):
        tools, variables = (json.dumps(value) if value else None for value in (tools, variables))
        return {"chat": pb.Chat(messages=map(_message, prompt), tools_json=tools, chat_template_kwargs_json=variables)}
    if tools or variables:
        raise ValueError("tools and chat_template_kwargs need messages, and the prompt is not a list of them.")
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
    params["stop"] = _listed(params.get("stop"))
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


def _logprobs(options: Options) -> pb.LogprobOptions | None:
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
