"""PaZO: fine-tuning with forward passes only."""
