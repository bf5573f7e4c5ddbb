"""Answers that are compared by their value: find the final one, and read all of it."""
