"""Writing a checkpoint's folder."""
