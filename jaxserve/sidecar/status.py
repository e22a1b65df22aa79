"""Which gRPC status each exception becomes."""

import errno
import logging

import grpc
from grpc import StatusCode

from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError, QueueFullError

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
        case InvalidArgumentError():
            code = StatusCode.INVALID_ARGUMENT
        case QueueFullError():
            code = StatusCode.RESOURCE_EXHAUSTED
        case EngineError():
            code = StatusCode.UNAVAILABLE
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            code = StatusCode.RESOURCE_EXHAUSTED
            message = f"The server's disk is full ({error.strerror}). Free some space, and try again."
        case grpc.aio.InternalError():  # What a write raises once the client has left.
            code = StatusCode.CANCELLED
        case _:
            logger.error("A call failed.", exc_info=error)
            code, message = StatusCode.INTERNAL, f"The server failed with {type(error).__name__}. Its log has more."
    return code, message.encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
