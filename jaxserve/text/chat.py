"""Checks OpenAI-style messages, and sets their images apart."""

from collections.abc import Mapping
from typing import Any

from jaxserve.api import checks

_DETAILS = (None, "auto", "low", "high", "original")
"""OpenAI's hints on an image's size. The model's own processor decides that here."""


def for_template(conversation: object) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages without their empty fields, and the source of each image part; None for a part that names none."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise checks.refuse("messages", conversation, "a list of at least one message")
    messages, images = [], []
    for index, given in enumerate(map(_plain, conversation)):
        name = f"messages[{index}]"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise checks.refuse(name, given, "a dict with a role and a content")
        message = {key: value for key, value in given.items() if value is not None}
        for field in ("function_call", "audio"):
            if field in message:
                raise checks.refuse(f"{name}.{field}", message[field], "null (use content and tool_calls)")
        if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
            raise checks.refuse(f"{name}.tool_calls", calls, "a list of calls")
        if calls:
            message["tool_calls"] = [_call(f"{name}.tool_calls[{n}]", call) for n, call in enumerate(calls)]
        elif "content" in given and given["role"] == "assistant":  # A refusal, or an answer cut off in its reasoning.
            message.setdefault("content", message.get("refusal", ""))
        if isinstance(content := message.get("content"), list):
            parts = [_part(f"A part of {name}", part) for part in content]
            images += [source for part, source in parts if part["type"] == "image"]
            message["content"] = [part for part, _ in parts]
        elif not isinstance(content, str) and not (calls and content is None):
            raise checks.refuse(f"{name}.content", content, "a string or a list of parts")
        messages.append(message)
    return messages, images


def _plain(value: Any) -> Any:
    """The openai package returns messages and calls as Pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _call(name: str, call: object) -> dict[str, Any]:
    if isinstance(call := _plain(call), Mapping) and isinstance(function := call.get("function", call), Mapping):
        arguments = {} if function.get("arguments") is None else function["arguments"]
        if isinstance(function.get("name"), str) and isinstance(arguments, str | Mapping):
            return {"type": "function", **call, "function": {**function, "arguments": arguments}}
    raise checks.refuse(name, call, "a call with a function that has a name, and arguments as an object or JSON text")


def _part(name: str, part: object) -> tuple[dict[str, str], Any]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}, None
        case {"type": "image_url", "image_url": {"detail": detail}} if detail not in _DETAILS:
            raise checks.refuse(f"{name}, in its detail,", detail, "auto, low, high or original")
        case {"type": "image_url", "image_url": {"url": source} | source} if source is not None:
            return {"type": "image"}, source
        case {"type": "image", **rest} if len(rest) <= 1 and rest.keys() <= {"image", "url", "path", "base64"}:
            return {"type": "image"}, next(iter(rest.values()), None)
    raise checks.refuse(name, part, "a text part, an image_url part or an image part")
