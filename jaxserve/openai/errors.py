"""OpenAI's error object, and which results count as errors."""

from collections.abc import Iterable
from typing import Any

from jaxserve.errors import AbortedError, CheckpointError, InvalidArgumentError, JaxserveError

BODY_FAULTS = (InvalidArgumentError, CheckpointError, RecursionError, UnicodeError)
"""What the content of a request can cause. That includes asking for an embedding from a checkpoint whose pooling is not
supported. Anything else is a failure of the engine."""
_MAX_CHARS = 2000
_TYPES = {
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", "forbidden"),
    404: ("invalid_request_error", "not_found"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    503: ("server_error", "unavailable"),
}


def error_object(status: int, message: str) -> dict[str, Any]:
    usual = ("invalid_request_error", "invalid_request") if status < 500 else ("server_error", "server")
    kind, code = _TYPES.get(status, usual)
    message = message[:_MAX_CHARS].encode(errors="backslashreplace").decode()
    return {"message": message, "type": kind, "param": None, "code": code}


def fault_of(error: Exception) -> str:
    """The message for one of `BODY_FAULTS`."""
    if isinstance(error, JaxserveError):
        return str(error)
    fault = "is nested too deeply" if isinstance(error, RecursionError) else "has a lone surrogate"
    return f"The body {fault}. Correct it."


def raise_if_aborted(results: Iterable[Any]) -> None:
    """OpenAI has no finish reason for that."""
    for result in results:
        if isinstance(result, dict) and (reason := result["meta_info"]["finish_reason"]) and reason["type"] == "abort":
            raise AbortedError(reason["message"], reason["code"])
