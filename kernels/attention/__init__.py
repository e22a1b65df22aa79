"""Each kind of attention in plain XLA, and the plan by which the tuned kernels share its work."""
