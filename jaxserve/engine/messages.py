"""From OpenAI-style messages to what a chat template takes."""

from collections.abc import Mapping
from typing import Any

from jaxserve.engine import checks


def for_template(conversation: object) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages, and the source of each image part; None for a part that names none.

    Parts that are all text become the one string that most templates expect.
    """
    if not isinstance(conversation, list | tuple) or not conversation:
        raise checks.refuse("messages", conversation, "a list of at least one message")
    messages, images = [], []
    for index, message in enumerate(conversation):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise checks.refuse(f"messages[{index}]", message, "a dict with a role and a content")
        content = message.get("content")
        if isinstance(content, list):
            parts = [_part(f"A part of messages[{index}]", part) for part in content]
            images += (own := [source for part, source in parts if part["type"] == "image"])
            content = [part for part, _ in parts] if own else "\n".join(part["text"] for part, _ in parts)
        elif content is None and message.get("tool_calls"):
            content = ""
        elif not isinstance(content, str):
            raise checks.refuse(f"messages[{index}].content", content, "a string or a list of parts")
        messages.append({**message, "content": content})
    return messages, images


def _part(name: str, part: object) -> tuple[dict[str, str], Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}, None
        case {"type": "image_url", "image_url": {"detail": detail}} if detail not in (None, "auto"):
            raise checks.refuse(f"{name}, in its detail,", detail, "auto (pan_and_scan gives more detail)")
        case {"type": "image_url", "image_url": {"url": source} | source} if source is not None:
            return {"type": "image"}, source
        case {"type": "image", **rest} if len(rest) <= 1 and rest.keys() <= {"image", "url", "path", "base64"}:
            return {"type": "image"}, next(iter(rest.values()), None)
    raise checks.refuse(name, part, "a text part, an image_url part or an image part")
