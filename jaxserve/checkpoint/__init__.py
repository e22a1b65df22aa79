"""The conversion layer: from a hub id or a folder of PyTorch-named tensors to Flax modules on the device."""
