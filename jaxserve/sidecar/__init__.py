"""The gRPC server over one `Engine`. Its protocol is `jaxserve/v1/sidecar.proto`."""
