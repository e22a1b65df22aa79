"""Serves a model and batch jobs over gRPC."""

import sys

from jaxserve import cli
from jaxserve.service import command
from jaxserve.service.options import ServerOptions
from jaxserve.service.service import Front, Service


def main(argv: list[str] | None = None) -> int:
    options, keywords = command.parse(cli.Parser("sidecar", __doc__), ServerOptions, argv)

    def fronts(service: Service) -> list[Front]:
        from jaxserve.sidecar.server import Sidecar  # gRPC reads its settings when it is imported.

        return [Sidecar(service, options.port)]

    return command.run(options, keywords, fronts)


if __name__ == "__main__":
    sys.exit(cli.run(main))
