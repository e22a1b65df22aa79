"""Tiny encoders that transformers makes and saves."""

import torch


def randomize(model, seed=0):
    """Fresh models have neutral norms and zero biases, which hide bugs."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            gain = "norm" in name.lower() and name.endswith("weight")
            tensor.normal_(float(gain), 0.2 if tensor.ndim == 1 else 1.5 * tensor[0].numel() ** -0.5)
    return model.eval()
