"""The distribution that is sampled: temperature, truncation, stops and constraints."""
