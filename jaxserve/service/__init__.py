"""What the HTTP server and the sidecar share: one engine, its keys, its queue, its jobs and its metrics."""
