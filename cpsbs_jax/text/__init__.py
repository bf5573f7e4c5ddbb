"""Tokenizers, line files and metrics. All of it runs on the host."""
