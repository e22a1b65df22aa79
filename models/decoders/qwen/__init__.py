"""Qwen's families: plain, hybrid, and those that read images."""
