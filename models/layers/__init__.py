"""The blocks that families are composed from. Activations are `[batch, tokens, ...]`."""
