"""The families that generate, one in each file."""
