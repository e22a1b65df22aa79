"""Reading stored tensors, from a folder or the hub. It knows nothing of models."""
