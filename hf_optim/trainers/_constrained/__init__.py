"""Fine-tuning under a limit on the worst-case loss of retained data."""
