"""The exceptions that jaxserve raises on purpose. Each message names the cause and the remedy."""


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


def gigabytes(size: float) -> str:
    """A size in bytes, for a message."""
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
