"""Expectations with error bars."""
