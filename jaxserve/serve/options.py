"""The HTTP server's own flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.api import checks
from jaxserve.service.options import ServerOptions, option


@dataclass(frozen=True, kw_only=True)
class HttpOptions(ServerOptions):
    port: int = option(30000, "30000 by default. 0 takes a free one.")
    grpc_port: int | None = option(None, "Also serves the sidecar's gRPC, from the same engine. 0 takes a free port.")
    allowed_hosts: Sequence[str] = option((), "Names that clients may call the server by, beside localhost.")
    allowed_origins: Sequence[str] = option((), "Sites whose pages may call it, such as http://localhost:3000.")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("--grpc-port", self.grpc_port or 0, 0, 65535)
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+", name):
                raise checks.refuse("--allowed-hosts", name, "a name with no scheme or port, such as llm.internal")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"[a-z][a-z+.-]*://[^/*\s]+", origin):
                raise checks.refuse("--allowed-origins", origin, "like https://example.com, with no path")
