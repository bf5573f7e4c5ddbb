"""One self-contained HTML page for any command's records."""
