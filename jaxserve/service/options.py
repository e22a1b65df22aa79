"""The flags that both servers have."""

import contextlib
import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

TOKEN_VARIABLE, ADMIN_VARIABLE = "JAXSERVE_TOKEN", "JAXSERVE_ADMIN_TOKEN"


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on. 127.0.0.1 by default, which only this machine reaches.")
    port: int = option(50051, "50051 by default. 0 takes a free one.")
    jobs_dir: str | None = option(None, "The folder that holds the jobs. Without one, there are none.")
    metrics_port: int | None = option(None, "Serves Prometheus metrics over HTTP on this port. 0 takes a free one.")
    tls_cert: str | None = option(None, "A PEM file with the server's certificate chain.")
    tls_key: str | None = option(None, "A PEM file with its private key.")
    api_key: str | None = option(None, f"The key that calls must send as a bearer token. Or set {TOKEN_VARIABLE}.")
    token_file: str | None = option(None, "A file with that key, which keeps it out of the list of processes.")
    admin_api_key: str | None = option(None, f"Turns on changing weights and adapters. Or set {ADMIN_VARIABLE}.")
    allow_anyone_without_a_key: bool = option(False, "Serve other machines with no key. They can read every job.")
    warmup: bool = option(False, "Compile every program before serving, so that no call waits for one.")
    drain_seconds: float = option(20.0, "After SIGTERM, how long running calls may go on. 20 by default.")
    max_queued_requests: int = option(4096, "Live requests that may wait, beside those that run. 4096 by default.")
    max_message_bytes: int = option(64 << 20, "The largest request. 64 MiB by default.")
    max_job_bytes: int = option(64 << 30, "The largest file of a job. 64 GiB by default.")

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

    @property
    def on_loopback(self) -> bool:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    def keys(self) -> tuple[str | None, str | None]:
        """The API key and the admin key."""
        if self.token_file is None:
            key = _key("--api-key", self.api_key, TOKEN_VARIABLE)
        elif self.api_key is None:
            text = _read("--token-file", self.token_file).decode("utf-8-sig", "replace")
            key = _key(self.token_file, text, TOKEN_VARIABLE)
        else:
            raise InvalidArgumentError("--api-key and --token-file both give the key. Pass only one.")
        if (admin := _key("--admin-api-key", self.admin_api_key, ADMIN_VARIABLE)) is not None and admin == key:
            raise InvalidArgumentError("The admin key equals the API key, so every client has it. Choose another.")
        if key is None and not (self.on_loopback or self.allow_anyone_without_a_key):
            raise InvalidArgumentError(
                f"Anyone who reaches {self.host} could use the model and read the jobs. Pass --api-key, or else "
                "--allow-anyone-without-a-key."
            )
        if key is not None and self.allow_anyone_without_a_key:
            raise InvalidArgumentError("--allow-anyone-without-a-key contradicts the key that is set. Drop one.")
        return key, admin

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


def _key(name: str, text: str | None, variable: str) -> str | None:
    if text is None and (text := os.environ.get(name := variable)) is None:
        return None
    if not (key := text.strip()) or not (key.isascii() and key.isprintable()):
        raise InvalidArgumentError(f"The key in {name} must be one line of ASCII that is not empty.")
    return key


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{flag} {path} cannot be read: {error.strerror}. Check the path.") from None
