"""From a request to the arguments of an `Engine` method. Sizes are checked first, and no image stays a name."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message
from grpc import StatusCode

from jaxserve.engine import checks
from jaxserve.engine.image_files import MAX_PIXELS, open_image
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs.limits import RowLimits
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

if TYPE_CHECKING:
    from PIL.Image import Image

FIXED_LIMITS = {
    "name_chars": 256,
    "stop_chars": 1024,
    "logprob_token_ids": 4096,
    "image_pixels": 2 * MAX_PIXELS,
}
"""Beside a job's `RowLimits`. They keep a response, the work for each token and the decoded images small."""


@dataclass(frozen=True)
class Generation:
    rid: str
    chats: bool
    streams: bool
    samples: int
    megabytes: int
    """That the request and its decoded images take while it runs."""
    arguments: dict[str, Any]


def check_known(request: Message) -> None:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise StatusError(
            StatusCode.UNIMPLEMENTED,
            f"The {request.DESCRIPTOR.name} has a field that this server does not know. Leave it out, or upgrade.",
        )


def check_size(amount: int, what: str, most: int) -> None:
    if amount > most:
        raise InvalidArgumentError(f"The request has {amount:,} {what}, but the limit is {most:,}. Make it smaller.")


def generation(request: pb.GenerateRequest, limits: RowLimits) -> Generation:
    for name in ("request_id", "lora_path"):
        check_size(len(getattr(request, name)), f"characters of {name}", FIXED_LIMITS["name_chars"])
    arguments = {"sampling_params": _sampling(request.sampling_params, limits), **_options(request)}
    images = list(request.images)
    match form := request.WhichOneof("input"):
        case "prompt":
            _check_text([request.prompt], limits)
            arguments["prompt"] = request.prompt
        case "input_ids":
            check_size(len(request.input_ids.ids), "input_ids", limits.text_chars)
            arguments["input_ids"] = request.input_ids.ids[:]
        case "chat" if images:
            raise InvalidArgumentError("images goes with prompt or input_ids. Put a chat's images in its parts.")
        case "chat":
            arguments |= _chat(request.chat, limits)
            images = [part.image for turn in request.chat.messages for part in turn.parts if part.HasField("image")]
        case _:
            raise InvalidArgumentError("The request has no input. Set prompt, input_ids or chat.")
    if opened := _open_images(images, limits):
        arguments["image_data"] = opened
    size = request.ByteSize() + 4 * sum(image.width * image.height for image in opened)
    rid, samples = request.request_id or uuid.uuid4().hex, request.sampling_params.n or 1
    return Generation(rid, form == "chat", request.stream, samples, size >> 20, arguments)


def embedding(request: pb.EmbedRequest, limits: RowLimits) -> dict[str, Any]:
    if bool(request.texts) == bool(request.input_ids):
        raise InvalidArgumentError("Set exactly one of texts and input_ids.")
    check_size(len(request.texts or request.input_ids), "inputs", limits.inputs)
    check_size(sum(len(row.ids) for row in request.input_ids), "input_ids", limits.text_chars)
    _check_text(request.texts, limits)
    inputs = {"prompt": request.texts[:]} if request.texts else {"input_ids": [row.ids[:] for row in request.input_ids]}
    return inputs | _present(request, "truncate", "prompt_name")


def reranking(request: pb.RerankRequest, limits: RowLimits) -> dict[str, Any]:
    if not request.passages:
        raise InvalidArgumentError("passages is empty. Pass at least one.")
    check_size(len(request.passages), "passages", limits.inputs)
    query = request.query
    pairs = [[query, passage] for passage in request.passages]
    _check_text((text for pair in pairs for text in pair), limits)
    return {"prompt": pairs, **_present(request, "truncate", "prompt_name")}


def _sampling(given: pb.SamplingParams, limits: RowLimits) -> dict[str, Any]:
    check_size(given.n, "samples (n)", limits.n)
    check_size(len(given.stop), "stop strings", limits.stops)
    check_size(max(map(len, given.stop), default=0), "characters in a stop string", FIXED_LIMITS["stop_chars"])
    if constraint := given.WhichOneof("constraint"):
        check_size(len(getattr(given, constraint).encode()), f"bytes of {constraint}", limits.schema_bytes)
    params = {field.name: value for field, value in given.ListFields()}
    for name, plain in (("logit_bias", dict), ("stop", list), ("stop_token_ids", list)):
        if name in params:
            params[name] = plain(params[name])
    if given.max_new_tokens == -1:
        params["max_new_tokens"] = None
    if "response_format_json" in params:
        params["response_format"] = _json("response_format_json", params.pop("response_format_json"), dict)
    return params


def _options(request: pb.GenerateRequest) -> dict[str, Any]:
    options = {
        name: value for name in ("return_routed_experts", "lora_path", "priority") if (value := getattr(request, name))
    }
    if request.HasField("logprobs"):
        asked = request.logprobs
        check_size(len(asked.token_ids), "logprobs.token_ids", FIXED_LIMITS["logprob_token_ids"])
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
    return options | _present(request, "pan_and_scan")


def _chat(chat: pb.Chat, limits: RowLimits) -> dict[str, Any]:
    """Image parts name no source, so the engine fills them from `image_data`, in order."""
    texts = [chat.tools_json, chat.chat_template_kwargs_json]
    for turn in chat.messages:
        texts += [turn.role, turn.content, turn.extra_json, *(part.text for part in turn.parts)]
    _check_text(texts, limits)
    variables = _json("chat_template_kwargs_json", chat.chat_template_kwargs_json or "{}", dict)
    if "chat_template" in variables:  # It is code.
        raise InvalidArgumentError(
            "chat_template_kwargs_json has chat_template, which is not a variable of the template. Leave it out."
        )
    return {
        "messages": [_message(f"messages[{index}]", turn) for index, turn in enumerate(chat.messages)],
        "tools": _json("tools_json", chat.tools_json or "[]", list) or None,
        "chat_template_kwargs": variables,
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


def _open_images(images: list[pb.Image], limits: RowLimits) -> list["Image"]:
    check_size(len(images), "images", limits.images)
    opened = []
    for image in images:
        opened.append(open_image(image.data or image.data_url, local=False))
        check_size(sum(each.width * each.height for each in opened), "pixels or more", FIXED_LIMITS["image_pixels"])
    return opened


def _json(name: str, text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not JSON: {error}. Correct it.") from None
    if not isinstance(value, kind):
        raise checks.refuse(name, value, "a JSON object" if kind is dict else "a JSON array")
    return value


def _check_text(texts: Iterable[str], limits: RowLimits) -> None:
    check_size(sum(map(len, texts)), "characters of text", limits.text_chars)


def _present(request: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(request, name) for name in names if request.HasField(name)}
