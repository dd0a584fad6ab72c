"""Fine-tuning in the memory of inference."""
