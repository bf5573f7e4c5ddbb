"""Flax decoders, inside the one jitted loop."""
