"""What a caller passes and gets back: options, limits and results. It imports neither JAX nor the engine."""
