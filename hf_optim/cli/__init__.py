"""The `hf-optim` command: it finds a recipe or a tool, and runs it."""
