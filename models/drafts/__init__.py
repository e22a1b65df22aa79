"""Small models that guess what a decoder will write."""
