"""Serving a bidirectional encoder, which needs no cache and no scheduler."""
