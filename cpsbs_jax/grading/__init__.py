"""What an output is worth: its answer, and metrics against references."""
