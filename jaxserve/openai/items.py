"""From a body for `/v1/responses`, whose input is a list of items, to the body of a chat."""

from typing import Any

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

OWN_KEYS = {"input", "instructions", "max_output_tokens", "text", "reasoning", "include"}
"""Those that a chat has under another name, or not at all."""


def as_chat(body: dict[str, Any]) -> dict[str, Any]:
    chat = {key: value for key, value in body.items() if key not in OWN_KEYS}
    chat["messages"] = _messages(body.get("input"))
    if instructions := checks.text("instructions", body.get("instructions", "")):
        chat["messages"].insert(0, {"role": "system", "content": instructions})
    if "max_output_tokens" in body:
        chat["max_completion_tokens"] = checks.integer("max_output_tokens", body["max_output_tokens"], 0)
    if isinstance(tools := body.get("tools"), list):
        chat["tools"] = list(map(_nested, tools))
    match body.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            nested = {"mode": mode, "tools": list(map(_nested, allowed))}
            chat["tool_choice"] = {"type": "allowed_tools", "allowed_tools": nested}
    if (effort := _settings("reasoning", body, "effort", summary=["auto"], generate_summary=["auto"])) is not None:
        chat["reasoning_effort"] = effort
    match _settings("text", body, "format", verbosity=["medium"]):
        case {"type": "json_schema", **described}:
            chat["response_format"] = {"type": "json_schema", "json_schema": described}
        case other if other is not None:
            chat["response_format"] = other
    # The other things to include come from tools or storage that are not here, so there is nothing to leave out.
    if not isinstance(include := body.get("include", []), list) or "message.output_text.logprobs" in include:
        raise checks.refuse("include", include, "a list without logprobs, which /v1/chat/completions gives")
    return chat


def _settings(name: str, body: dict[str, Any], wanted: str, **harmless: list[str]) -> Any:
    """The one key of an object that has an effect."""
    if not isinstance(settings := body.get(name, {}), dict):
        raise checks.refuse(name, settings, "a JSON object")
    for key, value in settings.items():
        if key != wanted and value is not None and value not in harmless.get(key, ()):
            raise checks.refuse(f"{name}.{key}", value, " or ".join([*harmless.get(key, ()), "left out"]))
    return settings.get(wanted)


def _nested(tool: Any) -> Any:
    """Chat templates look for a function's fields one level down."""
    if isinstance(tool, dict) and tool.get("type") == "function" and "function" not in tool:
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type" and v is not None}}
    return tool


def _messages(items: object) -> list[dict[str, Any]]:
    """Reasoning, an answer and the calls after it are items of their own, but one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise checks.refuse("input", items, "a string, or a list of at least one item")
    messages: list[dict[str, Any]] = []
    names: dict[str, str] = {}

    def answer(*without: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        name = f"input[{index}]"
        match item:
            case {"type": "function_call", "call_id": str(id_), "name": str(function), "arguments": str(arguments)}:
                call = {"id": id_, "type": "function", "function": {"name": function, "arguments": arguments}}
                answer().setdefault("tool_calls", []).append(call)
                names[id_] = function
            case {"type": "function_call_output", "call_id": str(id_), "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": id_, "name": names.get(id_), "content": _content(name, output)}
                )
            case {"type": "reasoning"}:
                if parts := item.get("content"):
                    answer("content", "tool_calls")["reasoning_content"] = _text(name, parts)
            case {"role": "assistant", "content": content}:
                answer("content")["content"] = _text(name, content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(name, content)})
            case {"type": "item_reference"}:
                raise InvalidArgumentError(f"{name} refers to a stored item, but nothing is stored. Send it whole.")
            case _:
                raise checks.refuse(name, item, "a message, reasoning, a function_call or a function_call_output")
    return messages


def _text(name: str, content: object) -> str:
    parts = _content(name, content)
    if not isinstance(parts, str) and any(part["type"] != "text" for part in parts):
        raise checks.refuse(name, content, "only text")
    return parts if isinstance(parts, str) else "".join(part["text"] for part in parts)


def _content(name: str, content: object) -> str | list[dict[str, Any]]:
    if not isinstance(content, str | list):
        raise checks.refuse(f"The content of {name}", content, "a string or a list of parts")
    return content if isinstance(content, str) else [_part(name, part) for part in content]


def _part(name: str, part: Any) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}
    raise checks.refuse(f"A part of {name}", part, "an input_text, an output_text, or an input_image with an image_url")
