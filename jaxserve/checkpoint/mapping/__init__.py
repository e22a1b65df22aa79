"""From a checkpoint's named tensors to a model's parameters."""
