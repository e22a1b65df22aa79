"""Kernels for `forward`, each with one for its gradient."""
