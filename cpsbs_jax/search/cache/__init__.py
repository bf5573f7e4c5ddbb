"""A Flax decoder's cache, kept once for each distinct live prefix."""
