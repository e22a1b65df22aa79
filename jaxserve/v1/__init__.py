"""The sidecar's protocol: `sidecar.proto`, and the stubs generated from it."""
