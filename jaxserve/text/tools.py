"""Checks a chat's `tools`, `tool_choice` and `parallel_tool_calls`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

_NAME = re.compile(r"[\w./:-]+( [\w./:-]+)*")
"""It holds nothing that a format of calls would have to escape."""
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any]
    strict: bool
    """A grammar enforces its parameters."""


@dataclass(frozen=True)
class Tools:
    shown: list[Any] | None = None
    """What the chat template gets."""
    functions: Mapping[str, Function] = field(default_factory=dict)
    """Those that the model may call."""
    required: bool = False
    parallel: bool = True
    enforced_by: str | None = None
    """The option that takes a grammar, if one does."""

    @classmethod
    def parse(cls, tools: object, choice: object, parallel: object) -> "Tools":
        if not isinstance(tools, list | tuple | None):
            raise checks.refuse("tools", tools, "a list")
        parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
        listed = [_function(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
        if len(functions := {function.name: function for function in listed}) < len(listed):
            raise InvalidArgumentError("tools has two functions of one name. Give each its own.")

        match choice:
            case None | "auto" | "none" | "required":
                mode, named = choice or "auto", None
            case {"type": "function"}:
                mode, named, parallel = "required", [choice], False
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*named]}}:
                pass
            case _:
                expected = 'auto, none, required, or {"type": "function", "function": {"name": ...}}'
                raise checks.refuse("tool_choice", choice, expected)
        if named is not None:
            names = [_function("tool_choice", each).name for each in named]
            if unknown := set(names) - functions.keys():
                raise InvalidArgumentError(f"tool_choice names {min(unknown)!r}, which is not in tools. Add it there.")
            functions = {name: functions[name] for name in names}
        if mode == "required" and not functions:
            raise InvalidArgumentError("tool_choice requires a call, but there are no tools. Pass some.")
        if mode == "required":
            functions = {name: function._replace(strict=True) for name, function in functions.items()}
        if mode == "none" or not functions:
            return cls()
        causes = {
            "tool_choice": mode == "required" or named is not None,
            "strict": any(function.strict for function in functions.values()),
            "parallel_tool_calls=False": not parallel,
        }
        enforced_by = next((name for name, holds in causes.items() if holds), None)
        return cls(list(tools or ()), functions, mode == "required", parallel, enforced_by)


def _function(name: str, tool: Any) -> Function:
    if callable(tool):  # The chat template describes a Python function in the same way.
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:
            raise InvalidArgumentError(f"{name} cannot be described: {error}") from None
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise checks.refuse(name, tool, 'like {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not isinstance(own := function.get("name"), str) or not _NAME.fullmatch(own):
        raise checks.refuse(f"The name in {name}", own, "letters, digits and _ - . / :")
    try:
        parameters = json.loads(json.dumps(function.get("parameters") or _NO_PARAMETERS, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"The parameters of {name} are not JSON: {error}. Pass a JSON schema.") from None
    if not isinstance(parameters, dict):
        raise checks.refuse(f"The parameters of {name}", parameters, "a JSON schema of an object")
    return Function(own, parameters, checks.flag(f"strict in {name}", function.get("strict") or False))
