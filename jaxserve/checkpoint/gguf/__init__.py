"""GGUF files. Imported only when one is opened."""
