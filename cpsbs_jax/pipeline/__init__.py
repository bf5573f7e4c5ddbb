"""From text to records: options, batching, and the calls that the command makes."""
