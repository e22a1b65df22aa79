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
