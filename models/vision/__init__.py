"""Vision towers, and each family's way from an image to its tokens."""
