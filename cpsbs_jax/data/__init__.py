"""From users' lines and tables to examples."""
