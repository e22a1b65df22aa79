"""Clients for the sidecar. They need grpcio, protobuf and NumPy, and never import JAX.

A call that fails raises `grpc.RpcError`, whose `code()` and `details()` say why.
"""

from jaxserve.client.asynchronous import AsyncClient
from jaxserve.client.blocking import Client
from jaxserve.client.messages import Completion, Options, request

__all__ = ["AsyncClient", "Client", "Completion", "Options", "request"]
