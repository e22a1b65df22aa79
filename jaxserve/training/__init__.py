"""The served model as a differentiable function, and what trains adapters and drafts with it."""
