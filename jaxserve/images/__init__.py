"""From what a caller passes as an image to pixels, and to their place in a prompt."""
