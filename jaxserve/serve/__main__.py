"""Serves a model and batch jobs over HTTP, with OpenAI's routes and SGLang's."""

import sys

from jaxserve import cli
from jaxserve.serve.options import HttpOptions
from jaxserve.service import command
from jaxserve.service.service import Front, Service


def main(argv: list[str] | None = None) -> int:
    lists = {name: {"nargs": "+", "action": "extend"} for name in ("allowed_hosts", "allowed_origins")}
    options, keywords = command.parse(cli.Parser("serve", __doc__), HttpOptions, argv, **lists)

    def fronts(service: Service) -> list[Front]:
        from jaxserve.serve.server import HttpServer

        if options.grpc_port is None:
            return [HttpServer(service, options)]
        from jaxserve.sidecar.server import Sidecar

        return [HttpServer(service, options), Sidecar(service, options.grpc_port, "grpc_address")]

    return command.run(options, keywords, fronts)


if __name__ == "__main__":
    sys.exit(cli.run(main))
