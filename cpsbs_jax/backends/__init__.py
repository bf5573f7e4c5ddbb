"""What runs a model. `Model`, `Runner` and `PairScorer` are all that a task knows of it."""
