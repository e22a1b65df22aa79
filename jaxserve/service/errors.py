"""Failures that both servers report, each in its own way."""

import errno

from jaxserve.errors import JaxserveError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
STOPPING = "The server is shutting down. Send this to another, or again after its restart."


class NotFoundError(JaxserveError):
    """There is no such job or file."""


class TurnedOffError(JaxserveError):
    """The server was started without the flag that this needs."""


class UnauthenticatedError(JaxserveError):
    pass


class UnavailableError(JaxserveError):
    """The server is loading its model, or stopping."""
