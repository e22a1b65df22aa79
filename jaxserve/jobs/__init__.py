"""Batch jobs: a file of OpenAI-format requests in, a file of results out, resumable at any moment."""
