"""A channel to a sidecar, and its stubs."""

from collections.abc import Mapping
from typing import Any

import grpc

from jaxserve.v1 import sidecar_pb2_grpc as stubs


class Connection:
    """`tls` is True for the usual authorities, or the PEM of the one to trust.

    `timeout` is each call's deadline, in seconds. `inference`, `jobs` and `admin` are the plain stubs.
    """

    _GRPC: Any = grpc

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | bytes = False,
        timeout: float | None = None,
        channel_options: Mapping[str, int | str] | None = None,
    ) -> None:
        options = list({"grpc.max_reconnect_backoff_ms": 2000, **(channel_options or {})}.items())
        if tls is False:
            self.channel = self._GRPC.insecure_channel(address, options)
        else:
            credentials = grpc.ssl_channel_credentials(None if tls is True else tls)
            self.channel = self._GRPC.secure_channel(address, credentials, options)
        self.inference, self.jobs = stubs.InferenceStub(self.channel), stubs.JobsStub(self.channel)
        self.admin = stubs.AdminStub(self.channel)
        metadata = None if token is None else [("authorization", f"Bearer {token}")]
        self._call: dict[str, Any] = {"timeout": timeout, "metadata": metadata}
