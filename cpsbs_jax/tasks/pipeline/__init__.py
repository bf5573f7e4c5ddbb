"""The one way from examples to figures: draw, grade, estimate. A command adds only its records."""
