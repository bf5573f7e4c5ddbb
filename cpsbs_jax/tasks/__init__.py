"""One job for each command. The calls from text and the command line run the same ones."""
