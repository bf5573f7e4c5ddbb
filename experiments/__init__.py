"""The experiments behind the results page. Run `python -m experiments --help` in a checkout."""
