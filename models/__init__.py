"""Flax modules: the shared blocks in `layers`, and one short file per family."""
