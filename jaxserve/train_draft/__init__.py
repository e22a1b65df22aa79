"""The `train-draft` command: a model writes text, a draft learns from it, and both are timed."""
