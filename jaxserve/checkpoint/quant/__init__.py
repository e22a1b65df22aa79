"""Quantized checkpoints: their settings, their layouts, and quantizing on load."""
