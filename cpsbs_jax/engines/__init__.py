"""Whatever gives weighted sequences for examples: Flax, and PyTorch."""
