"""Two systems on the same inputs, with each output scored under both."""
