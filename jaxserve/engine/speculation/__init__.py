"""The kinds of draft, one in each file."""
