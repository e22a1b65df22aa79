"""One sample of one prompt, in three parts: the frozen request, the scheduler's sequence, and its output."""
