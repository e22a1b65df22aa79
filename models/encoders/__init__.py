"""Bidirectional text models, and pooling."""
