"""The one check between a front end and the engine: how much a request may ask for, and what it may name.

A front end only translates its wire format to an `EngineCall`. Nothing has been tokenized when this refuses one.
"""

import asyncio
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxserve.api.request_options import MAX_LOGPROBS
from jaxserve.errors import InvalidArgumentError
from jaxserve.images.open import MAX_PIXELS, find_image, is_url

_GRAMMARS = ("json_schema", "regex", "ebnf", "response_format")


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    line_bytes: int = 32 << 20
    """Of a request in a job's file."""
    text_chars: int = 4_000_000
    """Of all its prompts, messages or documents. A token id counts as a character."""
    n: int = 1024
    """Samples: `n` times the prompts."""
    inputs: int = 2048
    """Texts to embed, rerank or score, and labels to score."""
    stops: int = 64
    stop_chars: int = 1024
    images: int = 32
    image_pixels: int = 2 * MAX_PIXELS
    """Of all its images, but for those that a trusted one names by URL."""
    schema_bytes: int = 256 << 10
    """Of a JSON schema, a regex or a grammar."""
    name_chars: int = 256
    logprob_token_ids: int = 4096
    logprobs: int = MAX_LOGPROBS
    """In all of its results. Each prompt has an equal share."""
    tools: int = 1024

    def check(self, limit: str, amount: int, what: str) -> None:
        if amount > (most := getattr(self, limit)):
            raise InvalidArgumentError(
                f"The request has {amount:,} {what}, but the limit is {most:,}. Make it smaller."
            )


@dataclass(frozen=True)
class EngineCall:
    """A method of `Engine` and its keywords, with one set of sampling parameters and one list of images."""

    method: Literal["generate", "chat", "score", "encode", "rerank"]
    arguments: Mapping[str, Any]

    @property
    def samples(self) -> int:
        """Of each prompt."""
        return self.arguments.get("sampling_params", {}).get("n", 1)

    @property
    def requests(self) -> int:
        """How many results it gives."""
        arguments, samples = self.arguments, self.samples
        if self.method in ("chat", "score"):
            return samples if self.method == "chat" else len(arguments["items"])
        if (prompt := arguments.get("prompt")) is not None:
            return samples * (1 if isinstance(prompt, str) else len(prompt))
        ids = arguments["input_ids"]
        return samples * (len(ids) if ids and isinstance(ids[0], list) else 1)

    @property
    def images(self) -> list[Any]:
        return self.arguments.get("image_data", [])


def admit(call: EngineCall, limits: RequestLimits, *, trusted: bool) -> EngineCall:
    """The call to make. Unless `trusted`, it can name no file or URL and give no template. No image is decoded."""
    try:
        _check_sizes(call, limits)
    except RecursionError:
        raise InvalidArgumentError("The request is nested too deeply. Flatten it.") from None
    arguments = dict(call.arguments)
    if not trusted and "chat_template" in arguments.get("chat_template_kwargs", ()):  # A template is code.
        raise InvalidArgumentError("The request has chat_template, which only a local caller may pass. Leave it out.")
    if not trusted and any(map(_has_image_source, arguments.get("messages", ()))):  # The engine would open any path.
        raise InvalidArgumentError("Only a local caller may put an image's source in messages. Use image_data.")
    sources, pixels = [], 0
    for source in call.images:
        if not (trusted and is_url(source)):
            found = find_image(source, local=trusted)
            limits.check("image_pixels", pixels := pixels + found.image.width * found.image.height, "pixels or more")
            source = source if trusted else found.data
        sources.append(source)
    if sources:
        arguments["image_data"] = sources
    if arguments.get("return_logprob"):
        arguments["max_logprobs"] = max(limits.logprobs * call.samples // max(call.requests, 1), 1)
    return dataclasses.replace(call, arguments=arguments)


async def async_admit(call: EngineCall, limits: RequestLimits, *, trusted: bool) -> EngineCall:
    """`admit` for an event loop, which reading an image must not block."""
    if call.images:
        return await asyncio.to_thread(admit, call, limits, trusted=trusted)
    return admit(call, limits, trusted=trusted)


def _check_sizes(call: EngineCall, limits: RequestLimits) -> None:
    """A value of the wrong type counts for nothing here. The engine refuses it by name."""
    given = call.arguments.get
    if call.method in ("generate", "chat"):
        limits.check("n", call.requests, "samples (n for each prompt)")
        _check_sampling(given("sampling_params", {}), limits)
    else:
        limits.check("inputs", call.requests, "inputs")
    texts = [given(name) for name in ("prompt", "items", "messages", "tools", "chat_template_kwargs")]
    size = _characters(texts) + _ids(given("input_ids")) + _ids(given("items"))
    limits.check("text_chars", size, "characters of text or token ids")
    limits.check("text_chars", _length(given("query")) * call.requests, "characters or ids of query, over all items")
    limits.check("text_chars", _length(given("instruct")) * call.requests, "characters of instruct, over all pairs")
    limits.check("inputs", _length(given("label_token_ids")), "labels")
    limits.check("logprob_token_ids", _longest(given("token_ids_logprob")), "token ids to give logprobs for")
    limits.check("images", len(call.images), "images")
    limits.check("name_chars", _longest(given("rid")), "characters of request_id")
    for name in ("lora_path", "cache_salt"):
        limits.check("name_chars", _longest(given(name)), f"characters of {name}")
    limits.check("tools", _length(given("tools")), "tools")


def _check_sampling(params: Mapping[str, Any], limits: RequestLimits) -> None:
    given = [params[name] for name in ("stop", "stop_regex") if name in params]
    stops = [stop for each in given for stop in (each if isinstance(each, list) else [each])]
    limits.check("stops", len(stops), "stop strings")
    limits.check("stop_chars", max(map(_characters, stops), default=0), "characters in a stop string")
    for name in _GRAMMARS:
        if name in params:
            value = params[name]
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            limits.check("schema_bytes", len(text.encode(errors="replace")), f"bytes of {name}")


def _has_image_source(message: Mapping[str, Any]) -> bool:
    parts = content if isinstance(content := message.get("content"), list) else []
    return any(part["type"] != "text" and len(part) > 1 for part in parts)


def _length(value: object) -> int:
    return len(value) if isinstance(value, str | list) else 0


def _longest(value: object) -> int:
    """Of a name or a list of ids, or of a list with one for each prompt."""
    if isinstance(value, list) and int not in map(type, value):
        return max(map(_length, value), default=0)
    return _length(value)


def _characters(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _ids(value: object) -> int:
    """Of a list of ids, or of a list of such lists."""
    match value:
        case [int(), *_]:
            return len(value)
        case [list(), *_]:
            return sum(map(_length, value))
    return 0
