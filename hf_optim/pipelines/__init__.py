"""Several stages as one call."""
