"""Adapters for other tools. Each needs an extra, which is imported only when it is used."""
