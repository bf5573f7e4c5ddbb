"""The distribution over answers."""
