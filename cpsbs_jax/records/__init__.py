"""What jobs give, and how it is stored, summed up and shown."""
