"""We borrow a task of lm-evaluation-harness, and do the sampling ourselves. See `borrowed`."""
