"""The one beam loop, and teacher-forced scoring. They know the protocols and no model."""
