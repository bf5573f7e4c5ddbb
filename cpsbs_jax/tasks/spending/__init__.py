"""How much each input gets: from a budget, or from the error that the corpus mean is to have."""
