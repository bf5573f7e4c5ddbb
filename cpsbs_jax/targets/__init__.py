"""The distribution that is sampled: temperature, truncation and stops."""
