"""The runtime: requests, scheduling, pages, the step, sampling and text."""
