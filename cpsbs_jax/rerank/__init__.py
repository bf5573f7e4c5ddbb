"""Choices from a finished set of hypotheses."""
