"""The user's tasks, on any back end. Each is a job: checked first, and then run."""
