"""The server's own flags."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.engine import checks
from jaxserve.errors import InvalidArgumentError

TOKEN_VARIABLE = "JAXSERVE_TOKEN"


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class SidecarOptions:
    host: str = _option("127.0.0.1", "The address to listen on. 127.0.0.1 by default, which only this machine reaches.")
    port: int = _option(50051, "50051 by default. 0 takes a free one.")
    jobs_dir: str | None = _option(None, "The folder that holds the jobs. Without one, the Jobs service refuses calls.")
    metrics_port: int | None = _option(None, "Serves Prometheus metrics over HTTP on this port. 0 takes a free one.")
    tls_cert: str | None = _option(None, "A PEM file with the server's certificate chain.")
    tls_key: str | None = _option(None, "A PEM file with its private key.")
    token_file: str | None = _option(None, f"A file with the bearer token that calls need. Or set {TOKEN_VARIABLE}.")
    warmup: bool = _option(False, "Compile every program before serving, so that no call waits for one.")
    drain_seconds: float = _option(20.0, "After SIGTERM, how long running calls may go on. 20 by default.")
    max_queued_requests: int = _option(4096, "Live requests that may wait, beside those that run. 4096 by default.")
    max_message_bytes: int = _option(64 << 20, "The largest request. 64 MiB by default.")
    max_job_bytes: int = _option(64 << 30, "The largest file of a job. 64 GiB by default.")

    def __post_init__(self) -> None:
        checks.integer("--port", self.port, 0, 65535)
        checks.integer("--metrics-port", self.metrics_port or 0, 0, 65535)
        checks.number("--drain-seconds", self.drain_seconds, 0, 86400)
        checks.integer("--max-queued-requests", self.max_queued_requests, 1)
        checks.integer("--max-message-bytes", self.max_message_bytes, 2 << 20)  # Clients upload in pieces of 1 MiB.
        checks.integer("--max-job-bytes", self.max_job_bytes, 1, 2**63 - 1)
        if not self.host:
            raise checks.refuse("--host", self.host, "an address, such as 127.0.0.1 or 0.0.0.0")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidArgumentError("--tls-cert and --tls-key go together. Pass both.")

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def token(self) -> str | None:
        if self.token_file is not None:
            name, text = self.token_file, _read("--token-file", self.token_file).decode("utf-8-sig", "replace")
        elif TOKEN_VARIABLE in os.environ:
            name, text = TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE]
        else:
            return None
        if not (token := text.strip()) or not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError(f"The token in {name} must be one line of ASCII that is not empty.")
        return token

    def key_and_chain(self) -> tuple[bytes, bytes] | None:
        import ssl

        if self.tls_key is None or self.tls_cert is None:
            return None
        pair = _read("--tls-key", self.tls_key), _read("--tls-cert", self.tls_cert)
        try:  # gRPC would only say that it failed to bind.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, password="")
        except ssl.SSLError as error:
            raise InvalidArgumentError(
                f"--tls-cert and --tls-key must be a PEM certificate and its key, without a password: {error}"
            ) from None
        return pair


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{flag} {path} cannot be read: {error.strerror}. Check the path.") from None
