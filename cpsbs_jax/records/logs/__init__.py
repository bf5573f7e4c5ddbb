"""The logs of lm-evaluation-harness and of Inspect, read as our own records."""
