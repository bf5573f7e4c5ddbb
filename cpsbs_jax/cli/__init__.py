"""The cpsbs command. Flags exist only here and in the experiments."""
