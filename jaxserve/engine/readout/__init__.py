"""Vectors and scores that are read from a decoder, by requests that give no text."""
