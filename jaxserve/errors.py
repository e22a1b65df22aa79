"""The exceptions that jaxserve raises on purpose. Each message names the cause and the remedy."""

from typing import Literal

type AbortCode = Literal["cancelled", "shutdown", "memory_released", "not_finite", "grammar", "stop_regex"]
"""Why a request ended with `abort`."""


class JaxserveError(Exception):
    """Base of every error below."""


class InvalidArgumentError(JaxserveError, ValueError):
    """An option, a prompt or a sampling parameter cannot be honoured."""


class CheckpointError(JaxserveError, ValueError):
    """A checkpoint is missing, damaged, unsupported, or too big for the device."""


class EngineError(JaxserveError, RuntimeError):
    """The engine has failed or was shut down."""


class QueueFullError(EngineError):
    """`max_queued_requests` are already waiting. The engine is healthy; try again later."""


class AbortedError(EngineError):
    """A request was aborted in a call that has no `finish_reason` to say so. The engine may well go on."""

    def __init__(self, message: str, code: AbortCode) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return self.args[0]


def gigabytes(size: float) -> str:
    """A size in bytes, for a message."""
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
