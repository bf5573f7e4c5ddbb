"""Text to tokens and back, and files of lines."""
