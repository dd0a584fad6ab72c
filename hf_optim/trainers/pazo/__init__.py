"""Fine-tuning with forward passes only."""
