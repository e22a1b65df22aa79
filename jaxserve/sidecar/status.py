"""Which gRPC status each exception becomes."""

import logging

import grpc
from grpc import StatusCode

from jaxserve.errors import CheckpointError, EngineError, InvalidArgumentError, JaxserveError, QueueFullError
from jaxserve.service.errors import DISK_FULL, NotFoundError, TurnedOffError, UnauthenticatedError, UnavailableError

logger = logging.getLogger(__name__)

_MAX_DETAIL_BYTES = 2000  # They travel percent-encoded in a header, and clients drop headers above 8 KB.


class StatusError(JaxserveError):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def status_of(error: BaseException) -> tuple[StatusCode, str]:
    message = str(error)
    match error:
        case BaseExceptionGroup():
            return status_of(error.exceptions[0])
        case StatusError():
            code = error.code
        case InvalidArgumentError() | CheckpointError():
            code = StatusCode.INVALID_ARGUMENT
        case NotFoundError():
            code = StatusCode.NOT_FOUND
        case TurnedOffError():
            code = StatusCode.FAILED_PRECONDITION
        case UnauthenticatedError():
            code = StatusCode.UNAUTHENTICATED
        case QueueFullError():
            code = StatusCode.RESOURCE_EXHAUSTED
        case EngineError() | UnavailableError():
            code = StatusCode.UNAVAILABLE
        case OSError() if error.errno in DISK_FULL:
            code = StatusCode.RESOURCE_EXHAUSTED
            message = f"The server's disk is full ({error.strerror}). Free some space, and try again."
        case grpc.aio.InternalError():  # What a write raises once the client has left.
            code = StatusCode.CANCELLED
        case _:
            logger.error("A call failed.", exc_info=error)
            code, message = StatusCode.INTERNAL, f"The server failed with {type(error).__name__}. Its log has more."
    return code, message.encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
