"""Kernels written in Triton. Importing any of them needs the `cuda` extra."""
