"""From a request's message to a call of the engine, which has yet to be admitted."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from jaxserve.api import checks
from jaxserve.api.admission import EngineCall, RequestLimits
from jaxserve.api.request_options import EncodeOptions, RequestOptions, RerankOptions, declared_options
from jaxserve.errors import InvalidArgumentError
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

_OF_A_CHAT = ("parallel_tool_calls", "reasoning_effort")


def check_known(request: Message) -> None:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise StatusError(
            StatusCode.UNIMPLEMENTED,
            f"The {request.DESCRIPTOR.name} has a field that this server does not know. Leave it out, or upgrade.",
        )


def generation(request: pb.GenerateRequest, limits: RequestLimits) -> EngineCall:
    """`limits` only keep what is far too long from being unpacked."""
    arguments = {"sampling_params": _sampling(request.sampling_params, limits), **_options(request, limits)}
    images = list(request.images)
    match form := request.WhichOneof("input"):
        case "prompt":
            arguments["prompt"] = request.prompt
        case "input_ids":
            [arguments["input_ids"]] = _ids([request.input_ids.ids], limits)
        case "chat" if images:
            raise InvalidArgumentError("images goes with prompt or input_ids. Put a chat's images in its parts.")
        case "chat":
            arguments |= _chat(request.chat, limits)
            images = [part.image for turn in request.chat.messages for part in turn.parts if part.HasField("image")]
        case _:
            raise InvalidArgumentError("The request has no input. Set prompt, input_ids or chat.")
    if images:
        arguments["image_data"] = [image.data or image.data_url for image in images]
    arguments |= {"rid": request.request_id or uuid.uuid4().hex, "stream": request.stream}
    return EngineCall("chat" if form == "chat" else "generate", arguments)


def embedding(request: pb.EmbedRequest, limits: RequestLimits) -> EngineCall:
    if bool(request.texts) == bool(request.input_ids):
        raise InvalidArgumentError("Set exactly one of texts and input_ids.")
    limits.check("inputs", len(request.texts or request.input_ids), "inputs")
    ids = _ids([row.ids for row in request.input_ids], limits)
    inputs = {"input_ids": ids} if ids else {"prompt": request.texts[:]}
    return EngineCall("encode", inputs | _named_like(EncodeOptions, request))


def reranking(request: pb.RerankRequest, limits: RequestLimits) -> EngineCall:
    if not request.passages:
        raise InvalidArgumentError("passages is empty. Pass at least one.")
    limits.check("inputs", len(request.passages), "passages")
    query = request.query
    pairs = [[query, passage] for passage in request.passages]
    return EngineCall("rerank", {"prompt": pairs, **_named_like(RerankOptions, request)})


def _sampling(given: pb.SamplingParams, limits: RequestLimits) -> dict[str, Any]:
    limits.check("stops", len(given.stop) + len(given.stop_regex), "stop strings")
    params = {field.name: value for field, value in given.ListFields()}
    for name, plain in (("logit_bias", dict), ("stop", list), ("stop_regex", list), ("stop_token_ids", list)):
        if name in params:
            params[name] = plain(params[name])
    if given.max_new_tokens == -1:
        params["max_new_tokens"] = None
    if "response_format_json" in params:
        limits.check("schema_bytes", len(given.response_format_json.encode()), "bytes of response_format_json")
        params["response_format"] = _json("response_format_json", params.pop("response_format_json"), dict)
    return params


def _options(request: pb.GenerateRequest, limits: RequestLimits) -> dict[str, Any]:
    options = _named_like(RequestOptions, request)
    if request.HasField("logprobs"):
        asked = request.logprobs
        limits.check("logprob_token_ids", len(asked.token_ids), "logprobs.token_ids")
        options |= {
            "return_logprob": True,
            "top_logprobs_num": asked.top,
            "token_ids_logprob": asked.token_ids[:] or None,
        }
        options["logprob_start_len"] = asked.prompt_start if asked.HasField("prompt_start") else None
    elif request.sampling_params.HasField("logprobs_mode"):
        raise InvalidArgumentError("logprobs_mode has no effect without logprobs. Set that too.")
    if request.HasField("hidden_states"):
        last, layers = request.hidden_states.last_token, request.hidden_states.layers[:]
        if last and layers:
            raise InvalidArgumentError("hidden_states has both last_token and layers. Set only one.")
        options["return_hidden_states"] = "last" if last else layers or True
    return options


def _chat(chat: pb.Chat, limits: RequestLimits) -> dict[str, Any]:
    """Image parts name no source, so the engine fills them from `image_data`, in order."""
    texts = [
        chat.tools_json,
        chat.tool_choice_json,
        chat.chat_template_kwargs_json,
        *(turn.extra_json for turn in chat.messages),
    ]
    limits.check("text_chars", sum(map(len, texts)), "characters of text")
    own = {field.name: value for field, value in chat.ListFields() if field.name in _OF_A_CHAT}
    if chat.tool_choice_json:
        own["tool_choice"] = _json("tool_choice_json", chat.tool_choice_json, object)
    return own | {
        "messages": [_message(f"messages[{index}]", turn) for index, turn in enumerate(chat.messages)],
        "tools": _json("tools_json", chat.tools_json or "[]", list) or None,
        "chat_template_kwargs": _json("chat_template_kwargs_json", chat.chat_template_kwargs_json or "{}", dict),
    }


def _message(name: str, turn: pb.ChatMessage) -> dict[str, Any]:
    if not turn.role:
        raise InvalidArgumentError(f"{name} has no role. Set one, such as user.")
    if turn.content and turn.parts:
        raise InvalidArgumentError(f"{name} has both content and parts. Set only one.")
    if any(part.WhichOneof("part") is None for part in turn.parts):
        raise InvalidArgumentError(f"A part of {name} is empty. Set its text or its image.")
    extra = _json(f"{name}.extra_json", turn.extra_json or "{}", dict)
    if refused := extra.keys() & {"role", "content"}:
        raise InvalidArgumentError(f"{name}.extra_json has {min(refused)}. Set the field of that name instead.")
    parts = [
        {"type": "image"} if part.HasField("image") else {"type": "text", "text": part.text} for part in turn.parts
    ]
    return {"role": turn.role, "content": parts or turn.content, **extra}


def _json(name: str, text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not JSON: {error}. Correct it.") from None
    if not isinstance(value, kind):
        raise checks.refuse(name, value, "a JSON object" if kind is dict else "a JSON array")
    return value


def _ids(rows: Sequence[Sequence[int]], limits: RequestLimits) -> list[list[int]]:
    limits.check("text_chars", sum(map(len, rows)), "input_ids")
    return [list(row) for row in rows]


def _named_like(options: type, request: Message) -> dict[str, Any]:
    """The fields that are set and that have an option's name."""
    return {field.name: value for field, value in request.ListFields() if field.name in declared_options(options)}
