"""Training under a limit on the loss of retained data."""
